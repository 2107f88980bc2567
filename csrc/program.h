// A program as the executor holds it. Python sends it as nested tuples, whose fields are in the order of
// the members here: see `_runtime/executor/encoding.py`.

#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <vector>

namespace agspeed {

// Converts a value to whichever type it is assigned to. A struct is read from a tuple by its `read`.
class Field {
 public:
  explicit Field(const c10::IValue& value) : value_(value) {}

  Field operator[](size_t position) const {
    return Field(value_.toTupleRef().elements().at(position));
  }

  template <class T>
  operator T() const {
    if constexpr (requires { T::read(*this); }) {
      return T::read(*this);
    } else {
      return value_.to<T>();
    }
  }

  template <class T>
  std::vector<T> each() const {
    std::vector<T> items;
    for (const c10::IValue& item : value_.toTupleRef().elements()) {
      items.push_back(Field(item).operator T());
    }
    return items;
  }

  const c10::IValue& value() const {
    return value_;
  }

 private:
  const c10::IValue& value_;
};

// These are positions in tables. Every size is a `Number`, so that a program serves any sizes that it is bound to.
using Number = int64_t;
using BufferId = int64_t;
constexpr int64_t kNone = -1;

struct Buffer {
  at::ScalarType dtype;
  at::Device device;
  std::vector<Number> sizes, strides;
  bool is_pooled;
  BufferId arena;  // Whose memory it lies in, if not its own: an arena, or an input that it replaces.
  Number offset_bytes;

  static Buffer read(Field f) {
    return {f[0], f[1].value().toDevice(), f[2].each<Number>(), f[3].each<Number>(), f[4], f[5], f[6]};
  }
};

struct View {
  BufferId buffer;
  bool is_whole;
  std::vector<Number> sizes, strides;
  Number offset;

  static View read(Field f) {
    return {f[0], f[1], f[2].each<Number>(), f[3].each<Number>(), f[4]};
  }
};

// An argument of a library call.
struct Argument {
  enum class Kind { kConstant, kDefault, kNumber, kOperand, kList, kNumberAsTensor };

  Kind kind;
  c10::IValue value;  // The constant, the `Number`, or the operand's position.
  std::vector<Argument> items;

  static Argument read(Field f) {
    return {static_cast<Kind>(f[0].value().toInt()), f[1].value(), f[2].each<Argument>()};
  }
};

struct Instruction {
  int64_t thunk;  // A position in the binding's table of thunks.
  std::vector<View> operands;
  std::vector<BufferId> results;  // kNone for one that nothing reads.
  std::vector<Argument> arguments;
  std::vector<int64_t> picks;  // Where each result is among all that the op returns, lists flattened.
  bool trusts_layouts;         // It needs its operands exactly as they were declared.
  std::vector<BufferId> dying;

  static Instruction read(Field f) {
    return {f[0], f[1].each<View>(),    f[2].each<BufferId>(), f[3].each<Argument>(), f[4].each<int64_t>(),
            f[5], f[6].each<BufferId>()};
  }
};

struct Output {
  View view;        // Its buffer is kNone if the output is not a tensor.
  int64_t same_as;  // An earlier output that must be the same object.
  bool is_own;      // It must not be the same object as an earlier one.

  static Output read(Field f) {
    return {f[0], f[1], f[2]};
  }
};

struct Constant {
  BufferId buffer;
  at::Tensor tensor;

  static Constant read(Field f) {
    return {f[0], f[1].value().toTensor()};
  }
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<BufferId> inputs;  // kNone for one that nothing reads.
  std::vector<Constant> constants;
  std::vector<Instruction> instructions;
  std::vector<Output> outputs;
  std::vector<BufferId> overwritten;  // The inputs that the program writes to.

  static Program read(Field f) {
    return {f[0].each<Buffer>(),      f[1].each<BufferId>(), f[2].each<Constant>(),
            f[3].each<Instruction>(), f[4].each<Output>(),   f[5].each<BufferId>()};
  }
};

}  // namespace agspeed
