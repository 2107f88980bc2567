// A program as the executor holds it. `_runtime/executor/encoding.py` writes it.

#pragma once

#include "numbers.h"

namespace agspeed {

// Every size is a `Number`, so that a program serves any sizes that it is bound to.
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
  std::vector<Formula> formulas;      // For the numbers that follow the given sizes.
  std::vector<Number> symbols;        // A thunk's own formulas begin with these.

  static Program read(Field f) {
    return {f[0].each<Buffer>(), f[1].each<BufferId>(), f[2].each<Constant>(), f[3].each<Instruction>(),
            f[4].each<Output>(), f[5].each<BufferId>(), f[6].each<Formula>(),  f[7].each<Number>()};
  }
};

}  // namespace agspeed
