// Conversions between fp32 and the 16-bit floats, with the same bits as formats/base/floats.h.
// Highway includes this file once for each target.

#if defined(RANKSCOPE_KERNELS_CPU_SIMD_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKSCOPE_KERNELS_CPU_SIMD_CONVERT_INL_H
#undef RANKSCOPE_KERNELS_CPU_SIMD_CONVERT_INL_H
#else
#define RANKSCOPE_KERNELS_CPU_SIMD_CONVERT_INL_H
#endif

#include "formats/base/floats.h"
#include "kernels/core/dtype.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankscope::kernels::cpu::HWY_NAMESPACE {

// Without F16C, Highway's fp16 conversions turn NaN and Inf into finite numbers.
inline constexpr bool converts_f16 = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using Float16s = hn::Rebind<hwy::float16_t, Floats>;

inline void widen(DType dtype, const void* x, int64_t n, float* y) {
  const auto* bits = static_cast<const uint16_t*>(x);
  int64_t i = 0;
  if (dtype == DType::bf16) {
    for (; i + lanes <= n; i += lanes) {
      const auto words = hn::PromoteTo(Words(), hn::LoadU(Halves(), bits + i));
      store(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), y + i);
    }
    for (; i < n; ++i) y[i] = from_bf16(bits[i]);
    return;
  }
  for (; converts_f16 && i + lanes <= n; i += lanes) {
    store(hn::PromoteTo(Floats(), hn::BitCast(Float16s(), hn::LoadU(Halves(), bits + i))), y + i);
  }
  for (; i < n; ++i) y[i] = from_f16(bits[i]);
}

inline void narrow(DType dtype, const float* x, int64_t n, void* y) {
  auto* bits = static_cast<uint16_t*>(y);
  int64_t i = 0;
  if (dtype == DType::bf16) {
    // Older versions of Highway truncate.
    for (; i + lanes <= n; i += lanes) {
      const Vec value = load(x + i);
      const Vec quiet = hn::BitCast(Floats(), hn::Set(Words(), 0x7fc00000));
      const auto words = hn::BitCast(Words(), hn::IfThenElse(hn::IsNaN(value), quiet, value));
      const auto odd = hn::And(hn::ShiftRight<16>(words), hn::Set(Words(), 1));
      const auto high = hn::ShiftRight<16>(hn::Add(words, hn::Add(odd, hn::Set(Words(), 0x7fff))));
      const auto as_signed = hn::BitCast(hn::RebindToSigned<Floats>(), high);
      hn::StoreU(hn::DemoteTo(Halves(), as_signed), Halves(), bits + i);
    }
    for (; i < n; ++i) bits[i] = to_bf16(x[i]);
    return;
  }
  for (; converts_f16 && i + lanes <= n; i += lanes) {
    hn::StoreU(hn::BitCast(Halves(), hn::DemoteTo(Float16s(), load(x + i))), Halves(), bits + i);
  }
  for (; i < n; ++i) bits[i] = to_f16(x[i]);
}

}  // namespace rankscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
