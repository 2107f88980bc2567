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

}  // namespace agspeed
