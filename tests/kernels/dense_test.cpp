#include "kernels/reference/dense.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/ops/elementwise.h"
#include "kernels/ops/embedding.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/norm.h"
#include "kernels/ops/optimizer.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/harness.h"

namespace rankscope::kernels {
namespace {

// Nothing but the output's own rounding.
constexpr Tolerance exact{};

TEST(Elementwise, AddScaleAndCastRoundOnce) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    const Input a = h.input(c.rows, c.columns);
    const Input b = h.input(h.normal(c.rows, c.columns), DType::f32);
    const Tensor y = h.output_like(a.tensor);
    add(a.tensor, b.tensor, y);
    h.expect_near(y, reference::add(a.values, b.values), {1});
    cast(b.tensor, y);
    h.expect_near(y, b.values, exact);
    cast(a.tensor, b.tensor);
    h.expect_near(b.tensor, a.values, exact);
    scale(a.tensor, 0.375F, a.tensor);
    h.expect_near(a.tensor, reference::scale(a.values, 0.375), exact);
    add(b.tensor, b.tensor, b.tensor);
    h.expect_near(b.tensor, reference::scale(a.values, 2), exact);
  });
}

TEST(Elementwise, CastKeepsEverySixteenBitValueAndRoundsTiesToEven) {
  on_every_variant([](Harness& h) {
    if (h.dtype() == DType::f32) return;
    const bool half = h.dtype() == DType::f16;
    const uint16_t infinity = half ? 0x7c00 : 0x7f80;
    // From the definition of the format. At `infinity`, it gives the next power of two.
    const auto value_of = [&](int bits) {
      const int precision = half ? 10 : 7;
      const int exponent = bits >> precision;
      const int fraction = bits % (1 << precision) + (exponent > 0 ? 1 << precision : 0);
      return std::ldexp(fraction, std::max(exponent, 1) - (half ? 15 : 127) - precision);
    };
    std::vector<float> values;
    std::vector<uint16_t> expected;
    const auto expect = [&](float value, int bits) {
      values.insert(values.end(), {value, -value});
      expected.insert(expected.end(),
                      {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits | 0x8000)});
    };
    expect(INFINITY, infinity);
    for (int bits = 0; bits < infinity; ++bits) {
      const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
      expect(static_cast<float>(value_of(bits)), bits);
      expect(std::nextafter(tie, 0.0F), bits);
      expect(tie, bits + bits % 2);
      expect(std::nextafter(tie, INFINITY), bits + 1);
    }
    const int64_t n = std::ssize(values);
    const Tensor wide = from_floats(h.device(), DType::f32, 1, n, values);
    const Tensor narrow = h.output(1, n);
    cast(wide, narrow);
    for (const Tensor& rounded : {narrow, from_floats(h.device(), h.dtype(), 1, n, values)}) {
      std::vector<uint16_t> bits(n);
      h.device().download(rounded, std::as_writable_bytes(std::span(bits)));
      EXPECT_TRUE(bits == expected);
    }
    for (int64_t i = 0; i < n; ++i) {
      const int bits = expected[i] & 0x7fff;
      values[i] = std::copysign(bits == infinity ? INFINITY : static_cast<float>(value_of(bits)),
                                values[i]);
    }
    cast(narrow, wide);
    EXPECT_TRUE(to_floats(wide) == values);
    EXPECT_TRUE(to_floats(narrow) == values);
  });
}

TEST(Elementwise, CastKeepsEveryKindOfNan) {
  on_every_variant([](Harness& h) {
    // Truncation would make the first two Inf, and rounding would make the others zero.
    for (const uint32_t bits : {0x7f800001U, 0xff800001U, 0x7fffffffU, 0xffffffffU}) {
      const Tensor wide =
          from_floats(h.device(), DType::f32, 1, 35, std::vector(35, std::bit_cast<float>(bits)));
      const Tensor narrow = h.device().zeros(h.dtype(), 1, 35);
      cast(wide, narrow);
      cast(narrow, wide);
      h.expect_near(wide, Matrix(1, 35, NAN), exact);
    }
  });
}

TEST(Elementwise, GatherAndScatterMoveRowsAndSkipOtherIndices) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    const Input x = h.input(c.rows, c.columns);
    std::vector<int32_t> indices(c.rows + 2);
    std::iota(indices.rbegin(), indices.rend(), -1);
    const Tensor on_device = from_ints(h.device(), indices);
    const Tensor y = h.output(c.rows + 2, c.columns);
    gather_rows(x.tensor, on_device, y);
    h.expect_near(y, reference::gather_rows(x.values, indices), exact);
    const Tensor back = h.output_like(x.tensor);
    scatter_rows(y, on_device, back);
    h.expect_near(back, x.values, exact);
  });
}

