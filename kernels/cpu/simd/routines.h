#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "kernels/core/dtype.h"

#include "kernels/ops/optimizer.h"

namespace rankscope::kernels::cpu {

// c[i][j] = the sum over p of a[i * a_row_stride + p * a_depth_stride] * b[p][j], for one panel of
// Routines::panel_width columns.
struct PanelProduct {
  const float* a = nullptr;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 0;
  const float* b = nullptr;
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  int64_t rows = 0;
  int64_t depth = 0;
  // Column j takes only the terms p < unmasked + j. The others are left out, not multiplied by 0.
  int64_t unmasked = INT64_MAX;
  bool accumulate = false;
};

// The scores of some keys (rows) against one panel of queries (columns).
struct ScorePanel {
  float* scores = nullptr;
  int64_t stride = 0;
  int64_t keys = 0;
  int64_t unmasked = 0;  // query j sees the keys below unmasked + j
};

// The vectorised inner loops for one instruction set, on fp32 arrays of any alignment and length.
// An output may be the same array as an input.
struct Routines {
  const char* target;
  int64_t panel_width;

  // Between fp32 and bf16 or fp16.
  void (*widen)(DType dtype, const void* x, int64_t n, float* y);
  void (*narrow)(DType dtype, const float* x, int64_t n, void* y);

  void (*add)(const float* a, const float* b, int64_t n, float* sum);
  void (*scale)(const float* x, float factor, int64_t n, float* y);
  // y += factor * x
  void (*add_scaled)(const float* x, float factor, int64_t n, float* y);
  float (*dot)(const float* a, const float* b, int64_t n);
  double (*sum_of_squares)(const float* x, int64_t n);

  void (*swiglu)(const float* gate, const float* up, int64_t n, float* y);
  void (*swiglu_backward)(const float* gate, const float* up, const float* grad_y, int64_t n,
                          float* grad_gate, float* grad_up);

  void (*rms_norm)(const float* x, const float* weight, float epsilon, int64_t n, float* y);
  // Adds to grad_weight.
  void (*rms_norm_backward)(const float* x, const float* weight, float epsilon, const float* grad_y,
                            int64_t n, float* grad_x, float* grad_weight);

  // `table` holds n cosines, then n sines. `sign` is -1 for the inverse rotation.
  void (*rotate)(const float* x, const float* table, float sign, int64_t n, int64_t heads,
                 int64_t head_size, float* y);

  // Writes the update, or with a null `update` adds it to the weight.
  void (*adamw)(const float* grad, const AdamWFactors& factors, int64_t n, float* weight,
                float* first_moment, float* second_moment, float* update);

  // At least the lowest finite float. It may miss a NaN, which exp(x - max) then does not.
  float (*max)(const float* x, int64_t n);
  float (*sum_of_exp)(const float* x, float shift, int64_t n);
  // y = exp(x - shift) * factor. Returns the sum of exp(x - shift).
  float (*scaled_exp)(const float* x, float shift, float factor, int64_t n, float* y);
  // grad_x = p * (grad_p - mean)
  void (*softmax_backward)(const float* p, const float* grad_p, float mean, int64_t n,
                           float* grad_x);

  void (*multiply_panel)(const PanelProduct& product);
  // Deals a row out to panels that are `step` floats apart.
  void (*spread)(const float* row, int64_t n, float* panels, int64_t step);
  // y[j][i] = x[i][j]
  void (*transpose)(const float* x, int64_t x_stride, int64_t rows, int64_t columns, float* y,
                    int64_t y_stride);
  // One step of the online softmax: the scores become exp(score - new max), and each query's max,
  // sum and column of `out` (contiguous, with head_size rows) move to the new max.
  void (*softmax_step)(const ScorePanel& panel, float* max, float* sum, float* out,
                       int64_t head_size);
  // The scores become probabilities, and `grads` (laid out alike) go from the probabilities'
  // gradients to the scores'. Both are 0 where masked.
  void (*softmax_step_backward)(const ScorePanel& panel, const float* lse, const float* mean,
                                float* grads);
};

// Those that this processor can run, best first.
std::span<const Routines* const> supported_routines();

std::string highway_version();

}  // namespace rankscope::kernels::cpu
