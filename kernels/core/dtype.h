#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "formats/base/codes.h"

namespace rankscope::kernels {

// The values are those of the trace format and the C ABI.
enum class DType : uint8_t {
  f32 = 1,
  bf16 = 2,
  f16 = 3,
  f64 = 4,
  i8 = 5,
  u8 = 6,
  i16 = 7,
  u16 = 8,
  i32 = 9,
  u32 = 10,
  i64 = 11,
  boolean = 12,
  f8_e4m3 = 13,
  f8_e5m2 = 14,
};

// In bytes; 0 for a value that is no member.
constexpr size_t size_of(DType dtype) { return dtype_traits(static_cast<int>(dtype)).bytes; }
constexpr bool is_integer(DType dtype) { return dtype_traits(static_cast<int>(dtype)).is_integer; }
constexpr std::string_view name_of(DType dtype) {
  return dtype_traits(static_cast<int>(dtype)).name;
}

}  // namespace rankscope::kernels
