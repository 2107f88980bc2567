// A whole training step and its guards. Checking its tensors in Python would take longer than a small step's kernels.
// `_step/specialization.py` says what a tensor's *place* is.

#pragma once

#include <ATen/EmptyTensor.h>

#include "hooks.h"
#include "run.h"

namespace agspeed {

using TensorList = c10::List<at::Tensor>;  // As Python sends it. A vector would be a copy.
using TensorVector = std::vector<at::Tensor>;

// All that a trace assumes about one tensor.
class TensorGuard {
 public:
  explicit TensorGuard(const at::Tensor& example)
      : kind_(kind_of(example)),
        sizes_(example.sizes()),
        strides_(example.strides()),
        bytes_(at::detail::computeStorageNbytes(sizes_, strides_, example.itemsize())) {}

  bool accepts(const at::Tensor& tensor) const {
    return kind_of(tensor) == kind_ && tensor.sizes().equals(sizes_) && tensor.strides().equals(strides_);
  }

  // From the first element of a tensor that it accepts to the end of the last.
  size_t bytes() const {
    return bytes_;
  }

 private:
  struct Kind {
    c10::DispatchKeySet keys;
    at::ScalarType dtype;
    at::Device device;
    bool requires_grad, is_trained;
    HookTables hooks;

    bool operator==(const Kind&) const = default;
  };

  static Kind kind_of(const at::Tensor& tensor) {
    const bool requires_grad = tensor.requires_grad(), is_trained = requires_grad && tensor.is_leaf();
    const HookTables hooks = is_trained ? hook_tables_of(tensor) : HookTables();
    return {tensor.key_set(), tensor.scalar_type(), tensor.device(), requires_grad, is_trained, hooks};
  }

  Kind kind_;
  Sizes sizes_, strides_;
  size_t bytes_;
};

// The guards of a specialization: which tensors a step has, and which of them are the same object.
class Guards : public torch::CustomClassHolder {
 public:
  const std::vector<int64_t> leaves, written;

  Guards(const TensorList& examples, const c10::IValue& encoded)
      : leaves(Field(encoded)[0].each<int64_t>()),
        written(Field(encoded)[1].each<int64_t>()),
        places_(Field(encoded)[2].each<int64_t>()),
        hooks_would_run_(Field(encoded)[3]) {
    for (size_t place = 0; place < examples.size(); ++place) {
      tensor_guards_.emplace_back(examples[place]);
    }
  }

  // Returns the distinct tensors, with the leaves' gradients, if the guards pass.
  std::optional<TensorVector> gather(const TensorList& listed) const {
    if (listed.size() + leaves.size() != places_.size()) {
      return std::nullopt;
    }
    TensorVector tensors(tensor_guards_.size());
    auto place = places_.begin();
    const auto fits = [&](const at::Tensor& tensor) {
      const int64_t here = *place++;
      if (here == kNone || !tensor.defined()) {
        return here == kNone && !tensor.defined();
      }
      if (tensors[here].defined()) {
        return tensors[here].is_same(tensor);
      }
      return tensor_guards_[here].accepts(tensors[here] = tensor);
    };
    for (size_t n = 0; n < listed.size(); ++n) {
      if (!fits(listed[n])) {
        return std::nullopt;
      }
    }
    for (const int64_t leaf : leaves) {
      if ((hooks_would_run_ && accumulator_has_hooks(tensors[leaf])) || !fits(tensors[leaf].grad())) {
        return std::nullopt;
      }
    }
    return overlap(tensors) ? std::nullopt : std::optional(std::move(tensors));
  }