void check_swiglu(Harness& h, const Matrix& values) {
  const Input gate_up = h.input(values);
  const Input grad_y = h.input(values.rows, values.columns / 2);
  const Tensor y = h.output_like(grad_y.tensor);
  const Tensor grad = h.output_like(gate_up.tensor);
  swiglu(gate_up.tensor, y);
  swiglu_backward(gate_up.tensor, grad_y.tensor, grad);
  // The exponential, the sigmoid's sum and quotient, and up to five more operations.
  h.expect_near(y, reference::swiglu(gate_up.values), {5});
  h.expect_near(grad, reference::swiglu_backward(gate_up.values, grad_y.values), {8});
}

TEST(Swiglu, AgreesWithTheReference) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    check_swiglu(h, h.normal(c.rows, 2 * c.columns, 2));
  });
}

TEST(Swiglu, SaturatesAndKeepsNanAndInf) {
  on_every_variant([](Harness& h) {
    Matrix values = h.normal(2, 38);
    std::ranges::copy(std::array{NAN, INFINITY, -INFINITY, 200.0F, -200.0F, 88.5F, -88.5F},
                      &values(0, 0));
    values(1, 37) = NAN;
    check_swiglu(h, values);
  });
}

TEST(Embedding, ShardsLookUpTheirOwnIds) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    constexpr int64_t first_id = 10;
    constexpr int64_t shard_rows = 6;
    const Input table = h.input(shard_rows, c.columns);
    std::vector<int32_t> ids = h.integers(c.rows, first_id - 2, first_id + shard_rows + 1);
    const Tensor on_device = from_ints(h.device(), ids);
    for (int32_t& id : ids) id -= first_id;
    const Tensor y = h.output(c.rows, c.columns);
    embedding(table.tensor, first_id, on_device, y);
    h.expect_near(y, reference::gather_rows(table.values, ids), exact);

    const Input grad_y = h.input(c.rows, c.columns);
    const Input grad = h.input(h.normal(shard_rows, c.columns), DType::f32);
    embedding_backward(grad_y.tensor, first_id, on_device, grad.tensor);
    const Matrix added = reference::gather_rows_backward(grad_y.values, ids, shard_rows);
    h.expect_near(grad.tensor, reference::add(grad.values, added), sum_of(c.rows));
  });
}

void check_rms_norm(Harness& h, const Matrix& values, int64_t width) {
  constexpr float epsilon = 1e-2F;
  const Input x = h.input(values);
  const Input weight = h.input(1, width);
  const Input grad_y = h.input(values.rows, values.columns);
  const Tensor y = h.output_like(x.tensor);
  rms_norm(x.tensor, weight.tensor, epsilon, y);
  h.expect_near(y, reference::rms_norm(x.values, weight.values, epsilon), sum_of(width));

  const auto expected =
      reference::rms_norm_backward(x.values, weight.values, epsilon, grad_y.values);
  const Tensor grad_weight = h.output(1, width, DType::f32);
  for (const Write write : {Write::overwrite, Write::accumulate}) {
    rms_norm_backward(x.tensor, weight.tensor, epsilon, grad_y.tensor, y, grad_weight, write);
    // The two terms of grad_x can cancel. Each is a product of two inputs, so up to about 10.
    h.expect_near(y, expected.x, sum_of(width, 10));
    h.expect_near(grad_weight, reference::scale(expected.weight, write == Write::overwrite ? 1 : 2),
                  sum_of(x.tensor.size() / width));
  }
}

TEST(RmsNorm, AgreesWithTheReferenceWholeAndPerHead) {
  on_every_case(cases::norms, [](Harness& h, cases::Norm c) {
    check_rms_norm(h, h.normal(c.rows, c.groups * c.width), c.width);
  });
}

TEST(RmsNorm, NanAndInfStayInTheirGroup) {
  on_every_variant([](Harness& h) {
    for (const double poison : {NAN, INFINITY}) {
      Matrix values = h.normal(3, 2 * 19);
      values(1, 20) = poison;
      check_rms_norm(h, values, 19);
    }
  });
}

void check_linear(Harness& h, const Matrix& values, int64_t out) {
  const Input x = h.input(values);
  const Input weight = h.input(out, values.columns);
  const Input bias = h.input(1, out);
  const Input grad_y = h.input(values.rows, out);
  const Tensor y = h.output_like(grad_y.tensor);
  linear(x.tensor, weight.tensor, bias.tensor, y);
  h.expect_near(y, reference::linear(x.values, weight.values, bias.values), sum_of(values.columns));
  linear(x.tensor, weight.tensor, Tensor(), y);
  h.expect_near(y, reference::linear(x.values, weight.values, Matrix()), sum_of(values.columns));

  const auto expected = reference::linear_backward(x.values, weight.values, grad_y.values);
  const Tensor grad_x = h.output_like(x.tensor);
  linear_backward_input(grad_y.tensor, weight.tensor, grad_x);
  h.expect_near(grad_x, expected.x, sum_of(out));
  const Tensor grad_weight = h.output(out, values.columns, DType::f32);
  const Tensor grad_bias = h.output(1, out, DType::f32);
  for (const Write write : {Write::overwrite, Write::accumulate}) {
    const double times = write == Write::overwrite ? 1 : 2;
    linear_backward_weight(x.tensor, grad_y.tensor, grad_weight, grad_bias, write);
    h.expect_near(grad_weight, reference::scale(expected.weight, times), sum_of(values.rows));
    h.expect_near(grad_bias, reference::scale(expected.bias, times), sum_of(values.rows));
  }
}

