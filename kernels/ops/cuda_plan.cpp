#include "kernels/ops/cuda_plan.h"

namespace rankscope::kernels {
namespace {

bool planning(const Contract& call) { return call.device().planned_target().has_value(); }

void show(const Contract& call, const LaunchPlan& plan) {
  if (!planning(call)) return;
  call.device().observer()->on_launch(plan, *call.device().planned_target(), /*planned=*/true);
}

void plan_flash(const Contract& call, const AttentionProblem& problem,
                std::span<const AttentionSegment> segments, bool backward) {
  using enum geometry::FlashPass;
  const auto plan_pass = [&](std::string_view kernel, std::string_view by_rows,
                             geometry::FlashPass pass) {
    const auto tile = geometry::flash_tile(problem.head_size, pass);
    const int64_t heads = pass == keys ? problem.kv_heads : problem.heads;
    int64_t tiles = 0;
    int64_t rows = 0;
    for (const AttentionSegment& segment : segments) {
      const int64_t own = pass == keys ? segment.keys : segment.queries;
      tiles += ceil_div(own, tile.rows()) * tile.parts;
      rows += own;
    }
    const bool halves = size_of(problem.dtype) == 2;
    if (halves) plan_launch(call, geometry::flash(kernel, tiles * heads, tile));
    plan_launch(call, geometry::attention_rows(by_rows, rows, heads, halves));
  };
  if (!backward) return plan_pass("flash_attention", "attention_rows", output);
  plan_pass("flash_attention_backward_queries", "attention_rows_backward_queries", queries);
  plan_pass("flash_attention_backward_keys", "attention_rows_backward_keys", keys);
}

// Each head repeats these launches, between products by cuBLAS.
void plan_unfused(const Contract& call, std::span<const AttentionSegment> segments, bool backward) {
  for (const AttentionSegment& segment : segments) {
    plan_launch(call, geometry::rows(backward ? "unfused_attention_softmax_backward"
                                              : "unfused_attention_softmax",
                                     segment.queries, segment.keys));
  }
}

}  // namespace

void plan_launch(const Contract& call, const LaunchPlan& plan) {
  if (plan.grid[0] > 0) show(call, plan);
}

void plan_elementwise(const Contract& call, const Tensor& tensor) {
  plan_launch(call, geometry::elementwise(call.operation(), tensor));
}

void plan_column_sums(const Contract& call, int64_t rows, int64_t columns) {
  plan_launch(call, geometry::column_sums(rows, columns));
  if (geometry::slabs(rows) > 1) plan_column_sums(call, geometry::slabs(rows), columns);
}

// cuBLAS chooses for itself. This is typical: tiles of 128 x 128, with two stages of a 128 x 32
// slab of both factors.
void plan_products(const Contract& call, std::span<const Product> products) {
  int64_t tiles = 0;
  for (const Product& product : products) {
    tiles += ceil_div(product.c.rows(), 128) * ceil_div(product.c.columns(), 128);
  }
  const auto shared_bytes = static_cast<int64_t>(2 * 2 * 128 * 32 * size_of(products[0].a.dtype()));
  plan_launch(call, {call.operation(), {tiles, 1, 1}, {256, 1, 1}, shared_bytes});
}

void plan_rope(const Contract& call, const Tensor& x, const Tensor& table,
               const RopeLayout& layout) {
  if (x.size() > 0) show(call, geometry::rope(call.operation(), x, table, layout));
}

void plan_attention(const Contract& call, const AttentionProblem& problem,
                    const AttentionOptions& options, bool backward) {
  if (!planning(call)) return;
  if (options.backend == AttentionBackend::flash) {
    plan_flash(call, problem, options.segments, backward);
  } else {
    plan_unfused(call, options.segments, backward);
  }
}

}  // namespace rankscope::kernels