 private:
  // Whether a tensor that changes, or whose gradient may, shares memory with another.
  bool overlap(const TensorVector& tensors) const {
    struct Span {
      const char *begin, *end;
      bool changes;
    };
    std::vector<Span> spans(tensors.size());
    for (size_t place = 0; place < tensors.size(); ++place) {
      const auto* begin = static_cast<const char*>(tensors[place].const_data_ptr());
      spans[place] = {begin, begin + tensor_guards_[place].bytes(), false};
    }
    for (const int64_t place : written) {
      spans[place].changes = true;
    }
    for (const int64_t leaf : leaves) {
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(tensors[leaf]); };
      if (!spans[leaf].changes && tensors[leaf].requires_grad() && std::ranges::count_if(tensors, is_it) > 1) {
        return true;
      }
    }
    std::ranges::sort(spans, {}, &Span::begin);
    const char *end_of_any = nullptr, *end_of_changing = nullptr;
    for (const Span& span : spans) {
      if (span.begin < span.end && span.begin < (span.changes ? end_of_any : end_of_changing)) {
        return true;
      }
      end_of_any = std::max(end_of_any, span.end);
      end_of_changing = span.changes ? std::max(end_of_changing, span.end) : end_of_changing;
    }
    return false;
  }

  const std::vector<int64_t> places_;
  const bool hooks_would_run_;
  std::vector<TensorGuard> tensor_guards_;
};

// Does what `StepProgram.take` does, for a program that needs no Python. It has no deadline, since a step is small
// and must not stop halfway through its update.
class NativeStep : public torch::CustomClassHolder {
 public:
  NativeStep(c10::intrusive_ptr<Guards> guards, c10::intrusive_ptr<Binding> binding, const c10::IValue& encoded)
      : guards_(std::move(guards)),
        binding_(std::move(binding)),
        results_(Field(encoded)[0].each<int64_t>()),
        reassigned_(Field(encoded)[1].each<int64_t>()),
        gradients_(Field(encoded)[2].each<int64_t>()),
        verdict_(Field(encoded)[3]),
        last_refuser_(Field(encoded)[4]) {}

  // Takes one training step. If it returns no results, nothing has changed.
  std::optional<TensorVector> take(const TensorList& listed, const std::vector<double>& numbers) const {
    std::optional<TensorVector> gathered = guards_->gather(listed);
    if (!gathered) {
      return std::nullopt;
    }
    TensorVector& values = *gathered;
    if (!run(values, numbers) || (verdict_ != kNone && !*values[verdict_].const_data_ptr<bool>())) {
      return std::nullopt;
    }
    for (const int64_t place : guards_->written) {
      values[place].unsafeGetTensorImpl()->bump_version();
    }
    for (size_t n = 0; n < reassigned_.size(); ++n) {
      values[reassigned_[n]].mutable_grad() = gradients_[n] == kNone ? at::Tensor() : values[gradients_[n]];
    }
    TensorVector results;
    for (const int64_t place : results_) {
      results.push_back(values[place]);
    }
    return results;
  }

 private:
  // Appends the program's outputs to its inputs, unless it refuses them.
  bool run(TensorVector& values, const std::vector<double>& numbers) const {
    const at::Tensor vector = at::detail::empty_cpu({std::ssize(numbers) + 1}, at::kDouble);
    *std::ranges::copy(numbers, vector.mutable_data_ptr<double>()).out = 0;
    Tensors inputs;
    inputs.reserve(values.size() + 1);
    for (const at::Tensor& value : values) {
      inputs.push_back(value);
    }
    inputs.push_back(vector);
    Run run(binding_, inputs);
    try {
      const auto [position, outputs] = run.advance(false, Clock::kNever);
      TORCH_INTERNAL_ASSERT(position == kNone);
      values.reserve(values.size() + outputs.size());
      for (size_t n = 0; n < outputs.size(); ++n) {
        values.push_back(outputs.get(n).value());
      }
    } catch (const c10::Error&) {
      if (run.position() > last_refuser_) {
        throw;
      }
      return false;
    }
    return true;
  }

  const c10::intrusive_ptr<Guards> guards_;
  const c10::intrusive_ptr<Binding> binding_;
  const std::vector<int64_t> results_, reassigned_, gradients_;
  const int64_t verdict_, last_refuser_;
};

}  // namespace agspeed
