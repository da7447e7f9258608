#pragma once

#include <cstdint>

namespace rankscope::kernels {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr bool in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

}  // namespace rankscope::kernels