TEST(Linear, AgreesWithTheReference) {
  on_every_case(cases::linears, [](Harness& h, cases::Linear c) {
    check_linear(h, h.normal(c.rows, c.in), c.out);
  });
}

TEST(Linear, NanAndInfStayInTheirRow) {
  on_every_variant([](Harness& h) {
    Matrix values = h.normal(21, 9);
    values(2, 3) = NAN;
    values(20, 8) = INFINITY;
    check_linear(h, values, 35);
  });
}

TEST(SumOfSquares, AgreesWithTheReference) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    const Input x = h.input(c.rows, c.columns);
    const Tensor total = h.output(1, 1, DType::f64);
    sum_of_squares(x.tensor, total, Write::overwrite);
    sum_of_squares(x.tensor, total, Write::accumulate);
    double sum = 0;
    h.device().download(total, std::as_writable_bytes(std::span(&sum, 1)));
    const double expected = 2 * reference::sum_of_squares(x.values);
    // The squares are exact, so each side rounds at most once for each of them.
    EXPECT_NEAR(sum, expected, expected * 0x1p-52 * static_cast<double>(x.tensor.size()));
  });
}

TEST(SumOfSquares, IsNonFiniteOnlyIfAnElementIs) {
  const auto device = make_cpu_device();
  const auto sum_with = [&](float value) {
    std::vector<float> values(100);
    values[40] = value;
    const Tensor total = device->allocate(DType::f64, 1, 1);
    sum_of_squares(from_floats(*device, DType::f32, 1, 100, values), total, Write::overwrite);
    return *static_cast<double*>(total.address());
  };
  EXPECT_EQ(sum_with(0x1p120F), 0x1p240);
  EXPECT_EQ(sum_with(-INFINITY), INFINITY);
  EXPECT_TRUE(std::isnan(sum_with(NAN)));
}

TEST(AdamW, AgreesWithTheReferenceAndItsFusedFormToTheBit) {
  on_every_case(cases::rows, [](Harness& h, cases::Rows c) {
    const int64_t n = c.rows * c.columns;
    const Matrix start = h.normal(1, n);
    const auto new_state = [&] {
      return AdamWState{h.input(start, DType::f32).tensor, h.device().zeros(DType::f32, 1, n),
                        h.device().zeros(DType::f32, 1, n)};
    };
    const AdamWState split = new_state();
    const AdamWState fused = new_state();
    for (int64_t step = 1; step <= 3; ++step) {
      const AdamWOptions options{0.01, 0.9, 0.95, 1e-3, 0.1, step, 0.25F};
      Matrix values = h.normal(1, n);
      if (step == 2 && n > 1) values(0, n / 2) = INFINITY;
      const Input grad = h.input(values, DType::f32);
      const Matrix weight = to_matrix(split.weight);
      Matrix m = to_matrix(split.first_moment);
      Matrix v = to_matrix(split.second_moment);
      const Matrix expected = reference::adamw_update(
          {0.01, 0.9, 0.95, 1e-3, 0.1}, step, reference::scale(grad.values, 0.25), weight, m, v);

      const Tensor update = h.output(1, n, DType::f32);
      adamw_update(grad.tensor, options, split, update);
      // One for each operation and each rounded constant. The first moment's terms reach about 0.1
      // and can cancel; the update's are about as large as the learning rate.
      h.expect_near(split.first_moment, m, {4, 0.1});
      h.expect_near(split.second_moment, v, {5});
      h.expect_near(update, expected, {12, options.lr});
      h.expect_near(split.weight, weight, exact);

      const Tensor rounded = h.output(1, n);
      apply_update(update, split.weight, rounded);
      h.expect_near(split.weight, reference::add(weight, to_matrix(update)), exact);
      h.expect_near(rounded, to_matrix(split.weight), exact);

      const Tensor fused_rounded = h.output(1, n);
      adamw_step(grad.tensor, options, fused, fused_rounded);
      const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
      EXPECT_TRUE(std::ranges::equal(to_floats(fused.weight), to_floats(split.weight), same));
      EXPECT_TRUE(std::ranges::equal(to_floats(fused_rounded), to_floats(rounded), same));
    }
  });
}

}  // namespace
}  // namespace rankscope::kernels
