// Says which hooks the gradient of a leaf would set off. Autograd's headers are slow, so they stay behind this one.

#pragma once

#include <ATen/core/Tensor.h>

namespace agspeed {

// A table of hooks stays when it is emptied, and only Python can look into it.
struct HookTables {
  bool before_accumulation = false, after_accumulation = false;

  bool operator==(const HookTables&) const = default;
};

HookTables hook_tables_of(const at::Tensor& leaf);

// Whether the node that accumulates the leaf's gradient has hooks, as under DDP.
bool accumulator_has_hooks(const at::Tensor& leaf);

}  // namespace agspeed
