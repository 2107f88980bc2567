// Runs a program's kernels, routines and library calls, without Python and so without the GIL.
//
// A run is a coroutine. It yields an instruction to Python if its thunk is written in Python or has not been
// autotuned yet, if there is an observer, or if the run's deadline has passed.

#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "memory.h"

namespace agspeed {

using Tensors = c10::List<std::optional<at::Tensor>>;

inline std::optional<at::Tensor> or_none(at::Tensor tensor) {
  return tensor.defined() ? std::optional(std::move(tensor)) : std::nullopt;
}

// The clock of a run's deadline. A test can script it, so that the machine's load does not decide when a run yields.
class Clock {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr Time kNever = Time::max();

  static Time now() {
    const int64_t tick = tick_;
    return tick == kNone ? std::chrono::steady_clock::now() : Time(std::chrono::milliseconds(scripted_ += tick));
  }

  // From now on, each call of `now` advances the time by this much. Without a value, the time is real again.
  static void script(std::optional<int64_t> milliseconds) {
    tick_ = milliseconds.value_or(kNone);
  }

 private:
  static inline std::atomic<int64_t> tick_ = kNone, scripted_ = 0;
};

class Run : public torch::CustomClassHolder {
 public:
  Run(c10::intrusive_ptr<Binding> binding, const Tensors& inputs)
      : binding_(std::move(binding)), program_(*binding_->program), memory_(*binding_) {
    TORCH_CHECK(
        inputs.size() == program_.inputs.size(), "expected ", program_.inputs.size(), " tensors, not ", inputs.size());
    for (size_t position = 0; position < inputs.size(); ++position) {
      memory_.adopt(program_.inputs[position], inputs.get(position).value_or(at::Tensor()));
    }
    for (const BufferId input : program_.overwritten) {
      overwritten_.push_back(memory_.tensor(input));
    }
    for (const Constant& constant : program_.constants) {
      memory_.adopt(constant.buffer, constant.tensor);
    }
  }

  // Returns the position of an instruction for Python to run, with its operands, and with its results if its thunk
  // fills them. At the end it returns kNone and the outputs.
  std::tuple<int64_t, Tensors> advance(bool is_observed, Clock::Time deadline) {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard casts_are_in_the_program(c10::autocast_dispatch_keyset);
    if (std::exchange(is_with_python_, false)) {
      finish_instruction();
    }
    for (; position_ < program_.instructions.size(); finish_instruction()) {
      const Instruction& instruction = program_.instructions[position_];
      const Thunk& thunk = binding_->thunk(instruction);
      if (thunk.fills) {
        for (const BufferId result : instruction.results) {
          memory_.allocate(result);
        }
      }
      if (is_observed || thunk.needs_python() || Clock::now() > deadline) {
        is_with_python_ = true;
        return {position_, tensors_of(instruction, thunk)};
      }
      if (thunk.op) {
        thunk.copies ? copy(instruction, thunk) : call(instruction, thunk);
      } else {
        run_compiled(instruction, thunk);
      }
    }
    return {kNone, outputs()};
  }

  int64_t position() const {
    return position_;
  }

  // Takes the results of the instruction that Python has run.
  void provide(const Tensors& results) {
    const Instruction& instruction = program_.instructions.at(position_);
    for (size_t position = 0; position < instruction.results.size(); ++position) {
      memory_.adopt(instruction.results[position], results.get(position).value_or(at::Tensor()));
    }
  }

 private:
  void finish_instruction() {
    for (const BufferId buffer : program_.instructions[position_++].dying) {
      memory_.release(buffer);
    }
  }

  Tensors tensors_of(const Instruction& instruction, const Thunk& thunk) {
    Tensors tensors;
    for (const View& operand : instruction.operands) {
      tensors.push_back(or_none(memory_.tensor(operand, instruction.trusts_layouts)));
    }
    for (size_t position = 0; thunk.fills && position < instruction.results.size(); ++position) {
      tensors.push_back(memory_.tensor(instruction.results[position]));
    }
    return tensors;
  }

