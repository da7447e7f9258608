#include "kernels/ops/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference/dense.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/harness.h"

namespace rankscope::kernels {
namespace {

struct Problem {
  Matrix logits;  // of the real vocabulary
  std::vector<int32_t> labels;
  Matrix mask;  // empty for none
};

Problem random_problem(Harness& h, cases::Vocabulary c) {
  Problem problem{h.normal(c.tokens, c.vocab_size, 3),
                  h.integers(c.tokens, 0, static_cast<int32_t>(c.vocab_size) - 1),
                  Matrix(1, c.tokens, 1)};
  for (int64_t token = 1; token < c.tokens; token += 4) problem.labels[token] = -100;
  for (int64_t token = 2; token < c.tokens; token += 5) problem.mask(0, token) = 0;
  if (c.tokens > 3) problem.labels[3] = static_cast<int32_t>(c.vocab_size) - 1;
  return problem;
}

Matrix with_padding(const Matrix& x, int64_t columns, double padding) {
  Matrix padded(x.rows, columns, padding);
  for (int64_t row = 0; row < x.rows; ++row) std::ranges::copy(x.row(row), &padded(row, 0));
  return padded;
}

// Plays all the shards and their all-reduces. The padded logits are NaN: they must not be read.
void check_cross_entropy(Harness& h, cases::Vocabulary c, const Problem& problem) {
  constexpr float factor = 0.5F;
  const Input logits = h.input(with_padding(problem.logits, c.shards * c.width, NAN));
  const Tensor labels = from_ints(h.device(), problem.labels);
  const bool masked = problem.mask.rows > 0;
  const Tensor mask = masked ? h.input(problem.mask, DType::f32).tensor : Tensor();
  const auto logits_of = [&](int64_t rank) {
    return logits.tensor.slice_columns(rank * c.width, c.width);
  };

  std::vector<std::pair<Tensor, Tensor>> locals;
  Matrix largest(1, c.tokens, -INFINITY);
  for (int64_t rank = 0; rank < c.shards; ++rank) {
    const auto& [max, sums] =
        locals.emplace_back(h.output(1, c.tokens, DType::f32), h.output(c.tokens, 2, DType::f32));
    cross_entropy_local(logits_of(rank), labels, {rank * c.width, c.vocab_size}, max, sums);
    // Like MPI_MAX, this may drop a NaN.
    std::ranges::transform(largest.values, to_floats(max), largest.values.begin(),
                           [](double a, double b) { return std::fmax(a, b); });
  }
  const Tensor max = h.input(largest, DType::f32).tensor;
  Matrix total(c.tokens, 2);
  for (const auto& [local_max, local_sums] : locals) {
    if (c.shards > 1) cross_entropy_rescale(local_max, max, local_sums);
    total = reference::add(total, to_matrix(local_sums));
  }
  const Tensor sums = h.input(total, DType::f32).tensor;

  const Matrix real = slice(logits.values, 0, c.tokens, 0, c.vocab_size);
  const Matrix weights = masked ? problem.mask : Matrix(1, c.tokens, 1);
  const Matrix losses = reference::cross_entropy(real, problem.labels, weights);
  Matrix expected_totals(1, 2);
  for (int64_t token = 0; token < c.tokens; ++token) {
    expected_totals(0, 0) += losses(0, token);
    expected_totals(0, 1) += problem.labels[token] < 0 ? 0 : weights(0, token);
  }
  const Tensor token_losses = h.output(1, c.tokens, DType::f32);
  const Tensor totals = h.output(1, 2, DType::f32);
  cross_entropy_loss(max, sums, labels, mask, token_losses, totals);
  // The sum's relative error is the logarithm's absolute one, which is small beside a loss.
  h.expect_near(token_losses, losses, {4});
  h.expect_near(totals, expected_totals, {4});

  for (int64_t rank = 0; rank < c.shards; ++rank) {
    cross_entropy_backward(logits_of(rank), labels, mask, {rank * c.width, c.vocab_size}, max, sums,
                           factor, logits_of(rank));
  }
  const Matrix grad =
      reference::scale(reference::cross_entropy_backward(real, problem.labels, weights), factor);
  h.expect_near(logits.tensor, with_padding(grad, c.shards * c.width, 0), {8, factor});
}

TEST(CrossEntropy, ShardsAgreeWithTheReference) {
  on_every_case(cases::vocabularies, [](Harness& h, cases::Vocabulary c) {
    Problem problem = random_problem(h, c);
    check_cross_entropy(h, c, problem);
    problem.mask = Matrix();
    check_cross_entropy(h, c, problem);
  });
}

constexpr cases::Vocabulary with_an_empty_shard{12, 37, 3, 20};

TEST(CrossEntropy, NoCountedTokenGivesZerosAndNoNan) {
  on_every_variant([](Harness& h) {
    Problem problem = random_problem(h, with_an_empty_shard);
    std::ranges::fill(problem.labels, -100);
    check_cross_entropy(h, with_an_empty_shard, problem);
  });
}

TEST(CrossEntropy, LogitsMayBeLargeOrMaskedWithMinusInf) {
  on_every_variant([](Harness& h) {
    Problem problem = random_problem(h, with_an_empty_shard);
    problem.logits = reference::add(problem.logits, Matrix(12, 37, 1000));
    problem.labels[0] = 30;
    std::fill_n(&problem.logits(0, 0), 20, -INFINITY);
    check_cross_entropy(h, with_an_empty_shard, problem);
  });
}

TEST(CrossEntropy, NanAndInfReachTheLossEvenFromTokensThatDoNotCount) {
  on_every_variant([](Harness& h) {
    for (const double poison : {NAN, INFINITY}) {
      // A counted token, an ignored one and a masked one.
      for (const int64_t token : {0, 1, 2}) {
        Problem problem = random_problem(h, with_an_empty_shard);
        problem.logits(token, 5 + 14 * token) = poison;
        check_cross_entropy(h, with_an_empty_shard, problem);
      }
    }
  });
}

TEST(CrossEntropy, AMaskOfOtherValuesMultiplies) {
  on_every_variant([](Harness& h) {
    Problem problem = random_problem(h, with_an_empty_shard);
    problem.mask(0, 0) = -0.75;
    check_cross_entropy(h, with_an_empty_shard, problem);
  });
}

}  // namespace
}  // namespace rankscope::kernels
