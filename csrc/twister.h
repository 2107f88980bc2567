#pragma once

#include <ATen/core/MT19937RNGEngine.h>

#include <cstdint>

namespace agspeed {

// Fills the mask as `bernoulli_(probability)` would, and leaves the engine where that would.
void draw_bernoulli(uint8_t* mask, int64_t count, double probability, at::mt19937_data_pod& engine);

}  // namespace agspeed
