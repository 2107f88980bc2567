// oneDNN's GEMM with the arguments of `mm` and of `addmm`, so that the executor can call it in their place.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace agspeed {
namespace {

at::Tensor onednn_linear(const at::Tensor& left, const at::Tensor& right, c10::IValue bias) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  torch::jit::Stack stack{left, right.t(), std::move(bias), "none", c10::List<std::optional<at::Scalar>>(), ""};
  op.callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("onednn_mm(Tensor left, Tensor right) -> Tensor", [](const at::Tensor& left, const at::Tensor& right) {
    return onednn_linear(left, right, {});
  });
  m.def(
      "onednn_addmm(Tensor bias, Tensor left, Tensor right, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
      [](const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right, const at::Scalar& beta,
         const at::Scalar& alpha) {
        TORCH_CHECK(beta.toDouble() == 1 && alpha.toDouble() == 1, "oneDNN's GEMM takes no factors");
        return onednn_linear(left, right, bias);
      });
}

}  // namespace agspeed
