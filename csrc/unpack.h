// Fills an operator's struct from a Python tuple of its fields, in order. A pointer takes a tensor
// or None, an enum takes an int, and a nested struct takes a tuple.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>
#include <utility>

namespace dal3d {

template <class T>
T unpack(pybind11::handle value);

struct Field {
  pybind11::handle value;

  template <class T>
  operator T() const {
    return unpack<T>(value);
  }
};

template <class Struct, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., Field{}}; }) {
    return count_fields<Struct, Fields..., Field>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
T unpack(pybind11::handle value) {
  if constexpr (std::is_pointer_v<T>) {
    if (value.is_none()) return nullptr;
    static const pybind11::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    return reinterpret_cast<T>(value.attr(data_ptr)().template cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(value.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value.cast<T>();
  } else {
    const auto fields = value.cast<pybind11::tuple>();
    if (fields.size() != count_fields<T>()) {
      throw pybind11::type_error("wrong number of fields for " + pybind11::type_id<T>());
    }
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return T{Field{fields[I]}...};
    }(std::make_index_sequence<count_fields<T>()>());
  }
}

}  // namespace dal3d
