// Computes a table of numbers from a call's sizes. `_compiler/ir/formulas.py` writes the formulas.

#pragma once

#include <algorithm>

#include "field.h"

namespace agspeed {

using Numbers = std::vector<int64_t>;
using Number = int64_t;  // A position in such a table.

struct Formula {
  enum class Operator { kAdd, kMul, kFloorDiv, kMod, kMax, kMin, kConstant };

  Operator op;
  Number left, right;  // A constant has its value in the place of `left`.

  static Formula read(Field f) {
    return {static_cast<Operator>(f[0].value().toInt()), f[1], f[2]};
  }

  int64_t value(const Numbers& earlier) const {
    if (op == Operator::kConstant) {
      return left;
    }
    const int64_t a = earlier.at(left), b = earlier.at(right);
    switch (op) {
      case Operator::kAdd:
        return a + b;
      case Operator::kMul:
        return a * b;
      case Operator::kFloorDiv:
        return floor_divide(a, b);
      case Operator::kMod:
        return a - floor_divide(a, b) * b;
      case Operator::kMax:
        return std::max(a, b);
      default:
        return std::min(a, b);
    }
  }

 private:
  static int64_t floor_divide(int64_t a, int64_t b) {
    TORCH_CHECK(b != 0, "a size is divided by zero");
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
};

// Returns the given numbers, followed by one for each formula.
inline Numbers tabulate(Numbers given, const std::vector<Formula>& formulas) {
  given.reserve(given.size() + formulas.size());
  for (const Formula& formula : formulas) {
    given.push_back(formula.value(given));
  }
  return given;
}

}  // namespace agspeed
