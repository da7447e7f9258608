#include "formats/trace/values.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <string>

namespace rankscope::trace {
namespace {

using testing::ElementsAre;
using testing::IsNan;

constexpr double inf = std::numeric_limits<double>::infinity();

Values fragment(uint64_t offset, uint32_t planes, const std::string& data) {
  Values values;
  values.set_offset(offset);
  values.set_planes(planes);
  values.set_data(data);
  return values;
}

template <typename Stored>
TensorValues whole(DType dtype, std::initializer_list<Stored> elements) {
  const std::string bytes(reinterpret_cast<const char*>(elements.begin()),
                          elements.size() * sizeof(Stored));
  TensorValues values(dtype, bytes.size());
  EXPECT_TRUE(values.add(fragment(0, 0, bytes)));
  EXPECT_TRUE(values.complete());
  return values;
}

TEST(TensorValues, JoinsPlanesAndFragmentsInAnyOrder) {
  TensorValues values(DTYPE_U16, 8);
  EXPECT_TRUE(values.add(fragment(6, 2, "\x04\x40")));
  EXPECT_TRUE(values.add(fragment(0, 2, "\x01\x02\x10\x20")));
  EXPECT_FALSE(values.complete());
  EXPECT_THAT(values.as_integers(), ElementsAre(0x1001, 0x2002));
  EXPECT_TRUE(values.add(fragment(4, 1, "\x03\x30")));
  EXPECT_TRUE(values.complete());
  EXPECT_THAT(values.as_integers(), ElementsAre(0x1001, 0x2002, 0x3003, 0x4004));
}

TEST(TensorValues, RefusesFragmentsThatDoNotFit) {
  TensorValues values(DTYPE_U8, 10);
  EXPECT_TRUE(values.add(fragment(0, 1, "ab")));
  EXPECT_TRUE(values.add(fragment(5, 1, "cd")));
  for (const uint64_t offset : std::initializer_list<uint64_t>{1, 4, 5, 6, 9, UINT64_MAX}) {
    EXPECT_FALSE(values.add(fragment(offset, 1, "xy"))) << offset;
  }
  EXPECT_FALSE(values.add(fragment(2, 2, "xyz")));
  EXPECT_EQ(values.size(), 2);
}

TEST(TensorValues, AClaimedSizeCostsNoMemory) {
  TensorValues values(DTYPE_F32, uint64_t{1} << 60);
  EXPECT_TRUE(values.add(fragment(uint64_t{1} << 59, 4, "abcd")));
  EXPECT_FALSE(values.complete());
}

TEST(TensorValues, ReadsIntegers) {
  EXPECT_THAT(whole<int8_t>(DTYPE_I8, {-128}).as_integers(), ElementsAre(-128));
  EXPECT_THAT(whole<uint8_t>(DTYPE_BOOL, {0, 1, 200}).as_integers(), ElementsAre(0, 1, 200));
  EXPECT_THAT(whole<int16_t>(DTYPE_I16, {-300}).as_integers(), ElementsAre(-300));
  EXPECT_THAT(whole<int32_t>(DTYPE_I32, {-100}).as_doubles(), ElementsAre(-100));
  EXPECT_THAT(whole<uint32_t>(DTYPE_U32, {UINT32_MAX}).as_integers(), ElementsAre(UINT32_MAX));
  EXPECT_THAT(whole<int64_t>(DTYPE_I64, {INT64_MIN}).as_integers(), ElementsAre(INT64_MIN));
  EXPECT_THROW(static_cast<void>(whole<float>(DTYPE_F32, {1}).as_integers()), std::logic_error);
}

TEST(TensorValues, ReadsFloats) {
  EXPECT_THAT(whole<double>(DTYPE_F64, {1e300}).as_doubles(), ElementsAre(1e300));
  EXPECT_THAT(whole<float>(DTYPE_F32, {-1.5F}).as_doubles(), ElementsAre(-1.5));
  EXPECT_THAT(whole<uint16_t>(DTYPE_BF16, {0x3fc0, 0xff80}).as_doubles(), ElementsAre(1.5, -inf));
  EXPECT_THAT(whole<uint16_t>(DTYPE_F16, {0x3c00, 0xfbff, 1, 0x7c00, 0x7e00}).as_doubles(),
              ElementsAre(1, -65504, std::ldexp(1, -24), inf, IsNan()));
  EXPECT_THAT(whole<uint8_t>(DTYPE_F8_E4M3, {0x38, 0x78, 0xfe, 1, 0x7f}).as_doubles(),
              ElementsAre(1, 256, -448, std::ldexp(1, -9), IsNan()));
  EXPECT_THAT(whole<uint8_t>(DTYPE_F8_E5M2, {0x3c, 0x7b, 0xfc, 0x7d}).as_doubles(),
              ElementsAre(1, 57344, -inf, IsNan()));
}

}  // namespace
}  // namespace rankscope::trace