  void run_compiled(const Instruction& instruction, const Thunk& thunk) {
    Operands operands;
    for (const View& view : instruction.operands) {
      operands.push_back(memory_.operand(view.buffer, binding_->numbers[view.offset]));
    }
    for (const BufferId result : instruction.results) {
      operands.push_back(memory_.operand(result));
    }
    if (!thunk.launch) {
      return thunk.run_passes(operands);
    }
    const BufferId last = instruction.results.back();
    if (thunk.launch->initial) {
      memory_.tensor(last).fill_(*thunk.launch->initial);
    }
    thunk.launch->run(operands, thunk.numbers, program_.buffers[last].device);
  }

  void copy(const Instruction& instruction, const Thunk& thunk) {
    c10::List<at::Tensor> results, operands;
    for (size_t position = 0; position < instruction.results.size(); ++position) {
      results.push_back(memory_.tensor(instruction.results[position]));
      operands.push_back(memory_.tensor(instruction.operands.at(position), true));
    }
    torch::jit::Stack stack{std::move(results), std::move(operands), /*non_blocking=*/false};
    thunk.call(stack);
  }

  void call(const Instruction& instruction, const Thunk& thunk) {
    const std::vector<c10::Argument>& parameters = thunk.op->schema().arguments();
    torch::jit::Stack stack;
    stack.reserve(parameters.size());
    for (const Argument& argument : instruction.arguments) {
      const c10::Argument& parameter = parameters[stack.size()];
      stack.push_back(
          argument.kind == Argument::Kind::kDefault ? parameter.default_value().value()
                                                    : evaluate(argument, parameter.type(), instruction));
    }
    for (size_t position = 0; thunk.fills && position < instruction.results.size(); ++position) {
      stack.emplace_back(memory_.tensor(instruction.results[position]));
    }
    const PoolServesAten pooled(std::ranges::any_of(instruction.results, [&](BufferId result) {
      return result != kNone && program_.buffers[result].is_pooled;
    }));
    thunk.call(stack);
    if (!thunk.fills) {
      adopt_results(instruction, stack);
    }
  }

  void adopt_results(const Instruction& instruction, const torch::jit::Stack& stack) {
    c10::SmallVector<const c10::IValue*, 8> returned;
    for (const c10::IValue& value : stack) {
      for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
        returned.push_back(&item);
      }
    }
    for (size_t position = 0; position < instruction.results.size(); ++position) {
      const c10::IValue& item = *returned.at(instruction.picks[position]);
      memory_.adopt(instruction.results[position], item.isTensor() ? item.toTensor() : at::Tensor());
    }
  }

  c10::IValue evaluate(const Argument& argument, const c10::TypePtr& type, const Instruction& instruction) {
    switch (argument.kind) {
      case Argument::Kind::kNumber:
        return binding_->numbers[argument.value.toInt()];
      case Argument::Kind::kOperand:
        return memory_.tensor(instruction.operands[argument.value.toInt()], instruction.trusts_layouts);
      case Argument::Kind::kNumberAsTensor:
        return at::native::wrapped_scalar_tensor(evaluate(argument.items[0], type, instruction).toScalar());
      case Argument::Kind::kList: {
        const c10::TypePtr& list = type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
        c10::impl::GenericList items(list->containedType(0));
        for (const Argument& item : argument.items) {
          items.push_back(evaluate(item, items.elementType(), instruction));
        }
        return items;
      }
      default:
        return argument.value;
    }
  }

  Tensors outputs() {
    Tensors tensors;
    tensors.reserve(program_.outputs.size());
    for (const Output& output : program_.outputs) {
      if (output.same_as != kNone) {
        tensors.push_back(tensors.get(output.same_as));
      } else if (output.view.buffer == kNone) {
        tensors.push_back(std::nullopt);
      } else {
        tensors.push_back(or_none(memory_.tensor(output.view, false, output.is_own)));
      }
    }
    for (size_t position = 0; position < overwritten_.size(); ++position) {
      if (const at::Tensor used = memory_.tensor(program_.overwritten[position]);
          !used.is_same(overwritten_[position])) {
        overwritten_[position].copy_(used);  // It was not laid out as it was traced, so we wrote to a copy.
      }
    }
    for (size_t buffer = 0; buffer < program_.buffers.size(); ++buffer) {
      memory_.release(buffer);
    }
    return tensors;
  }

  const c10::intrusive_ptr<Binding> binding_;
  const Program& program_;
  Memory memory_;
  std::vector<at::Tensor> overwritten_;
  size_t position_ = 0;
  bool is_with_python_ = false;
};

}  // namespace agspeed
