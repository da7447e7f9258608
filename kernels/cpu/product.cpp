#include <limits>
#include <vector>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

// 16-bit factors are widened in slabs of this depth.
constexpr int64_t slab_depth = 512;

enum class Method : uint8_t { blas, panels };

// One task: a rectangle of a product's result, over its whole depth.
struct Tile {
  const Product* product;
  int64_t first_row, rows, first_column, columns;
};

int64_t depth_of(const Product& product) {
  return product.transpose_a ? product.a.rows() : product.a.columns();
}

// OpenBLAS cannot read this tensor where it is.
bool needs_copy(const Tensor& tensor) {
  return tensor.dtype() != DType::f32 || tensor.row_stride() > std::numeric_limits<int>::max();
}

// Each tile packs its own share of both factors, so tiles should be few and square; but several
// threads need several. Their number is a power of two, which suits most thread counts.
void cut_into_tiles(const Product& product, size_t products, std::vector<Tile>& tiles) {
  constexpr int64_t largest_area = 512 * 1024;
  constexpr int64_t longest_side = 4096;  // bounds the widened slabs
  constexpr int64_t least_work = int64_t{1} << 22;
  constexpr int64_t wanted_tiles = 4;
  if (product.c.size() == 0) return;
  int64_t rows = product.c.rows();
  int64_t columns = product.c.columns();
  for (auto count = static_cast<int64_t>(products);; count *= 2) {
    const bool worth_sharing = count < wanted_tiles && std::max(rows, columns) >= 128 &&
                               rows * columns * depth_of(product) >= 2 * least_work;
    int64_t& longer = rows > columns ? rows : columns;
    if (!worth_sharing && rows * columns <= largest_area && longer <= longest_side) break;
    longer = round_up(ceil_div(longer, 2), 16);
  }
  for (int64_t row = 0; row < product.c.rows(); row += rows) {
    for (int64_t column = 0; column < product.c.columns(); column += columns) {
      tiles.push_back({&product, row, std::min(rows, product.c.rows() - row), column,
                       std::min(columns, product.c.columns() - column)});
    }
  }
}

int64_t scratch_floats(const Tile& tile, Method method) {
  const Product& product = *tile.product;
  const int64_t slab = std::min(slab_depth, depth_of(product));
  const int64_t workspace = panel_workspace_floats(CpuDevice::of(product.c).simd(),
                                                   {tile.rows, tile.columns, depth_of(product)});
  return std::max({tile.columns, method == Method::panels ? workspace : 0,
                   needs_copy(product.a) ? tile.rows * slab : 0,
                   needs_copy(product.b) ? slab * tile.columns : 0,
                   needs_copy(product.c) ? tile.rows * tile.columns : 0});
}

// The rectangle is given as it appears in the product, after any transposition.
Factor read_factor(const Tensor& tensor, bool transposed, int64_t first_row, int64_t rows,
                   int64_t first_column, int64_t columns, float* buffer) {
  if (transposed) {
    std::swap(first_row, first_column);
    std::swap(rows, columns);
  }
  if (!needs_copy(tensor)) {
    return {data<float>(tensor, first_row, first_column), tensor.row_stride(), transposed};
  }
  const FloatRows in(tensor);
  for (int64_t i = 0; i < rows; ++i) {
    if (i + prefetch_rows < rows)
      in.prefetch({first_row + i + prefetch_rows, first_column, columns});
    in.copy({first_row + i, first_column, columns}, buffer + i * columns);
  }
  return {buffer, columns, transposed};
}

