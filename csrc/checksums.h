// Checksums of a tensor on the host. They show a write that no version counts, for less than a copy costs.

#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

namespace agspeed {

// Each word is mixed with its position, so that a shuffle shows too.
inline uint64_t checksum(const char* bytes, int64_t count) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  uint64_t total = 0, position = 0;
  const auto add = [&](const char* from, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, from, size);
    const auto product = static_cast<unsigned __int128>(word ^ (position += kGoldenRatio)) * kGoldenRatio;
    total += static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  for (; count >= 8; bytes += 8, count -= 8) {
    add(bytes, 8);
  }
  add(bytes, count);
  return total;
}

// There is one for each block of memory, and ATen's threads share the blocks.
inline at::Tensor checksums(const at::Tensor& tensor) {
  constexpr int64_t kBlock = 1 << 18;
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  const auto* bytes = static_cast<const char*>(dense.const_data_ptr());
  const auto count = static_cast<int64_t>(dense.nbytes());
  const at::Tensor sums = at::empty({(count + kBlock - 1) / kBlock}, at::kLong);
  const auto* first = static_cast<const uint64_t*>(sums.const_data_ptr());
  const auto fill = [&](char** data, const int64_t*, int64_t blocks) {
    for (auto* sum = reinterpret_cast<uint64_t*>(data[0]); blocks--; ++sum) {
      const int64_t start = (sum - first) * kBlock;
      *sum = checksum(bytes + start, std::min(kBlock, count - start));
    }
  };
  at::TensorIterator::borrowing_nullary_op(sums).for_each(fill, /*grain_size=*/1);
  return sums;
}

}  // namespace agspeed
