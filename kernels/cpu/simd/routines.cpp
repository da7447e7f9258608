#include "kernels/cpu/simd/routines.h"

#include <vector>

// Each target costs compile time. The routines keep vectors in arrays, which rules out the targets
// whose vectors have no fixed size.
#define HWY_DISABLED_TARGETS                                                          \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128 | HWY_RVV)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/routines.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/panels-inl.h"
#include "kernels/cpu/simd/rows-inl.h"

namespace rankscope::kernels::cpu::HWY_NAMESPACE {

const Routines* routines() {
  static const Routines table = {
      .target = hwy::TargetName(HWY_TARGET),
      .panel_width = panel_width,
      .widen = widen,
      .narrow = narrow,
      .add = add,
      .scale = scale,
      .add_scaled = add_scaled,
      .dot = dot,
      .sum_of_squares = sum_of_squares,
      .swiglu = swiglu,
      .swiglu_backward = swiglu_backward,
      .rms_norm = rms_norm,
      .rms_norm_backward = rms_norm_backward,
      .rotate = rotate,
      .adamw = adamw,
      .max = max,
      .sum_of_exp = sum_of_exp,
      .scaled_exp = scaled_exp,
      .softmax_backward = softmax_backward,
      .multiply_panel = multiply_panel,
      .spread = spread,
      .transpose = transpose,
      .softmax_step = softmax_step,
      .softmax_step_backward = softmax_step_backward,
  };
  return &table;
}

}  // namespace rankscope::kernels::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace rankscope::kernels::cpu {

std::span<const Routines* const> supported_routines() {
  static const std::vector<const Routines*> supported = [] {
    std::vector<const Routines*> found;
#if (HWY_TARGETS & HWY_AVX3) && HWY_STATIC_TARGET != HWY_AVX3
    if ((hwy::SupportedTargets() & HWY_AVX3) != 0) found.push_back(N_AVX3::routines());
#endif
#if (HWY_TARGETS & HWY_AVX2) && HWY_STATIC_TARGET > HWY_AVX2
    if ((hwy::SupportedTargets() & HWY_AVX2) != 0) found.push_back(N_AVX2::routines());
#endif
    found.push_back(HWY_STATIC_DISPATCH(routines)());
    return found;
  }();
  return supported;
}

std::string highway_version() {
  return std::to_string(HWY_MAJOR) + "." + std::to_string(HWY_MINOR) + "." +
         std::to_string(HWY_PATCH);
}

}  // namespace rankscope::kernels::cpu
#endif
