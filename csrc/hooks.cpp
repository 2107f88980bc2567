#include "hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace agspeed {

HookTables hook_tables_of(const at::Tensor& leaf) {
  return {!torch::autograd::impl::hooks(leaf).empty(), torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr};
}

bool accumulator_has_hooks(const at::Tensor& leaf) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
}

}  // namespace agspeed
