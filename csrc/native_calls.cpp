// The part of `torch.classes.agspeed_executor` that needs autograd's headers, and so is compiled apart.

#include <torch/custom_class.h>
#include <torch/library.h>

#include "autograd_node.h"
#include "lean_node.h"

AG_WITHOUT_COMPILED_AUTOGRAD(agspeed::Compiled)

namespace agspeed {

void register_native_calls(torch::Library& m) {
  using BindingPointer = c10::intrusive_ptr<Binding>;
  m.class_<Differentiable>("Differentiable")
      .def(torch::init<BindingPointer, BindingPointer, c10::IValue, at::Tensor>())
      .def("apply", [](const c10::intrusive_ptr<Differentiable>& self, const variable_list& inputs) {
        return Compiled::apply(at::TensorList(inputs), self);
      });
}

}  // namespace agspeed
