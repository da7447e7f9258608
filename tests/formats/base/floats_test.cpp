#include "formats/base/floats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace rankscope {
namespace {

// The formats' definition. E4M3 has no Inf, and keeps only its highest code for NaN.
double by_definition(uint32_t bits, int exponent_bits, int fraction_bits, bool has_infinity) {
  const int fractions = 1 << fraction_bits;
  const int top = (1 << exponent_bits) - 1;
  const int fraction = bits % fractions;
  const int exponent = bits / fractions & top;
  double size = std::ldexp(fraction + (exponent > 0 ? fractions : 0),
                           std::max(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top && has_infinity) size = fraction == 0 ? INFINITY : NAN;
  if (exponent == top && fraction == fractions - 1) size = NAN;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

TEST(Floats, EveryCodeWidensToItsValue) {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    ASSERT_TRUE(same(from_f16(bits), by_definition(bits, 5, 10, true))) << bits;
    ASSERT_TRUE(same(from_bf16(bits), by_definition(bits, 8, 7, true))) << bits;
  }
  for (uint32_t bits = 0; bits < 1 << 8; ++bits) {
    ASSERT_TRUE(same(from_f8_e4m3(bits), by_definition(bits, 4, 3, false))) << bits;
    ASSERT_TRUE(same(from_f8_e5m2(bits), by_definition(bits, 5, 2, true))) << bits;
  }
}

void expect_nearest_even(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity) {
  for (uint16_t low = 0; low < infinity; ++low) {
    const double below = widen(low);
    const double gap = low + 1 < infinity ? widen(low + 1) - below : below - widen(low - 1);
    const auto tie = static_cast<float>(below + gap / 2);
    ASSERT_EQ(narrow(widen(low)), low);
    ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), low);
    ASSERT_EQ(narrow(tie), low + low % 2);
    ASSERT_EQ(narrow(-std::nextafter(tie, INFINITY)), 0x8000 + low + 1);
  }
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7f800001U)))));
}

TEST(Floats, NarrowingRoundsToNearestEven) {
  expect_nearest_even(from_f16, to_f16, 0x7c00);
  expect_nearest_even(from_bf16, to_bf16, 0x7f80);
}

TEST(Floats, LimitsAreThoseOfTheCodes) {
  EXPECT_EQ(f16_format.largest, from_f16(0x7bff));
  EXPECT_EQ(bf16_format.largest, from_bf16(0x7f7f));
  EXPECT_EQ(f8_e4m3_format.largest, from_f8_e4m3(0x7e));
  EXPECT_EQ(f8_e5m2_format.largest, from_f8_e5m2(0x7b));
  EXPECT_EQ(1 + f16_format.epsilon, from_f16(0x3c01));
  EXPECT_EQ(1 + bf16_format.epsilon, from_bf16(0x3f81));
  EXPECT_EQ(1 + f8_e4m3_format.epsilon, from_f8_e4m3(0x39));
  EXPECT_EQ(1 + f8_e5m2_format.epsilon, from_f8_e5m2(0x3d));
}

}  // namespace
}  // namespace rankscope
