#include "kernels/cpu/blas.h"

#include <algorithm>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

// A block of b is packed into panels, and each strip of a's rows then passes over all of them.
constexpr int64_t block_depth = 512;
constexpr int64_t block_columns = 512;
constexpr int64_t strip_rows = 12;
constexpr int64_t line_floats = 16;

// The extra cache line keeps the panels from competing for the same sets of the cache.
int64_t panel_floats(int64_t depth, int64_t width) { return depth * width + line_floats; }

Factor offset(Factor factor, int64_t row, int64_t column) {
  factor.values += factor.transposed ? column * factor.stride + row : row * factor.stride + column;
  return factor;
}

// The last panel's spare columns get zeros.
void pack_panels(const Routines& simd, Factor b, int64_t depth, int64_t columns, float* panels) {
  const int64_t width = simd.panel_width;
  const int64_t step = panel_floats(depth, width);
  if (columns % width != 0) std::fill_n(panels + columns / width * step, depth * width, 0.0F);
  if (b.transposed) {
    for (int64_t j = 0; j < columns; j += width, panels += step) {
      simd.transpose(b.values + j * b.stride, b.stride, std::min(width, columns - j), depth, panels,
                     width);
    }
    return;
  }
  for (int64_t p = 0; p < depth; ++p) {
    if (p + prefetch_rows < depth)
      prefetch(b.values + (p + prefetch_rows) * b.stride, columns * sizeof(float));
    simd.spread(b.values + p * b.stride, columns, panels + p * width, step);
  }
}

// `product` describes the strip of a, and its first panels of b and c.
void multiply_strip(const Routines& simd, PanelProduct product, int64_t columns, float* edge) {
  const int64_t width = simd.panel_width;
  for (; columns >= width; columns -= width) {
    for (int64_t i = 0; i < product.rows; ++i) {
      prefetch(product.c + i * product.c_stride + width,
               std::min(width, columns - width) * sizeof(float));
    }
    simd.multiply_panel(product);
    product.b += panel_floats(product.depth, width);
    product.c += width;
  }
  if (columns == 0) return;

  PanelProduct partial = product;
  partial.c = edge;
  partial.c_stride = width;
  partial.accumulate = false;
  simd.multiply_panel(partial);
  for (int64_t i = 0; i < product.rows; ++i) {
    float* row = product.c + i * product.c_stride;
    for (int64_t j = 0; j < columns; ++j) {
      row[j] = edge[i * width + j] + (product.accumulate ? row[j] : 0);
    }
  }
}

}  // namespace

int64_t panel_workspace_floats(const Routines& simd, ProductShape shape) {
  const int64_t width = simd.panel_width;
  const int64_t depth = std::min(block_depth, shape.depth);
  return ceil_div(std::min(block_columns, shape.columns), width) * panel_floats(depth, width) +
         strip_rows * (depth + width);
}

void panel_multiply(const Routines& simd, ProductShape shape, Factor a, Factor b, float* c,
                    int64_t c_stride, bool accumulate, float* workspace) {
  const int64_t width = simd.panel_width;
  for (int64_t column = 0; column < shape.columns; column += block_columns) {
    const int64_t columns = std::min(block_columns, shape.columns - column);
    for (int64_t first = 0; first < shape.depth; first += block_depth) {
      const int64_t depth = std::min(block_depth, shape.depth - first);
      float* strip = workspace + ceil_div(columns, width) * panel_floats(depth, width);
      pack_panels(simd, offset(b, first, column), depth, columns, workspace);

      for (int64_t row = 0; row < shape.rows; row += strip_rows) {
        PanelProduct product{.a = offset(a, row, first).values,
                             .a_row_stride = a.stride,
                             .a_depth_stride = 1,
                             .b = workspace,
                             .b_stride = width,
                             .c = c + row * c_stride + column,
                             .c_stride = c_stride,
                             .rows = std::min(strip_rows, shape.rows - row),
                             .depth = depth,
                             .accumulate = accumulate || first > 0};
        if (a.transposed) {
          simd.transpose(product.a, a.stride, depth, product.rows, strip, depth);
          product.a = strip;
          product.a_row_stride = depth;
        }
        multiply_strip(simd, product, columns, strip + strip_rows * depth);
      }
    }
  }
}

}  // namespace rankscope::kernels::cpu
