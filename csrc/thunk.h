// A thunk is what runs an instruction: compiled code, a launch on a GPU, an op of torch's, or Python.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "launch.h"
#include "pool.h"
#include "program.h"

namespace agspeed {

// A word of a pass's settings that depends on the sizes.
struct Blank {
  int64_t word;
  Number number;

  static Blank read(Field f) {
    return {f[0], f[1]};
  }
};

// One call of a kernel or a routine. They all have these signatures: see `_targets/cpu/kernel.h`.
struct Pass {
  struct Failure {
    int64_t check, culprit;  // Checks count from 1, and 0 means that none failed.
  };
  using Entry = Failure (*)(void* const* pointers, const void* settings, void* scratch);
  using Prepare = int64_t (*)(void* settings);

  Entry entry;
  Prepare prepare;
  std::vector<int64_t> settings;  // Python keeps alive what they point to.
  std::vector<Blank> blanks;
  std::vector<int64_t> tensors;  // Positions among the instruction's operands and results. kNone is a null pointer.
  int64_t scratch_bytes = 0;

  static Pass read(Field f) {
    return {
        f[0].pointer<Entry>(), f[1].pointer<Prepare>(), f[2].each<int64_t>(), f[3].each<Blank>(), f[4].each<int64_t>()};
  }

  void bind(const Numbers& numbers) {
    for (const Blank& blank : blanks) {
      settings.at(blank.word) = numbers.at(blank.number);
    }
    scratch_bytes = prepare(settings.data());
  }
};

// What is raised for an index that a pass finds out of range.
struct Complaint {
  bool is_index_error;
  std::string text;  // It may have "{}" for the index, and "{size}".
  Number size;

  static Complaint read(Field f) {
    return {f[0], f[1].value().toStringRef(), f[2]};
  }

  void raise(int64_t culprit, const Numbers& numbers) const {
    const std::string message = filled(filled(text, "{}", culprit), "{size}", numbers.at(size));
    TORCH_CHECK_INDEX(!is_index_error, message);
    TORCH_CHECK(false, message);
  }

 private:
  static std::string filled(std::string text, std::string_view blank, int64_t value) {
    const size_t place = text.find(blank);
    return place == std::string::npos ? text : text.replace(place, blank.size(), std::to_string(value));
  }
};

// One block for all of a thread's passes, so that it stays in cache.
inline void* scratch_of_at_least(int64_t bytes) {
  thread_local at::Tensor block;
  if (bytes > (block.defined() ? block.numel() : 0)) {
    block.reset();
    block = pooled_empty({std::max<int64_t>(bytes, 1 << 20)}, {1}, at::kByte);
    // Unused lanes compute on whatever is there, and subnormals would slow them down.
    std::memset(block.mutable_data_ptr(), 0, block.numel());
  }
  return bytes ? block.mutable_data_ptr() : nullptr;
}

// A thunk of passes or of a launch serves any sizes. What runs is the copy that `at` makes for one set of them.
struct Thunk : torch::CustomClassHolder {
  bool fills;  // It writes into results that it is given. If not, it returns its own.
  std::optional<c10::OperatorHandle> op;
  bool copies = false;  // Its op takes a list of the results and a list of the operands, and not the call's arguments.
  bool skips_autograd = false;  // With grad mode off, autograd's kernels would only pass its op on.
  std::optional<std::vector<Pass>> passes;
  std::vector<Complaint> complaints;  // One for each check of the passes.
  std::optional<Launch> launch;
  std::vector<Formula> formulas;  // For the numbers of all three, from the program's symbols.
  Numbers numbers;

  static c10::intrusive_ptr<Thunk> in_python(bool fills) {
    auto thunk = c10::make_intrusive<Thunk>();
    thunk->fills = fills;
    return thunk;
  }

  static c10::intrusive_ptr<Thunk> calling(const std::string& name, const std::string& overload, bool fills) {
    auto thunk = in_python(fills);
    thunk->op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    // They track views and count writes, which only our own results can do without. A user's op may do anything.
    thunk->skips_autograd = name.starts_with("aten::") && (fills || !thunk->op->schema().hasAnyAliasInfo());
    return thunk;
  }

  // Copies each operand to the result of its position, all in one launch.
  static c10::intrusive_ptr<Thunk> copying() {
    auto thunk = calling("aten::_foreach_copy_", "", true);
    thunk->copies = true;
    return thunk;
  }

  static c10::intrusive_ptr<Thunk> in_passes(const c10::IValue& encoded) {
    auto thunk = in_python(true);
    thunk->passes = Field(encoded)[0].each<Pass>();
    thunk->complaints = Field(encoded)[1].each<Complaint>();
    thunk->formulas = Field(encoded)[2].each<Formula>();
    return thunk;
  }

  static c10::intrusive_ptr<Thunk> launching(const c10::IValue& encoded) {
    auto thunk = in_python(true);
    thunk->launch = Launch::read(Field(encoded)[0]);
    thunk->formulas = Field(encoded)[1].each<Formula>();
    return thunk;
  }

  c10::intrusive_ptr<Thunk> at(const Numbers& symbols) const {
    auto bound = c10::make_intrusive<Thunk>(*this);
    bound->numbers = tabulate(symbols, formulas);
    for (size_t position = 0; passes && position < passes->size(); ++position) {
      (*bound->passes)[position].bind(bound->numbers);
    }
    if (launch) {
      launch->check_grid(bound->numbers);
    }
    return bound;
  }

  bool depends_on_sizes() const {
    return passes || launch;
  }

  bool needs_python() const {
    return !op && !passes && !launch;
  }

  void call(torch::jit::Stack& stack) const {
    const c10::impl::ExcludeDispatchKeyGuard skipped(
        skips_autograd ? c10::autograd_dispatch_keyset_with_ADInplaceOrView : c10::DispatchKeySet());
    op->callBoxed(stack);
  }

  void run_passes(const Operands& all) const {
    for (const Pass& pass : passes.value()) {
      c10::SmallVector<void*, 16> chosen;
      for (const int64_t position : pass.tensors) {
        chosen.push_back(position == kNone ? nullptr : all.at(position).address);
      }
      void* const scratch = scratch_of_at_least(pass.scratch_bytes);
      const Pass::Failure failure = pass.entry(chosen.data(), pass.settings.data(), scratch);
      if (failure.check) {
        complaints.at(failure.check - 1).raise(failure.culprit, numbers);
      }
    }
  }

  // Does for Python what a run does with its own memory.
  void run_on(const std::vector<at::Tensor>& tensors) const {
    Operands operands;
    for (const at::Tensor& tensor : tensors) {
      operands.push_back({const_cast<void*>(tensor.const_data_ptr()), tensor.storage().nbytes()});
    }
    if (!launch) {
      return run_passes(operands);
    }
    if (launch->initial) {
      tensors.back().fill_(*launch->initial);
    }
    launch->run(operands, numbers, tensors.back().device());
  }
};

}  // namespace agspeed
