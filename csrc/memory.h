// A program at known sizes, and what its buffers hold during one run.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <atomic>
#include <mutex>

#include "thunk.h"

namespace agspeed {

using Sizes = c10::SmallVector<int64_t, 8>;

struct SharedProgram : Program, torch::CustomClassHolder {
  SharedProgram(const std::vector<int64_t>& codes, const c10::IValue& others)
      : Program(Program::read(Field(unflattened(codes, others)))) {}
};

// A program at one set of sizes. Threads may run it while another installs thunks.
class Binding : public torch::CustomClassHolder {
 public:
  const c10::intrusive_ptr<SharedProgram> program;
  const Numbers numbers;

  Binding(c10::intrusive_ptr<SharedProgram> shared, Numbers given, std::vector<c10::intrusive_ptr<Thunk>> thunks)
      : program(std::move(shared)), numbers(tabulate(std::move(given), program->formulas)), thunks_(thunks.size()) {
    for (const Number symbol : program->symbols) {
      symbols_.push_back(numbers.at(symbol));
    }
    for (size_t position = 0; position < thunks.size(); ++position) {
      install(position, thunks[position]);
    }
  }

  void install(int64_t position, c10::intrusive_ptr<Thunk> thunk) {
    const std::lock_guard lock(mutex_);
    thunks_.at(position) = owned_.emplace_back(thunk->depends_on_sizes() ? thunk->at(symbols_) : thunk).get();
  }

  Numbers symbols() const {
    return symbols_;
  }

  const Thunk& thunk(const Instruction& instruction) const {
    return *thunks_[instruction.thunk];
  }

  Sizes operator()(const std::vector<Number>& positions) const {
    Sizes sizes;
    for (const Number position : positions) {
      sizes.push_back(numbers[position]);
    }
    return sizes;
  }

 private:
  Numbers symbols_;
  std::vector<std::atomic<const Thunk*>> thunks_;
  std::vector<c10::intrusive_ptr<Thunk>> owned_;
  std::mutex mutex_;
};

class Memory {
 public:
  explicit Memory(const Binding& binding)
      : binding_(binding), buffers_(binding.program->buffers), contents_(buffers_.size()) {}

  // Somebody else made the tensor, so its layout is a guess until we have looked.
  void adopt(BufferId id, at::Tensor tensor) {
    if (id != kNone) {
      contents_[id] = {std::move(tensor), nullptr};
    }
  }

  void allocate(BufferId id) {
    const Buffer& buffer = buffers_[id];
    if (buffer.arena == kNone) {
      at::Tensor tensor = fresh(buffer);
      contents_[id] = {tensor, tensor.mutable_data_ptr()};
      return;
    }
    if (!contents_[buffer.arena].tensor.defined()) {
      allocate(buffer.arena);
    }
    contents_[id] = {{}, static_cast<char*>(address(buffer.arena)) + binding_.numbers[buffer.offset_bytes]};
  }

  void release(BufferId id) {
    contents_[id] = {};
  }

  void* address(BufferId id) {
    Content& content = contents_[id];
    if (!content.data) {
      conform(id);
      content.data = const_cast<void*>(content.tensor.const_data_ptr());
    }
    return content.data;
  }

  // Returns where the buffer's element at that offset lies.
  Operand operand(BufferId id, int64_t offset = 0) {
    char* const first = static_cast<char*>(address(id));
    return {first + offset * c10::elementSize(buffers_[id].dtype), base_of(id).storage().nbytes()};
  }

  at::Tensor tensor(BufferId id) const {
    const Buffer& buffer = buffers_[id];
    return is_in_arena(id) ? part_of(id, buffer.sizes, buffer.strides, 0) : contents_[id].tensor;
  }

  // With `is_own`, it is a new object even where the view is the whole buffer.
  at::Tensor tensor(const View& view, bool as_declared, bool is_own = false) {
    if (as_declared || !view.is_whole) {
      conform(view.buffer);
    }
    if (!view.is_whole || is_in_arena(view.buffer)) {
      return part_of(view.buffer, view.sizes, view.strides, binding_.numbers[view.offset]);
    }
    const at::Tensor& whole = contents_[view.buffer].tensor;
    return is_own && whole.defined() ? whole.detach() : whole;
  }

 private:
  struct Content {
    at::Tensor tensor;     // Made only on demand for a buffer in an arena.
    void* data = nullptr;  // Once the layout is certain.
  };

  at::Tensor fresh(const Buffer& buffer) const {
    const Sizes sizes = binding_(buffer.sizes), strides = binding_(buffer.strides);
    if (buffer.is_pooled) {
      return pooled_empty(sizes, strides, buffer.dtype);
    }
    // The dispatcher would add its own time, and in deterministic mode a fill with NaN.
    return buffer.device.is_cpu() ? at::Tensor(at::detail::empty_strided_cpu(sizes, strides, buffer.dtype))
                                  : at::empty_strided(sizes, strides, at::dtype(buffer.dtype).device(buffer.device));
  }

  bool is_in_arena(BufferId id) const {
    return contents_[id].data && !contents_[id].tensor.defined();
  }

  const at::Tensor& base_of(BufferId id) const {
    return contents_[is_in_arena(id) ? buffers_[id].arena : id].tensor;
  }

  // It shares the buffer's memory and its count of writes, but autograd does not know it as a view.
  at::Tensor part_of(
      BufferId id, const std::vector<Number>& sizes, const std::vector<Number>& strides, int64_t offset) const {
    const Buffer& buffer = buffers_[id];
    const at::Tensor& base = base_of(id);
    const auto dtype = c10::scalarTypeToTypeMeta(buffer.dtype);
    offset += base.storage_offset() + (is_in_arena(id) ? binding_.numbers[buffer.offset_bytes] / dtype.itemsize() : 0);
    if (base.key_set().has(c10::DispatchKey::Python)) {
      return base.as_strided(binding_(sizes), binding_(strides), offset).detach();
    }
    const auto part = c10::make_intrusive<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), dtype);
    part->set_sizes_and_strides(binding_(sizes), binding_(strides), offset);
    if (!base.is_inference()) {
      part->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
    }
    return at::Tensor(part);
  }

  // A library, or a hook on saved tensors, may have laid a tensor out otherwise than it was traced.
  void conform(BufferId id) {
    const Buffer& buffer = buffers_[id];
    at::Tensor& tensor = contents_[id].tensor;
    if (contents_[id].data) {
      return;
    }
    const Sizes sizes = binding_(buffer.sizes), strides = binding_(buffer.strides);
    TORCH_CHECK(tensor.defined(), "a tensor that was traced with shape ", at::IntArrayRef(sizes), " is missing");
    TORCH_CHECK(
        tensor.sizes() == at::IntArrayRef(sizes), "a tensor was traced with shape ", at::IntArrayRef(sizes),
        " but has shape ", tensor.sizes());
    bool fits = tensor.scalar_type() == buffer.dtype && tensor.device() == buffer.device && !tensor.is_neg();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      fits &= sizes[dim] <= 1 || tensor.strides()[dim] == strides[dim];
    }
    if (fits) {
      return;
    }
    at::Tensor copy = fresh(buffer), target = copy;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (strides[dim] == 0) {
        target = target.slice(dim, 0, 1), tensor = tensor.slice(dim, 0, 1);
      }
    }
    target.copy_(tensor);
    tensor = std::move(copy);
  }

  const Binding& binding_;
  const std::vector<Buffer>& buffers_;
  std::vector<Content> contents_;
};

}  // namespace agspeed
