// What Python cannot see or change in autograd's graph. `_torch/compat/engine.py` says what each op is for.

#include <ATen/functorch/BatchedTensorImpl.h>
// The header above does not compile after this one.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <unordered_set>

namespace agspeed {
namespace {

using namespace torch::autograd;

void adopt_history(const at::Tensor& tensor, const at::Tensor& source) {
  impl::set_gradient_edge(tensor, impl::gradient_edge(source));
}

void adopt_edge(const at::Tensor& tensor, int64_t edge) {
  impl::set_gradient_edge(tensor, get_current_node()->next_edges().at(edge));
}

// Under either vmap, the history is that of the tensor inside.
const at::Tensor& unbatched(const at::Tensor& tensor) {
  if (const auto* batched = at::maybeGetBatchedImpl(tensor)) {
    return batched->value();
  }
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched ? unbatched(batched->value()) : tensor;
}

void redirect_here(at::TensorList roots, const at::Tensor& source, int64_t input, int64_t oldest) {
  const Edge before = impl::gradient_edge(source), after(get_current_node(), input);
  std::vector<Node*> pending;
  std::unordered_set<Node*> seen;
  const auto visit = [&](Node* node) {
    if (node && node->sequence_nr() >= uint64_t(oldest) && seen.insert(node).second) {
      pending.push_back(node);
    }
  };
  for (const at::Tensor& root : roots) {
    visit(unbatched(root).grad_fn().get());
  }
  while (!pending.empty()) {
    Node& node = *pending.back();
    pending.pop_back();
    for (Edge& edge : node.next_edges()) {
      if (edge == before) {
        edge = after;
      } else {
        visit(edge.function.get());
      }
    }
  }
}

bool is_watched(Node& node) {
  if (const auto* task = get_current_graph_task_exec_info()) {
    if (const auto found = task->find(&node); found != task->end() && found->second.captures_) {
      return true;
    }
  }
  return !(node.tensor_pre_hooks().empty() && node.retains_grad_hooks().empty() && node.pre_hooks().empty() &&
           node.post_hooks().empty());
}

bool leads_to_a_watched_node(int64_t oldest) {
  const auto current = get_current_node();
  std::vector<Node*> pending;
  std::unordered_set<Node*> seen;
  const auto follow = [&](const Node& node) {
    for (const Edge& edge : node.next_edges()) {
      Node* const next = edge.function.get();
      if (next && next->sequence_nr() >= uint64_t(oldest) && next->sequence_nr() < current->sequence_nr() &&
          seen.insert(next).second) {
        pending.push_back(next);
      }
    }
  };
  for (follow(*current); !pending.empty();) {
    Node& node = *pending.back();
    if (is_watched(node)) {
      return true;
    }
    pending.pop_back();
    follow(node);
  }
  return false;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("adopt_history(Tensor tensor, Tensor source) -> ()", adopt_history);
  m.def("adopt_edge(Tensor tensor, int edge) -> ()", adopt_edge);
  m.def("redirect_here(Tensor[] roots, Tensor source, int input, int oldest) -> ()", redirect_here);
  m.def("leads_to_a_watched_node(int oldest) -> bool", leads_to_a_watched_node);
  for (const auto vmap : {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched}) {
    m.impl("redirect_here", torch::dispatch(vmap, redirect_here));
  }
}

}  // namespace agspeed
