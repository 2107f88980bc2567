// Reads the nested tuples in which Python sends data. Their fields are in the order of a struct's members.

#pragma once

#include <ATen/core/ivalue.h>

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

  // Python sends an address as an integer.
  template <class Pointer>
  Pointer pointer() const {
    return reinterpret_cast<Pointer>(value_.toInt());
  }

  const c10::IValue& value() const {
    return value_;
  }

 private:
  const c10::IValue& value_;
};

// Undoes `flattened` in `encoding.py`. Python takes microseconds to hand over each tuple of a nest.
inline c10::IValue unflattened(const std::vector<int64_t>& codes, const c10::IValue& others) {
  enum Kind { kInteger, kTuple, kOther };
  std::vector<c10::IValue> stack;
  for (const int64_t code : codes) {
    const int64_t kind = code & 3, number = code >> 2;
    if (kind == kTuple) {
      TORCH_INTERNAL_ASSERT(0 <= number && number <= std::ssize(stack));
      std::vector<c10::IValue> items(stack.end() - number, stack.end());
      stack.resize(stack.size() - number);
      stack.emplace_back(c10::ivalue::Tuple::create(std::move(items)));
    } else {
      stack.push_back(kind == kInteger ? c10::IValue(number) : others.toTupleRef().elements().at(number));
    }
  }
  return stack.at(0);
}

}  // namespace agspeed
