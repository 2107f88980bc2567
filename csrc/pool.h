// The process's pool of CPU buffers.

#pragma once

#include <ATen/core/Tensor.h>

namespace agspeed {

at::Tensor pooled_empty(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype);

// Whether the large CPU buffers that ATen allocates on this thread come from the pool. Returns what held before.
bool pool_serves_aten(bool serves);

class PoolServesAten {
 public:
  explicit PoolServesAten(bool serves) : served_(pool_serves_aten(serves)) {}
  PoolServesAten(const PoolServesAten&) = delete;
  ~PoolServesAten() {
    pool_serves_aten(served_);
  }

 private:
  const bool served_;
};

}  // namespace agspeed
