#pragma once

#include <cstdint>

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// x: float. total: fp64 [1]. Squares are taken in fp64, so only an Inf in x gives Inf.
void sum_of_squares(const Tensor& x, const Tensor& total, Write write);

struct AdamWOptions {
  double lr = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  int64_t step = 1;       // counts from 1, for the bias correction
  float grad_factor = 1;  // multiplies the gradient first: clipping, and undoing a loss scale
};

// What a back end multiplies by.
struct AdamWFactors {
  float grad, beta1, rest1, beta2, rest2;
  float unbias2;  // multiplies the root of the second moment
  float epsilon;
  float step_size;  // negative
  float decay;      // negative
};

AdamWFactors factors_of(const AdamWOptions& options);

// All fp32 [n].
struct AdamWState {
  Tensor weight, first_moment, second_moment;
};

// Advances the moments and writes what is to be added to the weight, decay included, as PyTorch's
// AdamW has it. grad, update: fp32 [n]; update may be grad.
void adamw_update(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                  const Tensor& update);

// weight += update. Optional rounded_weight (float [n]) receives the new weight.
void apply_update(const Tensor& update, const Tensor& weight, const Tensor& rounded_weight);

// The two in one pass, with the same bits, for when nobody looks at the update.
void adamw_step(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                const Tensor& rounded_weight);

}  // namespace rankscope::kernels
