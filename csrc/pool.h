// The process's pool of CPU buffers.

#pragma once

#include <ATen/core/Tensor.h>

namespace agspeed {

at::Tensor pooled_empty(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype);

}  // namespace agspeed
