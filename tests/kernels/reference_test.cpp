#include <numeric>

#include "kernels/reference/attention.h"
#include "kernels/reference/dense.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/moe_reference.h"

namespace rankscope::kernels::reference {
namespace {

class Reference : public testing::Test {
 protected:
  Matrix random(int64_t rows, int64_t columns) { return harness_.normal(rows, columns); }

  // Compares `gradient` with central differences of grad_y . forward(), as `x` moves. With a step
  // of 1e-5, truncation (step^2) and rounding (1e-16 / step) are each about 1e-10 of the terms.
  static void expect_gradient(Matrix& x, const Matrix& gradient, const Matrix& grad_y,
                              const std::function<Matrix()>& forward) {
    constexpr double step = 1e-5;
    ASSERT_EQ(gradient.values.size(), x.values.size());
    ASSERT_GT(sum_of_squares(gradient), 0.01);
    for (size_t i = 0; i < x.values.size(); ++i) {
      const double original = x.values[i];
      const auto objective_at = [&](double value) {
        x.values[i] = value;
        const Matrix y = forward();
        return std::inner_product(y.values.begin(), y.values.end(), grad_y.values.begin(), 0.0);
      };
      const double slope =
          (objective_at(original + step) - objective_at(original - step)) / (2 * step);
      x.values[i] = original;
      EXPECT_NEAR(gradient.values[i], slope, 1e-8) << "element " << i;
    }
  }

 private:
  Harness harness_{CpuOptions(), DType::f32};
};

TEST_F(Reference, GatherGradient) {
  Matrix x = random(4, 3);
  const std::vector ids{2, -1, 2, 0, 4};
  const Matrix grad_y = random(5, 3);
  expect_gradient(x, gather_rows_backward(grad_y, ids, 4), grad_y,
                  [&] { return gather_rows(x, ids); });
}

TEST_F(Reference, SwigluGradient) {
  Matrix x = random(3, 8);
  const Matrix grad_y = random(3, 4);
  expect_gradient(x, swiglu_backward(x, grad_y), grad_y, [&] { return swiglu(x); });
}

TEST_F(Reference, RmsNormGradients) {
  Matrix x = random(3, 10), weight = random(1, 5);
  const Matrix grad_y = random(3, 10);
  const Gradients grad = rms_norm_backward(x, weight, 0.1, grad_y);
  const auto forward = [&] { return rms_norm(x, weight, 0.1); };
  expect_gradient(x, grad.x, grad_y, forward);
  expect_gradient(weight, grad.weight, grad_y, forward);
}

TEST_F(Reference, LinearGradients) {
  Matrix x = random(3, 4), weight = random(5, 4), bias = random(1, 5);
  const Matrix grad_y = random(3, 5);
  const Gradients grad = linear_backward(x, weight, grad_y);
  const auto forward = [&] { return linear(x, weight, bias); };
  expect_gradient(x, grad.x, grad_y, forward);
  expect_gradient(weight, grad.weight, grad_y, forward);
  expect_gradient(bias, grad.bias, grad_y, forward);
}

const std::vector<Token> tokens{{0, 0}, {0, 1}, {0, 2}, {-1, 3}, {1, 1}, {1, 0}};

TEST_F(Reference, RopeGradient) {
  Matrix x = random(6, 10);
  const std::vector frequencies{1.0F, 0.3F};
  const Matrix grad_y = random(6, 10);
  expect_gradient(x, rope_backward(grad_y, tokens, frequencies, 5), grad_y,
                  [&] { return rope(x, tokens, frequencies, 5); });
}

TEST_F(Reference, AttentionGradients) {
  Matrix q = random(6, 12), k = random(6, 6), v = random(6, 6);
  const Attention problem{tokens, tokens, 3, 0.6};
  const Matrix grad_y = random(6, 12);
  const AttentionGradients grad = attention_backward(problem, q, k, v, grad_y);
  const auto forward = [&] { return attention(problem, q, k, v).out; };
  expect_gradient(q, grad.q, grad_y, forward);
  expect_gradient(k, grad.k, grad_y, forward);
  expect_gradient(v, grad.v, grad_y, forward);
}

TEST_F(Reference, CrossEntropyGradient) {
  Matrix logits = random(4, 6);
  const std::vector labels{5, -100, 0, 2};
  const Matrix mask = random(1, 4);
  expect_gradient(logits, cross_entropy_backward(logits, labels, mask), Matrix(1, 4, 1),
                  [&] { return cross_entropy(logits, labels, mask); });
}

const Choices choices{{0, 2}, {}, {2, 3}, {0, 2}};

TEST_F(Reference, RouterGradients) {
  Matrix logits = random(4, 4);
  const Matrix grad_y = random(4, 4);
  for (const bool normalise : {false, true}) {
    expect_gradient(logits, router_weights_backward(logits, choices, normalise, grad_y), grad_y,
                    [&] { return router_weights(logits, choices, normalise); });
  }
  expect_gradient(logits, auxiliary_loss_backward(logits, choices), Matrix(1, 1, 1),
                  [&] { return Matrix(1, 1, auxiliary_loss(logits, choices)); });
}

TEST_F(Reference, MixtureGradients) {
  Matrix x = random(4, 3), weights = random(4, 4);
  std::vector experts{random(2, 3), random(2, 3), random(2, 3), random(2, 3)};
  const Matrix grad_y = random(4, 2);
  const MixtureGradients grad = mix_experts_backward(x, choices, weights, experts, grad_y);
  const auto forward = [&] { return mix_experts(x, choices, weights, experts); };
  expect_gradient(x, grad.x, grad_y, forward);
  expect_gradient(weights, grad.weights, grad_y, forward);
  expect_gradient(experts[2], grad.experts[2], grad_y, forward);
}

}  // namespace
}  // namespace rankscope::kernels::reference
