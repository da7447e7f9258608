// What the numbers of dtypes and phases stand for. The trace format, the C ABI, the kernels and the
// runtime each have an enumeration of their own, with these values.
#pragma once

#include <cstddef>
#include <iterator>
#include <string_view>

namespace rankscope {

struct DTypeTraits {
  std::string_view name;
  size_t bytes = 0;
  bool is_integer = false;  // or bool
};

inline constexpr DTypeTraits known_dtypes[] = {
    {"unknown"},         {"fp32", 4},        {"bf16", 2},         {"fp16", 2},
    {"fp64", 8},         {"int8", 1, true},  {"uint8", 1, true},  {"int16", 2, true},
    {"uint16", 2, true}, {"int32", 4, true}, {"uint32", 4, true}, {"int64", 8, true},
    {"bool", 1, true},   {"fp8e4m3", 1},     {"fp8e5m2", 1}};

// A code from a newer writer is "unknown", and has no size.
constexpr const DTypeTraits& dtype_traits(int code) {
  return known_dtypes[code >= 0 && code < std::ssize(known_dtypes) ? code : 0];
}

constexpr const char* phase_name(int code) {
  constexpr const char* names[] = {"none", "data", "forward", "backward", "optimizer"};
  return names[code >= 0 && code < std::ssize(names) ? code : 0];
}

}  // namespace rankscope
