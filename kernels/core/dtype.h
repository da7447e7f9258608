#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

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
constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::i8:
    case DType::u8:
    case DType::boolean:
    case DType::f8_e4m3:
    case DType::f8_e5m2:
      return 1;
    case DType::bf16:
    case DType::f16:
    case DType::i16:
    case DType::u16:
      return 2;
    case DType::f32:
    case DType::i32:
    case DType::u32:
      return 4;
    case DType::f64:
    case DType::i64:
      return 8;
  }
  return 0;
}

constexpr bool is_integer(DType dtype) { return dtype >= DType::i8 && dtype <= DType::boolean; }

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view names[] = {"unknown", "fp32",  "bf16",  "fp16",    "fp64",
                                        "int8",    "uint8", "int16", "uint16",  "int32",
                                        "uint32",  "int64", "bool",  "fp8e4m3", "fp8e5m2"};
  return names[size_of(dtype) == 0 ? 0 : static_cast<size_t>(dtype)];
}

}  // namespace rankscope::kernels
