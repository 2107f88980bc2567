// Ops whose gradients are derived by hand. docs/gradient-rules.md shows how to add one.
//
// A rule is ordinary ATen calls that never read a concrete size. AOTAutograd traces through it, so these
// ops vanish from the graph and leave arithmetic that fuses with its neighbours. The calls are themselves
// differentiable, which gives each rule its second derivative.

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <torch/library.h>

#include <limits>
#include <numbers>
#include <numeric>

#include "lean_node.h"

namespace agspeed {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

// Rules compute in fp32, or in fp64 for fp64.
Tensor widen(const Tensor& x) {
  return x.scalar_type() == at::kDouble ? x : x.to(at::kFloat);
}

Tensor round_like(const Tensor& x, const Tensor& like) {
  return x.to(like.scalar_type());
}

std::vector<int64_t> dim_range(int64_t begin, int64_t end) {
  std::vector<int64_t> dims(end - begin);
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

void check_floating(const char* op, const Tensor& x) {
  TORCH_CHECK(x.is_floating_point(), "agspeed::", op, " takes floating-point tensors, not ", x.scalar_type());
}

// silu(x) = x s, where s = sigmoid(x), and its slope s (1 + x (1 - s)), from one exponential.
struct SiluTerms {
  explicit SiluTerms(const Tensor& input) : x(widen(input)), s(x.sigmoid()), value(x * s) {}

  Tensor slope() const {
    return s * (x - value + 1);
  }

  Tensor x, s, value;
};

struct Silu : Function<Silu> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input) {
    ctx->save_for_backward({input});
    return at::silu(input);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const Tensor input = ctx->get_saved_variables()[0];
    const Tensor slope = SiluTerms(input).slope();
    return {round_like(widen(grads[0]) * slope, input)};
  }
};

// silu(gate) * up. Autograd would also save silu(gate); the slope yields it for one multiplication.
struct SwiGlu : Function<SwiGlu> {
  static Tensor forward(AutogradContext* ctx, const Tensor& gate, const Tensor& up) {
    ctx->save_for_backward({gate, up});
    return at::silu(gate) * up;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &gate = saved[0], &up = saved[1], &grad = grads[0];
    const SiluTerms silu(gate);
    // In eager, silu(gate) and its gradient are tensors of the narrow type, so both are rounded here too.
    Tensor grad_gate, grad_up;
    if (ctx->needs_input_grad(0)) {
      const Tensor slope = silu.slope();
      grad_gate = round_like(widen(grad * up) * slope, gate);
    }
    if (ctx->needs_input_grad(1)) {
      grad_up = grad * round_like(silu.value, gate);
    }
    return {grad_gate, grad_up};
  }
};

// The tanh approximation equals x s, where s = sigmoid(a x + b x^3). In that form the slope is shorter,
// and the negative tail does not come from the cancellation in 1 + tanh.
Tensor gelu_tanh_slope(const Tensor& x) {
  constexpr double a = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double b = a * 0.044715;
  const Tensor square = x * x;
  const Tensor s = (x * (square * b + a)).sigmoid();
  const Tensor inner_slope = square * (3 * b) + a;
  return s * ((x - x * s) * inner_slope + 1);
}

struct Gelu : Function<Gelu> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, bool use_tanh) {
    ctx->save_for_backward({input});
    ctx->saved_data["use_tanh"] = use_tanh;
    return at::gelu(input, use_tanh ? "tanh" : "none");
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const Tensor input = ctx->get_saved_variables()[0];
    // In one piece, the exact slope tells the compiler that its erf and exp need only absolute precision.
    if (!ctx->saved_data["use_tanh"].toBool()) return {at::gelu_backward(grads[0], input), Tensor()};
    return {round_like(widen(grads[0]) * gelu_tanh_slope(widen(input)), input), Tensor()};
  }
};

// With r = rsqrt(mean(x^2) + eps) over a row, n = x r and h = grad * weight:
//   grad_x = r (h - n mean(h n))        grad_weight = sum of grad * n over the rows
// That is one reduction along the rows and one across them, both of which a single pass can feed.
struct RmsNorm : Function<RmsNorm> {
  static Tensor row_mean(const Tensor& x, int64_t first_dim) {
    return x.mean(dim_range(first_dim, x.dim()), /*keepdim=*/true);
  }

  static Tensor inverse_rms(const Tensor& x, int64_t first_dim, double eps) {
    return (row_mean(x * x, first_dim) + eps).rsqrt();
  }

