// A forward and a backward program as one node of autograd's graph, for a training step so small that Python
// would be most of it. `_runtime/executor/autograd_node.py` says which graphs qualify.

#pragma once

#include <ATen/core/functional.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "run.h"

namespace agspeed {

using torch::autograd::variable_list;

struct Differentiable : torch::CustomClassHolder {
  c10::intrusive_ptr<Binding> forward, backward;
  std::vector<int64_t> differentiable;  // A flag for each of the caller's outputs. Exactly one is set.
  std::vector<int64_t> saved;     // Positions among forward's outputs. Backward takes these, and then the gradient.
  std::vector<int64_t> detached;  // Those among them that must not follow `x.data = other`.
  std::vector<int64_t> copied;    // Positions of the inputs that a rerun needs copies of.
  at::Tensor token;               // Its Python object holds the function that `rerun` calls.

  Differentiable(
      c10::intrusive_ptr<Binding> forward, c10::intrusive_ptr<Binding> backward, const c10::IValue& wiring,
      at::Tensor token)
      : forward(std::move(forward)),
        backward(std::move(backward)),
        differentiable(Field(wiring)[0].each<int64_t>()),
        saved(Field(wiring)[1].each<int64_t>()),
        detached(Field(wiring)[2].each<int64_t>()),
        copied(Field(wiring)[3].each<int64_t>()),
        token(std::move(token)) {}
};

struct Compiled : torch::autograd::Function<Compiled> {
  static variable_list forward(
      torch::autograd::AutogradContext* context, at::TensorList inputs, c10::intrusive_ptr<Differentiable> graph) {
    variable_list outputs = run(graph->forward, inputs), saved, constant;
    for (const int64_t position : graph->detached) {
      outputs[position] = outputs[position].detach();
    }
    for (const int64_t position : graph->saved) {
      saved.push_back(outputs[position]);
    }
    outputs.resize(graph->differentiable.size());
    for (size_t position = 0; position < outputs.size(); ++position) {
      if (!graph->differentiable[position]) {
        constant.push_back(outputs[position]);
      }
    }
    context->save_for_backward(std::move(saved));
    context->mark_non_differentiable(constant);
    context->set_materialize_grads(false);
    context->saved_data["copies"] =
        c10::fmap(graph->copied, [&](int64_t position) { return inputs[position].clone(); });
    context->saved_data["graph"] = std::move(graph);
    context->saved_data["inputs"] = c10::fmap(inputs, [](const at::Tensor& input) { return input.detach(); });
    context->saved_data["versions"] =
        c10::fmap(inputs, [](const at::Tensor& input) { return input.is_inference() ? 0 : input._version(); });
    return outputs;
  }

  static variable_list backward(torch::autograd::AutogradContext* context, variable_list gradients) {
    const auto graph = context->saved_data["graph"].toCustomClass<Differentiable>();
    variable_list arguments = context->get_saved_variables();
    bool is_usual = !at::GradMode::is_enabled() && !torch::autograd::AnomalyMode::is_enabled() &&
        !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined()) {
        is_usual &= is_plain(gradient);
        arguments.push_back(gradient);
      }
    }
    is_usual &= arguments.size() > graph->saved.size();
    variable_list results = is_usual ? run(graph->backward, arguments) : rerun(*context, *graph, gradients);
    if (!torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.erase("inputs");
      context->saved_data.erase("copies");
    }
    results.emplace_back();  // for `graph`
    return results;
  }

 private:
  // It has no deadline, since only small programs qualify.
  static variable_list run(const c10::intrusive_ptr<Binding>& binding, at::TensorList inputs) {
    Tensors given;
    given.reserve(inputs.size());
    for (const at::Tensor& input : inputs) {
      given.push_back(or_none(input));
    }
    return undefined_for_none(std::get<Tensors>(Run(binding, given).advance(false, Clock::kNever)));
  }

  static variable_list undefined_for_none(const Tensors& tensors) {
    variable_list list;
    list.reserve(tensors.size() + 1);
    for (size_t position = 0; position < tensors.size(); ++position) {
      list.push_back(tensors.get(position).value_or(at::Tensor()));
    }
    return list;
  }

  static bool is_plain(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet wrappers(
        {Key::Batched, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Python, Key::ZeroTensor});
    return tensor.layout() == at::kStrided && !tensor.key_set().has_any(wrappers) && !tensor._fw_grad(0).defined();
  }

  // Python runs forward again in eager, and differentiates that.
  static variable_list rerun(
      torch::autograd::AutogradContext& context, const Differentiable& graph, const variable_list& gradients) {
    TORCH_CHECK(context.saved_data.count("inputs"), torch::autograd::ERR_BACKWARD_TWICE);
    Tensors given;
    for (const at::Tensor& gradient : gradients) {
      given.push_back(or_none(gradient));
    }
    // In a tuple, the dispatcher does not look at the tensors, and so leaves a batch of gradients whole.
    auto& kept = context.saved_data;
    torch::jit::Stack stack{
        graph.token, c10::ivalue::Tuple::create(kept["inputs"], kept["versions"], kept["copies"], given)};
    // A transform of torch.func must see the ops of the rerun, and not this call.
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("agspeed_executor::rerun", "");
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return undefined_for_none(stack.front().toOptionalTensorList());
  }
};

}  // namespace agspeed
