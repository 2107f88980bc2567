// The CPU generator that this thread draws from.

#pragma once

#include <ATen/core/Generator.h>

namespace agspeed {

at::Generator current_generator();

}  // namespace agspeed
