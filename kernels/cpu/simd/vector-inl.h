// What the routines share: loops over arrays of any length, sums and the exponential.
// Highway includes this file once for each target.

#if defined(RANKSCOPE_KERNELS_CPU_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKSCOPE_KERNELS_CPU_SIMD_VECTOR_INL_H
#undef RANKSCOPE_KERNELS_CPU_SIMD_VECTOR_INL_H
#else
#define RANKSCOPE_KERNELS_CPU_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace rankscope::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;

inline constexpr int64_t lanes = hn::MaxLanes(Floats());
inline constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec zeros() { return hn::Zero(Floats()); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, Floats(), to); }
HWY_INLINE float sum_of_lanes(Vec value) { return hn::GetLane(hn::SumOfLanes(Floats(), value)); }

// The same vector in each of several arrays.
struct WholeVector {
  int64_t index;

  HWY_INLINE Vec read(const float* array, float /*filler*/ = 0) const {
    return load(array + index);
  }
  HWY_INLINE void write(Vec value, float* array) const { store(value, array + index); }
};

// An array's end goes through a buffer, so that an element's result does not depend on its place.
struct PartialVector {
  int64_t index;
  int64_t count;

  HWY_INLINE Vec read(const float* array, float filler = 0) const {
    float buffer[lanes];
    store(splat(filler), buffer);
    std::copy_n(array + index, count, buffer);
    return load(buffer);
  }
  HWY_INLINE void write(Vec value, float* array) const {
    float buffer[lanes];
    store(value, buffer);
    std::copy_n(buffer, count, array + index);
  }
};

template <class Body>
HWY_INLINE void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + lanes <= n; i += lanes) body(WholeVector{i});
  if (i < n) body(PartialVector{i, n - i});
}

// Runs total = step(at, total) in four independent chains, which hides latency and shortens each
// chain's rounding, and merges them.
template <class Step, class Merge>
HWY_INLINE Vec fold(int64_t n, Vec start, Step step, Merge merge) {
  Vec a = start, b = start, c = start, d = start;
  int64_t i = 0;
  for (; i + 4 * lanes <= n; i += 4 * lanes) {
    a = step(WholeVector{i}, a);
    b = step(WholeVector{i + lanes}, b);
    c = step(WholeVector{i + 2 * lanes}, c);
    d = step(WholeVector{i + 3 * lanes}, d);
  }
  for (; i + lanes <= n; i += lanes) a = step(WholeVector{i}, a);
  if (i < n) b = step(PartialVector{i, n - i}, b);
  return merge(merge(a, b), merge(c, d));
}

template <class Step>
HWY_INLINE float sum_over(int64_t n, Step step) {
  return sum_of_lanes(fold(n, zeros(), step, [](Vec a, Vec b) HWY_ATTR { return hn::Add(a, b); }));
}

// Within about one unit in the last place. Unlike Highway's, it keeps NaN, and gives Inf above
// 88.3; below -87.3 it gives 0, not a subnormal.
HWY_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n, and leaves n + 127 in the low bits.
  const Vec magic = splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, splat(1.44269504F), magic);
  const Vec n = hn::Sub(shifted, magic);
  const hn::RebindToUnsigned<Floats> bits;
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(bits, shifted)));
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vec r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  // A least-squares fit at Chebyshev points of |r| <= ln 2 / 2, with a relative error of 4e-9.
  Vec p = hn::MulAdd(splat(0.00137513818F), r, splat(0.00836892333F));
  p = hn::MulAdd(p, r, splat(0.0416695327F));
  p = hn::MulAdd(p, r, splat(0.166665182F));
  p = hn::MulAdd(p, r, splat(0.499999881F));
  p = hn::MulAdd(p, r, splat(1));
  p = hn::MulAdd(p, r, splat(1));
  const Vec result = hn::IfThenZeroElse(hn::Lt(x, splat(-87.3F)), hn::Mul(p, power));
  return hn::IfThenElse(hn::Gt(x, splat(88.3F)), splat(infinity), result);
}

}  // namespace rankscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
