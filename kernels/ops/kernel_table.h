#pragma once

#include <span>
#include <string_view>

#include "kernels/ops/attention.h"
#include "kernels/ops/cross_entropy.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/embedding.h"
#include "kernels/ops/moe.h"
#include "kernels/ops/norm.h"
#include "kernels/ops/optimizer.h"
#include "kernels/ops/rope.h"

namespace rankscope::kernels {

// c = a b + bias, with either factor transposed first. Every linear kernel is a list of these.
struct Product {
  Tensor a, b, c;
  Tensor bias;  // optional [columns of c]
  bool transpose_a = false;
  bool transpose_b = false;
};

// What a back end implements. The public function of the same name has checked the arguments.
struct KernelTable {
  decltype(&kernels::add) add;
  decltype(&kernels::scale) scale;
  decltype(&kernels::cast) cast;
  decltype(&kernels::scatter_rows) scatter_rows;
  decltype(&kernels::gather_rows) gather_rows;
  decltype(&kernels::swiglu) swiglu;
  decltype(&kernels::swiglu_backward) swiglu_backward;

  decltype(&kernels::embedding) embedding;
  decltype(&kernels::embedding_backward) embedding_backward;

  decltype(&kernels::rms_norm) rms_norm;
  decltype(&kernels::rms_norm_backward) rms_norm_backward;

  void (*multiply)(std::string_view kernel, const Product& product, Write write);
  void (*multiply_grouped)(std::string_view kernel, std::span<const Product> products, Write write);
  void (*column_sums)(const Tensor& x, const Tensor& sums, Write write);

  decltype(&kernels::rope) rope;
  decltype(&kernels::rope_backward) rope_backward;

  decltype(&kernels::attention) flash_attention;
  decltype(&kernels::attention_backward) flash_attention_backward;
  decltype(&kernels::attention) unfused_attention;
  decltype(&kernels::attention_backward) unfused_attention_backward;
  decltype(&kernels::attention_merge) attention_merge;

  decltype(&kernels::cross_entropy_local) cross_entropy_local;
  decltype(&kernels::cross_entropy_rescale) cross_entropy_rescale;
  decltype(&kernels::cross_entropy_loss) cross_entropy_loss;
  decltype(&kernels::cross_entropy_backward) cross_entropy_backward;

  decltype(&kernels::sum_of_squares) sum_of_squares;
  decltype(&kernels::adamw_update) adamw_update;
  decltype(&kernels::apply_update) apply_update;
  decltype(&kernels::adamw_step) adamw_step;

  decltype(&kernels::route) route;
  decltype(&kernels::auxiliary_loss) auxiliary_loss;
  decltype(&kernels::route_backward) route_backward;
  decltype(&kernels::sort_by_expert) sort_by_expert;
  decltype(&kernels::permute) permute;
  decltype(&kernels::permute_backward) permute_backward;
  decltype(&kernels::unpermute) unpermute;
  decltype(&kernels::unpermute_backward) unpermute_backward;
};

}  // namespace rankscope::kernels
