#include "kernels/ops/moe.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops/linear.h"
#include "kernels/reference/dense.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/moe_reference.h"

namespace rankscope::kernels {
namespace {

using reference::Choices;

std::vector<int32_t> flatten(const Choices& choices, int64_t k) {
  std::vector<int32_t> flat;
  for (std::vector<int32_t> experts : choices) {
    experts.resize(k, -1);
    flat.insert(flat.end(), experts.begin(), experts.end());
  }
  return flat;
}

Tensor int_matrix(Harness& h, const std::vector<int32_t>& values, int64_t columns) {
  const Tensor tensor = h.output(std::ssize(values) / columns, columns, DType::i32);
  h.device().upload(std::as_bytes(std::span(values)), tensor);
  return tensor;
}

struct RouterProblem {
  Matrix logits;
  int64_t k = 0;
  std::vector<int32_t> real_tokens;  // empty for none
  Choices forced;                    // empty for none
};

void check_router(Harness& h, const RouterProblem& problem) {
  const Input logits = h.input(problem.logits);
  const int64_t tokens = logits.values.rows;
  const int64_t experts = logits.values.columns;
  Choices choices = reference::top_k(logits.values, problem.k);
  for (int64_t token = 0; token < tokens; ++token) {
    if (!problem.forced.empty() && !problem.forced[token].empty()) {
      choices[token] = problem.forced[token];
      std::ranges::sort(choices[token]);
    }
    if (!problem.real_tokens.empty() && problem.real_tokens[token] == 0) choices[token].clear();
  }
  const Tensor real =
      problem.real_tokens.empty() ? Tensor() : from_ints(h.device(), problem.real_tokens);
  const Tensor forced = problem.forced.empty()
                            ? Tensor()
                            : int_matrix(h, flatten(problem.forced, problem.k), problem.k);

  for (const RouterOrder order :
       {RouterOrder::top_k_then_softmax, RouterOrder::softmax_then_top_k}) {
    const bool normalise = order == RouterOrder::top_k_then_softmax;
    Routing routing{h.output(tokens, problem.k, DType::i32), h.output(tokens, experts, DType::f32),
                    h.output(1, tokens, DType::f32)};
    const Tensor statistics = h.device().allocate(DType::f32, 2, experts);
    for (const bool balanced : {false, true}) {
      if (balanced) routing.statistics = statistics;
      route(logits.tensor, order, real, forced, routing);
      EXPECT_EQ(to_ints(routing.choices), flatten(choices, problem.k));
      h.expect_near(routing.margins, reference::router_margins(logits.values, choices), {});
      h.expect_near(routing.weights, reference::router_weights(logits.values, choices, normalise),
                    sum_of(experts, 1));

      const Input grad_weights = h.input(h.normal(tokens, experts), DType::f32);
      Matrix expected = reference::router_weights_backward(logits.values, choices, normalise,
                                                           grad_weights.values);
      AuxiliaryLoss auxiliary;
      if (balanced) {
        auxiliary = {statistics.slice_rows(0, 1), 4.0F / static_cast<float>(tokens + 1)};
        h.expect_near(statistics, reference::router_statistics(logits.values, choices),
                      sum_of(tokens));
        const Tensor loss = h.output(1, 1, DType::f32);
        auxiliary_loss(statistics, auxiliary, loss);
        h.expect_near(
            loss,
            Matrix(1, 1, auxiliary.factor * reference::auxiliary_loss(logits.values, choices)),
            sum_of(tokens + experts));
        expected = reference::add(
            expected, reference::scale(reference::auxiliary_loss_backward(logits.values, choices),
                                       auxiliary.factor));
      }
      const Tensor grad = h.output_like(logits.tensor);
      route_backward(logits.tensor, order, routing.choices, grad_weights.tensor, auxiliary, grad);
      // The terms are probabilities times gradients of up to about 4.
      h.expect_near(grad, expected, sum_of(experts, 4));
    }
  }
}

TEST(Router, AgreesWithTheReferenceInBothOrders) {
  on_every_case(cases::experts, [](Harness& h, cases::Experts c) {
    check_router(h, {h.normal(c.tokens, c.experts, 2), c.top_k});
  });
}

TEST(Router, PaddingGoesNowhereAndCountsNowhere) {
  on_every_case(cases::experts, [](Harness& h, cases::Experts c) {
    RouterProblem problem{h.normal(c.tokens, c.experts, 2), c.top_k, h.integers(c.tokens, 0, 1)};
    for (int64_t token = 0; token < c.tokens; ++token) {
      if (problem.real_tokens[token] == 0) problem.logits(token, 0) = NAN;
    }
    check_router(h, problem);
  });
}

TEST(Router, FollowsForcedChoices) {
  on_every_case(cases::experts, [](Harness& h, cases::Experts c) {
    Choices forced = reference::top_k(h.normal(c.tokens, c.experts), c.top_k);
    for (auto& experts : forced) std::ranges::reverse(experts);
    for (int64_t token = 2; token < c.tokens; token += 3) forced[token].clear();
    check_router(h, {h.normal(c.tokens, c.experts, 2), c.top_k, {}, forced});
  });
}

TEST(Router, ChoosesForItselfWhereForcedChoicesAreImpossible) {
  Harness h({.poison = true}, DType::f32);
  const Routing routing{h.output(2, 2, DType::i32), h.output(2, 4, DType::f32),
                        h.output(1, 2, DType::f32)};
  route(h.input(Matrix(2, 4, 1)).tensor, RouterOrder::top_k_then_softmax, Tensor(),
        int_matrix(h, {3, 3, 2, 4}, 2), routing);
  EXPECT_EQ(to_ints(routing.choices), (std::vector{0, 1, 0, 1}));
}

TEST(Router, TiesGoToTheLowerExpertAndNanIsChosen) {
  on_every_variant([](Harness& h) {
    Matrix logits = h.normal(4, 11);
    std::fill_n(&logits(0, 3), 6, 5.0);
    check_router(h, {logits, 2});
    logits(1, 9) = NAN;
    logits(2, 0) = INFINITY;
    logits(3, 4) = -INFINITY;
    check_router(h, {logits, 2});
  });
}

TEST(SortByExpert, OrdersByExpertThenTokenAndLeavesPaddingOut) {
  on_every_variant([](Harness& h) {
    const Tensor slots = h.output(4, 2, DType::i32);
    const Tensor sources = h.device().zeros(DType::i32, 1, 8);
    const Tensor counts = h.output(1, 4, DType::i32);
    sort_by_expert(int_matrix(h, {1, 3, -1, -1, 0, 3, 1, 99}, 2), slots, sources, counts);
    EXPECT_EQ(to_ints(slots), (std::vector{1, 3, -1, -1, 0, 4, 2, -1}));
    EXPECT_EQ(to_ints(sources), (std::vector{2, 0, 3, 0, 2, -1, -1, -1}));
    EXPECT_EQ(to_ints(counts), (std::vector{1, 2, 0, 2}));
  });
}

// Enough choices for a block of several warps on a GPU.
TEST(SortByExpert, IsAStableSortOfManyTokens) {
  on_every_variant([](Harness& h) {
    constexpr int tokens = 1500;
    std::vector<int32_t> choices(tokens), expected(tokens);
    for (int token = 0; token < tokens; ++token) choices[token] = token * token % 7 % 3;
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::stable_sort(expected, {}, [&](int32_t token) { return choices[token]; });
    const Tensor sources = h.device().zeros(DType::i32, 1, tokens);
    sort_by_expert(int_matrix(h, choices, 1), h.output(tokens, 1, DType::i32), sources,
                   h.output(1, 3, DType::i32));
    EXPECT_EQ(to_ints(sources), expected);
  });
}

// The tensors between the kernels are fp32 where they are computed, so that each result has one
// 16-bit rounding.
TEST(Experts, PermuteMultiplyAndUnpermuteAgreeWithTheReference) {
  on_every_case(cases::experts, [](Harness& h, cases::Experts c) {
    Matrix logits = h.normal(c.tokens, c.experts);
    for (int64_t token = 0; token < c.tokens; ++token) logits(token, 0) = -10;  // left empty
    Choices choices = reference::top_k(logits, c.top_k);
    for (int64_t token = 2; token < c.tokens; token += 7) choices[token].clear();
    const Tensor chosen = int_matrix(h, flatten(choices, c.top_k), c.top_k);
    const Input weights = h.input(reference::router_weights(logits, choices, true), DType::f32);
    const Input x = h.input(c.tokens, c.hidden);
    const Input grad_y = h.input(c.tokens, c.out);
    std::vector<Matrix> matrices;
    std::vector<Tensor> experts, grad_experts;
    for (int64_t expert = 0; expert < c.experts; ++expert) {
      const Input matrix = h.input(c.out, c.hidden);
      matrices.push_back(matrix.values);
      experts.push_back(matrix.tensor);
      grad_experts.push_back(h.output(c.out, c.hidden, DType::f32));
    }

    const Tensor slots = h.output(c.tokens, c.top_k, DType::i32);
    const Tensor sources = h.output(1, c.tokens * c.top_k, DType::i32);
    const Tensor device_counts = h.output(1, c.experts, DType::i32);
    sort_by_expert(chosen, slots, sources, device_counts);
    std::vector<int64_t> counts;
    int64_t rows = 0;
    for (const int32_t count : to_ints(device_counts)) rows += counts.emplace_back(count);

    const Tensor permuted = h.output(rows, c.hidden);
    const Tensor results = h.output(rows, c.out, DType::f32);
    const Tensor y = h.output(c.tokens, c.out);
    permute(x.tensor, slots, permuted);
    h.expect_near(permuted,
                  reference::gather_rows(x.values, to_ints(sources.slice_columns(0, rows))), {});
    grouped_linear(permuted, counts, experts, results);
    unpermute(results, slots, chosen, weights.tensor, y);
    h.expect_near(y, reference::mix_experts(x.values, choices, weights.values, matrices),
                  sum_of(c.top_k * c.hidden));

    const auto expected =
        reference::mix_experts_backward(x.values, choices, weights.values, matrices, grad_y.values);
    const Tensor grad_results = h.output(rows, c.out, DType::f32);
    const Tensor grad_weights = h.output(c.tokens, c.experts, DType::f32);
    const Tensor grad_permuted = h.output(rows, c.hidden, DType::f32);
    const Tensor grad_x = h.output(c.tokens, c.hidden);
    unpermute_backward(results, slots, chosen, weights.tensor, grad_y.tensor, grad_results,
                       grad_weights);
    h.expect_near(grad_weights, expected.weights, sum_of(c.out + c.hidden));
    grouped_linear_backward_input(grad_results, counts, experts, grad_permuted);
    permute_backward(grad_permuted, slots, grad_x);
    h.expect_near(grad_x, expected.x, sum_of(c.top_k * c.out));
    for (const Write write : {Write::overwrite, Write::accumulate}) {
      grouped_linear_backward_weight(permuted, grad_results, counts, grad_experts, write);
      for (int64_t e = 0; e < c.experts; ++e) {
        h.expect_near(grad_experts[e],
                      reference::scale(expected.experts[e], write == Write::overwrite ? 1 : 2),
                      sum_of(counts[e]));
      }
    }

    // The same in 16 bits throughout, against the results above.
    const Input stored = h.input(to_matrix(results));
    const Tensor wide = h.input(stored.values, DType::f32).tensor;
    const Tensor wide_y = h.output(c.tokens, c.out, DType::f32);
    const Tensor narrow_grad = h.output(rows, c.out);
    unpermute(wide, slots, chosen, weights.tensor, wide_y);
    unpermute(stored.tensor, slots, chosen, weights.tensor, y);
    h.expect_near(y, to_matrix(wide_y), {});
    unpermute_backward(stored.tensor, slots, chosen, weights.tensor, grad_y.tensor, narrow_grad,
                       grad_weights);
    h.expect_near(narrow_grad, to_matrix(grad_results), {});
  });
}

TEST(Experts, GroupedProductsAgreeWithTheReferenceOnEveryShape) {
  on_every_case(cases::linears, [](Harness& h, cases::Linear c) {
    const Input x = h.input(c.rows, c.in);
    const Input weight = h.input(c.out, c.in);
    const Input grad_y = h.input(c.rows, c.out);
    // The first expert has no rows, so its NaN weights must reach nothing.
    const std::vector<int64_t> counts{0, c.rows};
    const std::vector weights{h.output(c.out, c.in), weight.tensor};
    const std::vector grads{h.output(c.out, c.in, DType::f32), h.output(c.out, c.in, DType::f32)};
    const Tensor y = h.output(c.rows, c.out);
    const Tensor grad_x = h.output(c.rows, c.in);
    grouped_linear(x.tensor, counts, weights, y);
    grouped_linear_backward_input(grad_y.tensor, counts, weights, grad_x);
    grouped_linear_backward_weight(x.tensor, grad_y.tensor, counts, grads, Write::overwrite);

    const auto expected = reference::linear_backward(x.values, weight.values, grad_y.values);
    h.expect_near(y, reference::linear(x.values, weight.values, Matrix()), sum_of(c.in));
    h.expect_near(grad_x, expected.x, sum_of(c.out));
    h.expect_near(grads[0], Matrix(c.out, c.in), {});
    h.expect_near(grads[1], expected.weight, sum_of(c.rows));
  });
}

TEST(Experts, CountsMustCoverTheRows) {
  const auto device = make_cpu_device();
  const Tensor x = device->zeros(DType::f32, 5, 2);
  const std::vector experts(2, device->zeros(DType::f32, 2, 2));
  const auto error_with = [&](const std::vector<int64_t>& counts) {
    return error_of(
        [&] { grouped_linear(x, counts, experts, device->allocate(DType::f32, 5, 2)); });
  };
  EXPECT_EQ(error_with({2, 2}), "grouped_linear: the counts add up to 4, but there are 5 rows");
  EXPECT_EQ(error_with({2, 4}),
            "grouped_linear: expert 1 has a count of 4, but 3 of the 5 rows are left");
  EXPECT_EQ(error_with({5}), "grouped_linear: there are 1 counts for 2 experts");
}

}  // namespace
}  // namespace rankscope::kernels
