#include "kernels/ops/linear.h"

#include <vector>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

Product forward_product(Contract& call, const Tensor& x, const Tensor& weight, const Tensor& y) {
  call.floats("x", x);
  call.floats("weight", weight, Contract::any, x.columns());
  call.floats("y", y, x.rows(), weight.rows());
  return {.a = x, .b = weight, .c = y, .transpose_b = true};
}

Product input_product(Contract& call, const Tensor& grad_y, const Tensor& weight,
                      const Tensor& grad_x) {
  call.floats("grad_y", grad_y);
  call.floats("weight", weight, grad_y.columns(), Contract::any);
  call.floats("grad_x", grad_x, grad_y.rows(), weight.columns());
  return {.a = grad_y, .b = weight, .c = grad_x};
}

Product weight_product(Contract& call, const Tensor& x, const Tensor& grad_weight,
                       const Tensor& grad_y) {
  call.floats("x", x);
  call.floats("grad_y", grad_y, x.rows());
  call.matrix("grad_weight", grad_weight, DType::f32, grad_y.columns(), x.columns());
  return {.a = grad_y, .b = x, .c = grad_weight, .transpose_a = true};
}

void multiply(const Contract& call, const Product& product, Write write) {
  plan_products(call, {&product, 1});
  call.kernels().multiply(call.operation(), product, write);
}

// Calls make_product(call, rows of input, weight, rows of other) for each expert, and runs them.
void multiply_groups(Contract& call, const Tensor& input, const Tensor& other,
                     std::span<const int64_t> counts, std::span<const Tensor> weights, Write write,
                     decltype(&forward_product) make_product) {
  call.require(counts.size() == weights.size(), "there are {} counts for {} experts", counts.size(),
               weights.size());
  std::vector<Product> products;
  int64_t first = 0;
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    const int64_t count = counts[expert];
    call.require(count >= 0 && count <= input.rows() - first,
                 "expert {} has a count of {}, but {} of the {} rows are left", expert, count,
                 input.rows() - first, input.rows());
    products.push_back(make_product(call, input.slice_rows(first, count), weights[expert],
                                    other.slice_rows(first, count)));
    first += count;
  }
  call.require(first == input.rows(), "the counts add up to {}, but there are {} rows", first,
               input.rows());
  if (products.empty()) return;
  plan_products(call, products);
  call.kernels().multiply_grouped(call.operation(), products, write);
}

}  // namespace

void linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  Contract call("linear");
  Product product = forward_product(call, x, weight, y);
  if (bias.defined()) call.float_vector("bias", bias, weight.rows());
  product.bias = bias;
  multiply(call, product, Write::overwrite);
}

void linear_backward_input(const Tensor& grad_y, const Tensor& weight, const Tensor& grad_x) {
  Contract call("linear_backward_input");
  const Product product = input_product(call, grad_y, weight, grad_x);
  multiply(call, product, Write::overwrite);
}

void linear_backward_weight(const Tensor& x, const Tensor& grad_y, const Tensor& grad_weight,
                            const Tensor& grad_bias, Write write) {
  Contract call("linear_backward_weight");
  const Product product = weight_product(call, x, grad_weight, grad_y);
  if (grad_bias.defined()) call.vector("grad_bias", grad_bias, DType::f32, grad_y.columns());
  multiply(call, product, write);
  if (!grad_bias.defined()) return;
  plan_column_sums(call, grad_y.rows(), grad_y.columns());
  call.kernels().column_sums(grad_y, grad_bias, write);
}

void grouped_linear(const Tensor& x, std::span<const int64_t> counts,
                    std::span<const Tensor> weights, const Tensor& y) {
  Contract call("grouped_linear");
  call.floats("x", x);
  call.floats("y", y, x.rows());
  multiply_groups(call, x, y, counts, weights, Write::overwrite, forward_product);
}

void grouped_linear_backward_input(const Tensor& grad_y, std::span<const int64_t> counts,
                                   std::span<const Tensor> weights, const Tensor& grad_x) {
  Contract call("grouped_linear_backward_input");
  call.floats("grad_y", grad_y);
  call.floats("grad_x", grad_x, grad_y.rows());
  multiply_groups(call, grad_y, grad_x, counts, weights, Write::overwrite, input_product);
}

void grouped_linear_backward_weight(const Tensor& x, const Tensor& grad_y,
                                    std::span<const int64_t> counts,
                                    std::span<const Tensor> grad_weights, Write write) {
  Contract call("grouped_linear_backward_weight");
  call.floats("x", x);
  call.floats("grad_y", grad_y, x.rows());
  multiply_groups(call, x, grad_y, counts, grad_weights, write, weight_product);
}

}  // namespace rankscope::kernels
