// A thunk is what runs an instruction: compiled code, an op of torch's, or Python.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "pool.h"
#include "program.h"

namespace agspeed {

// One call of a kernel or a routine. They all have this signature: see `_targets/cpu/kernel.h`.
struct Pass {
  struct Failure {
    int64_t check, culprit;  // Checks count from 1, and 0 means that none failed.
  };
  using Entry = Failure (*)(void* const* pointers, const void* settings, void* scratch);

  Entry entry;
  const void* settings;  // Python keeps these alive.
  int64_t scratch_bytes;
  std::vector<int64_t> tensors;  // Positions among the instruction's operands and results. kNone is a null pointer.

  static Pass read(Field f) {
    const int64_t entry = f[0], settings = f[1];
    return {reinterpret_cast<Entry>(entry), reinterpret_cast<const void*>(settings), f[2], f[3].each<int64_t>()};
  }
};

// What is raised for an index that a pass finds out of range, which takes the place of any "{}".
struct Complaint {
  bool is_index_error;
  std::string text;

  static Complaint read(Field f) {
    return {f[0], f[1].value().toStringRef()};
  }

  void raise(int64_t culprit) const {
    std::string message = text;
    if (const size_t place = message.find("{}"); place != std::string::npos) {
      message.replace(place, 2, std::to_string(culprit));
    }
    TORCH_CHECK_INDEX(!is_index_error, message);
    TORCH_CHECK(false, message);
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

using Pointers = c10::SmallVector<void*, 16>;

struct Thunk : torch::CustomClassHolder {
  bool fills;  // It writes into results that it is given. If not, it returns its own.
  std::optional<c10::OperatorHandle> op;
  std::optional<std::vector<Pass>> passes;
  std::vector<Complaint> complaints;  // One for each check.

  static c10::intrusive_ptr<Thunk> in_python(bool fills) {
    auto thunk = c10::make_intrusive<Thunk>();
    thunk->fills = fills;
    return thunk;
  }

  static c10::intrusive_ptr<Thunk> calling(const std::string& name, const std::string& overload, bool fills) {
    auto thunk = in_python(fills);
    thunk->op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    return thunk;
  }

  static c10::intrusive_ptr<Thunk> in_passes(const c10::IValue& passes, const c10::IValue& complaints) {
    auto thunk = in_python(true);
    thunk->passes = Field(passes).each<Pass>();
    thunk->complaints = Field(complaints).each<Complaint>();
    return thunk;
  }

  bool needs_python() const {
    return !op && !passes;
  }

  void run_passes(const Pointers& all) const {
    for (const Pass& pass : passes.value()) {
      Pointers chosen;
      for (const int64_t position : pass.tensors) {
        chosen.push_back(position == kNone ? nullptr : all.at(position));
      }
      const Pass::Failure failure = pass.entry(chosen.data(), pass.settings, scratch_of_at_least(pass.scratch_bytes));
      if (failure.check) {
        complaints.at(failure.check - 1).raise(failure.culprit);
      }
    }
  }

  void run_passes_on(const std::vector<at::Tensor>& tensors) const {
    Pointers all;
    for (const at::Tensor& tensor : tensors) {
      all.push_back(const_cast<void*>(tensor.const_data_ptr()));
    }
    run_passes(all);
  }
};

}  // namespace agspeed