  static Tensor forward(
      AutogradContext* ctx,
      const Tensor& input,
      const std::optional<Tensor>& weight,
      int64_t first_dim,
      double eps) {
    const Tensor x = widen(input);
    const Tensor r = inverse_rms(x, first_dim, eps);
    ctx->save_for_backward({input, weight.value_or(Tensor()), r});
    ctx->saved_data["first_dim"] = first_dim;
    ctx->saved_data["eps"] = eps;
    const Tensor n = x * r;
    return round_like(weight ? n * widen(*weight) : n, input).contiguous();
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &input = saved[0], &weight = saved[1];
    const int64_t first_dim = ctx->saved_data["first_dim"].toInt();
    const double eps = ctx->saved_data["eps"].toDouble();

    const Tensor x = widen(input), grad = widen(grads[0]);
    // The saved r is a constant to autograd, but a second derivative must see how it depends on x.
    const Tensor r = at::GradMode::is_enabled() ? inverse_rms(x, first_dim, eps) : saved[2];
    const Tensor n = x * r;

    Tensor grad_input, grad_weight;
    if (ctx->needs_input_grad(0)) {
      const Tensor h = weight.defined() ? grad * widen(weight) : grad;
      grad_input = round_like(r * (h - n * row_mean(h * n, first_dim)), input);
    }
    if (weight.defined() && ctx->needs_input_grad(1)) {
      // To ATen an empty list of dimensions means all of them, so a lone row skips the sum.
      const Tensor per_row = grad * n;
      grad_weight = round_like(first_dim == 0 ? per_row : per_row.sum(dim_range(0, first_dim)), weight);
    }
    return {grad_input, grad_weight, Tensor(), Tensor()};
  }
};

}  // namespace
}  // namespace agspeed

AG_WITHOUT_COMPILED_AUTOGRAD(agspeed::Silu)
AG_WITHOUT_COMPILED_AUTOGRAD(agspeed::SwiGlu)
AG_WITHOUT_COMPILED_AUTOGRAD(agspeed::Gelu)
AG_WITHOUT_COMPILED_AUTOGRAD(agspeed::RmsNorm)

namespace agspeed {
namespace {

Tensor silu(const Tensor& input) {
  check_floating("silu", input);
  return Silu::apply(input);
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  check_floating("swiglu", gate);
  TORCH_CHECK(
      gate.scalar_type() == up.scalar_type() && gate.sym_sizes() == up.sym_sizes(),
      "agspeed::swiglu needs gate and up to agree in dtype and shape, but got ",
      gate.scalar_type(), gate.sym_sizes(), " and ", up.scalar_type(), up.sym_sizes());
  return SwiGlu::apply(gate, up);
}

Tensor gelu(const Tensor& input, std::string_view approximate) {
  check_floating("gelu", input);
  TORCH_CHECK(
      approximate == "none" || approximate == "tanh",
      "agspeed::gelu takes approximate='none' or 'tanh', not '", approximate, "'");
  return Gelu::apply(input, approximate == "tanh");
}

Tensor rms_norm(
    const Tensor& input,
    c10::SymIntArrayRef normalized_shape,
    const std::optional<Tensor>& weight,
    std::optional<double> eps) {
  check_floating("rms_norm", input);
  const int64_t first_dim = input.dim() - std::ssize(normalized_shape);
  TORCH_CHECK(
      !normalized_shape.empty() && first_dim >= 0 && input.sym_sizes().slice(first_dim) == normalized_shape,
      "agspeed::rms_norm cannot normalize ", normalized_shape, " in an input of shape ", input.sym_sizes());
  TORCH_CHECK(
      !weight || weight->sym_sizes() == normalized_shape,
      "agspeed::rms_norm needs a weight of shape ", normalized_shape, ", not ", weight->sym_sizes());
  // As in eager, the default is the epsilon of the type computed in, not of the input's.
  const double default_eps = input.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                                : std::numeric_limits<float>::epsilon();
  return RmsNorm::apply(input, weight, first_dim, eps.value_or(default_eps));
}

}  // namespace

// An op defined without a dispatch key is a composite, which every tracer looks inside.
TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("silu(Tensor input) -> Tensor", &silu);
  m.def("swiglu(Tensor gate, Tensor up) -> Tensor", &swiglu);
  m.def("gelu(Tensor input, str approximate='none') -> Tensor", &gelu);
  m.def(
      "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
      &rms_norm);
}

}  // namespace agspeed