void multiply_tile(const Tile& tile, Method method, Write write, Scratch scratch) {
  const Product& product = *tile.product;
  const Routines& simd = CpuDevice::of(product.c).simd();
  const int64_t depth = depth_of(product);
  const FloatRows out(product.c);
  const bool staged = needs_copy(product.c);
  float* c = staged ? scratch[2] : data<float>(product.c, tile.first_row, tile.first_column);
  const int64_t stride = staged ? tile.columns : product.c.row_stride();
  const auto row_of_c = [&](int64_t i) {
    return RowSpan{tile.first_row + i, tile.first_column, tile.columns};
  };

  const bool accumulate = write == Write::accumulate;
  for (int64_t i = 0; i < tile.rows; ++i) {
    if (accumulate && staged) out.copy(row_of_c(i), c + i * stride);
    if (!accumulate && depth == 0) std::fill_n(c + i * stride, tile.columns, 0.0F);
  }

  const bool slabs = needs_copy(product.a) || needs_copy(product.b);
  const int64_t step = slabs ? slab_depth : std::numeric_limits<int>::max();
  for (int64_t first = 0; first < depth; first += step) {
    const int64_t count = std::min(step, depth - first);
    const Factor a = read_factor(product.a, product.transpose_a, tile.first_row, tile.rows, first,
                                 count, scratch[0]);
    const Factor b = read_factor(product.b, product.transpose_b, first, count, tile.first_column,
                                 tile.columns, scratch[1]);
    const ProductShape shape{tile.rows, tile.columns, count};
    if (method == Method::blas) {
      blas_multiply(shape, a, b, c, stride, accumulate || first > 0);
    } else {
      panel_multiply(simd, shape, a, b, c, stride, accumulate || first > 0, scratch[3]);
    }
  }

  if (product.bias.defined()) {
    const float* bias =
        FloatRows(product.bias).read({0, tile.first_column, tile.columns}, scratch[0]);
    for (int64_t i = 0; i < tile.rows; ++i) {
      simd.add(c + i * stride, bias, tile.columns, c + i * stride);
    }
  }
  for (int64_t i = 0; staged && i < tile.rows; ++i) out.write(row_of_c(i), c + i * stride);
}

void launch_products(std::string_view kernel, std::span<const Product> products, Method method,
                     Write write) {
  std::vector<Tile> tiles;
  for (const Product& product : products) cut_into_tiles(product, products.size(), tiles);
  // The busiest expert first, or one thread would finish long after the others.
  std::ranges::stable_sort(tiles, std::greater(), [](const Tile& tile) {
    return tile.rows * tile.columns * depth_of(*tile.product);
  });
  int64_t floats = 0;
  for (const Tile& tile : tiles) floats = std::max(floats, scratch_floats(tile, method));
  CpuDevice::of(products.front().c)
      .launch(kernel, std::ssize(tiles), {4, floats}, [&](int64_t task, Scratch scratch) {
        multiply_tile(tiles[task], method, write, scratch);
      });
}

void multiply(std::string_view kernel, const Product& product, Write write) {
  launch_products(kernel, {&product, 1}, Method::blas, write);
}

void multiply_grouped(std::string_view kernel, std::span<const Product> products, Write write) {
  launch_products(kernel, products, Method::panels, write);
}

}  // namespace

void column_sums(const Tensor& x, const Tensor& sums, Write write) {
  constexpr int64_t band = 256;
  // Summing in two levels keeps the rounding of a long column small.
  constexpr int64_t block_rows = 64;
  CpuDevice& device = CpuDevice::of(x);
  const Routines& simd = device.simd();
  const FloatRows rows(x);
  const auto sum_band = [&](int64_t task, Scratch scratch) {
    const int64_t first = task * band;
    const int64_t n = std::min(band, x.columns() - first);
    float* total = data<float>(sums) + first;
    float* block = scratch[0];
    if (write == Write::overwrite) std::fill_n(total, n, 0.0F);
    for (int64_t start = 0; start < x.rows(); start += block_rows) {
      std::fill_n(block, n, 0.0F);
      for (int64_t row = start; row < std::min(x.rows(), start + block_rows); ++row) {
        simd.add(block, rows.read({row, first, n}, scratch[1]), n, block);
      }
      simd.add(total, block, n, total);
    }
  };
  device.launch("column_sums", ceil_div(x.columns(), band), {2, band}, sum_band);
}

void add_product_kernels(KernelTable& table) {
  table.multiply = multiply;
  table.multiply_grouped = multiply_grouped;
  table.column_sums = column_sums;
}

}  // namespace rankscope::kernels::cpu
