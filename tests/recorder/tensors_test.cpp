#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "formats/trace/values.h"
#include "kernels/fingerprint/fingerprint.h"
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

std::vector<float> noise(size_t size) {
  std::mt19937 random(3);
  std::normal_distribution<float> normal;
  std::vector<float> values(size);
  for (float& value : values) value = normal(random);
  return values;
}

trace::TensorValues values_of(const Contents& contents, uint64_t id, trace::DType dtype,
                              uint64_t bytes) {
  trace::TensorValues values(dtype, bytes);
  for (const Record& record : contents.records) {
    if (record.has_values() && record.id() == id) {
      EXPECT_TRUE(values.add(record.values()));
    }
  }
  EXPECT_TRUE(values.complete());
  return values;
}

trace::TensorValues values_of(const Contents& contents, const Record& record) {
  return values_of(contents, record.id(), record.tensor().dtype(), record.tensor().value_bytes());
}

// Each stored float is the double rounded once.
void expect_scaled(const google::protobuf::RepeatedField<float>& stored, int exponent,
                   std::span<const double> expected) {
  ASSERT_EQ(stored.size(), expected.size());
  for (int i = 0; i < stored.size(); ++i) {
    EXPECT_NEAR(std::ldexp(double{stored[i]}, exponent), expected[i], std::abs(expected[i]) * 6e-8);
  }
}

void expect_sketches(const trace::Fingerprint& stored, const kernels::Fingerprint& expected) {
  expect_scaled(stored.sketch(), stored.exponent(), expected.sketch);
  expect_scaled(stored.row_profile(), stored.exponent(), expected.row_profile);
  expect_scaled(stored.column_profile(), stored.exponent(), expected.column_profile);
  EXPECT_EQ(stored.hash(), expected.hash);
}

void clear_sketches(trace::Fingerprint& print) {
  print.clear_hash();
  print.clear_exponent();
  print.clear_sketch();
  print.clear_row_profile();
  print.clear_column_profile();
}

using Tensors = RecorderTest;

TEST_F(Tensors, KeepTheirPlacementAndTheKernelsFingerprint) {
  const std::vector<float> data = {1, 0, -3, nan, inf, -inf, 2, 2, nan};
  const std::array<RankscopeRange, 2> ranges = {{{RANKSCOPE_TOKEN_KEY(0, 1, 6), 2}, {-1, 1}}};
  const std::array<int64_t, 3> columns = {9, 4, 5};
  std::array axes = {axis(RANKSCOPE_AXIS_TOKEN, 3, 3), axis(RANKSCOPE_AXIS_COLUMN, 3, 1)};
  axes[0].extent = 8;
  axes[0].ranges = ranges.data();
  axes[0].range_count = 2;
  axes[1].extent = 10;
  axes[1].indices = columns.data();
  RankscopeTensor tensor = tensor_of(data.data(), RANKSCOPE_DTYPE_F32, axes);
  tensor.role = RANKSCOPE_ROLE_ACTIVATION_GRADIENT;
  tensor.reduction = RANKSCOPE_REDUCTION_BEFORE;
  tensor.replicated_over = "tp, pp";
  tensor.partial_over = "dp-cp";
  tensor.scale = 1024;
  uint32_t saw = 0;
  EXPECT_EQ(rankscope_tensor(open().get(), nullptr, &tensor, &saw), 1);
  EXPECT_EQ(saw, RANKSCOPE_SAW_NON_FINITE | RANKSCOPE_SAW_NON_FINITE_PADDING);

  Record record = read().records.at(0);
  EXPECT_EQ(record.anomalies(), saw);
  const std::array<kernels::IndexRange, 2> rows = {{{ranges[0].start, 2}, {-1, 1}}};
  const std::array<kernels::PlacedAxis, 2> placed = {
      {{kernels::AxisRole::token, 3, 3, 8, rows, {}},
       {kernels::AxisRole::column, 3, 1, 10, {}, columns}}};
  expect_sketches(record.tensor().fingerprint(),
                  kernels::fingerprint({data.data(), kernels::DType::f32, placed}));
  clear_sketches(*record.mutable_tensor()->mutable_fingerprint());
  expect_message(record.tensor(), R"(name: "output" role: TENSOR_ROLE_ACTIVATION_GRADIENT
      dtype: DTYPE_F32 reduction: REDUCTION_BEFORE scale: 1024
      placement { axes { role: AXIS_ROLE_TOKEN size: 3 extent: 8 ranges: [268435462, 2, -1, 1] }
                  axes { size: 3 extent: 10 indices: [9, 4, 5] }
                  replicated_over: ["tp", "pp"] partial_over: "dp-cp" }
      fingerprint { count: 6 min: -3 max: 1 sum: -2 sum_of_squares: 10 nan_count: 1 zero_count: 1
                    positive_inf_count: 1 negative_inf_count: 1
                    first_non_finite { row: 268435463 column: 4 } padding_count: 3
                    padding_non_finite_count: 1 first_padding_non_finite { row: 2 column: 2 } })");
}

TEST_F(Tensors, CutIntoPartsOrRepeatedGiveTheFingerprintOfTheWhole) {
  constexpr int64_t samples = 3;
  constexpr int64_t positions = 211;
  constexpr int64_t columns = 1100;
  std::vector<float> data = noise(samples * positions * columns);
  data[(positions + 7) * columns + 5] = inf;
  data[2 * positions * columns] = nan;
  data.back() = nan;
  const std::array<RankscopeRange, 2> ranges = {{{40, positions - 1}, {RANKSCOPE_PADDING, 1}}};
  std::array axes = {axis(RANKSCOPE_AXIS_SAMPLE, samples, positions * columns),
                     axis(RANKSCOPE_AXIS_POSITION, positions, columns),
                     axis(RANKSCOPE_AXIS_COLUMN, columns, 1)};
  axes[1].extent = 256;
  axes[1].ranges = ranges.data();
  axes[1].range_count = ranges.size();
  options.flags = RANKSCOPE_OPEN_USE_OPENMP;
  Recorder recorder = open();
  constexpr uint32_t same = RANKSCOPE_TENSOR_SAME_AS_LAST;
  constexpr uint32_t projected = RANKSCOPE_TENSOR_ROW_PROJECTIONS;
  // The second has to make the projections that the first lacks. The third reuses them.
  for (const uint32_t flags : {0U, same | projected, same | projected}) {
    const RankscopeTensor tensor = tensor_of(data.data(), RANKSCOPE_DTYPE_F32, axes, flags);
    rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  }
  recorder.close(0);

  const std::array<kernels::IndexRange, 2> rows = {{{40, positions - 1}, {-1, 1}}};
  const std::array<kernels::PlacedAxis, 3> placed = {
      {{kernels::AxisRole::sample, samples, positions * columns},
       {kernels::AxisRole::position, positions, columns, 256, rows},
       {kernels::AxisRole::column, columns, 1}}};
  std::vector<float> projections(samples * positions);
  const auto whole = kernels::fingerprint({data.data(), kernels::DType::f32, placed}, projections);
  const Contents contents = read();
  for (const size_t i : {1, 2}) {
    const trace::Fingerprint& stored = contents.records.at(i).tensor().fingerprint();
    EXPECT_THAT(stored.row_projections(), ElementsAreArray(projections));
    EXPECT_EQ(stored.hash(), whole.hash);
    EXPECT_EQ(stored.count(), whole.count);
    EXPECT_EQ(stored.min(), whole.min);
    EXPECT_EQ(stored.nan_count(), 1);
    EXPECT_EQ(stored.padding_non_finite_count(), 1);
    EXPECT_EQ(stored.first_non_finite().row(), RANKSCOPE_TOKEN_KEY(0, 1, 47));
    expect_scaled(stored.row_profile(), stored.exponent(), whole.row_profile);
    // Lanes are about 50 in size, and floats are folded at other rows.
    for (int lane = 0; lane < stored.sketch_size(); ++lane)
      EXPECT_NEAR(std::ldexp(stored.sketch(lane), stored.exponent()), whole.sketch[lane], 1e-4);
  }
}

TEST_F(Tensors, LentThreadsGiveTheSameFingerprintInAnyOrder) {
  constexpr int64_t rows = 1100;
  constexpr int64_t columns = 512;
  const std::vector<float> data = noise(rows * columns);
  const std::array axes = {axis(RANKSCOPE_AXIS_ROW, rows, columns),
                           axis(RANKSCOPE_AXIS_COLUMN, columns, 1)};
  RankscopeTensor tensor =
      tensor_of(data.data(), RANKSCOPE_DTYPE_F32, axes, RANKSCOPE_TENSOR_ROW_PROJECTIONS);
  Recorder recorder = open();
  rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  size_t tasks = 0;
  tensor.pool = &tasks;
  tensor.run_tasks = [](void* pool, void (*task)(void*, size_t), void* argument, size_t count) {
    *static_cast<size_t*>(pool) = count;
    while (count-- > 0) task(argument, count);
  };
  rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  tensor.run_tasks = [](void* /*pool*/, void (*task)(void*, size_t), void* argument, size_t count) {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < count; ++i) threads.emplace_back(task, argument, i);
  };
  rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  recorder.close(0);

  EXPECT_GT(tasks, 1);
  const Contents contents = read();
  const auto stored = [&](size_t i) { return contents.records.at(i).tensor().fingerprint(); };
  EXPECT_EQ(stored(1).SerializeAsString(), stored(2).SerializeAsString());
  EXPECT_EQ(stored(1).hash(), stored(0).hash());
  EXPECT_EQ(stored(1).count(), rows * columns);
}

TEST_F(Tensors, SketchesOfHugeAndTinyValuesSurviveAsFloats) {
  Recorder recorder = open();
  std::vector<kernels::Fingerprint> expected;
  for (const float value : {std::numeric_limits<float>::lowest(), 1e-42F}) {
    const std::vector<float> data(100000, value);
    record_vector(recorder, at(0), data, RANKSCOPE_DTYPE_F32);
    const kernels::PlacedAxis placed{.size = std::ssize(data), .stride = 1};
    expected.push_back(kernels::fingerprint({data.data(), kernels::DType::f32, {&placed, 1}}));
  }
  recorder.close(0);
  const Contents contents = read();
  for (size_t i = 0; i < 2; ++i) {
    const trace::Fingerprint& stored = contents.records.at(i).tensor().fingerprint();
    EXPECT_GT(std::abs(stored.exponent()), 100);
    expect_sketches(stored, expected[i]);
  }
}

TEST_F(Tensors, AnAllowedInfinityIsNoAnomalyButANanIs) {
  const Recorder recorder = open();
  const auto saw = [&](float value, uint32_t flags) {
    uint32_t seen = 99;
    record_vector(recorder, at(0), std::vector{0.0F, value}, RANKSCOPE_DTYPE_F32, flags, &seen);
    return seen;
  };
  EXPECT_EQ(saw(1, 0), 0);
  EXPECT_EQ(saw(-inf, 0), RANKSCOPE_SAW_NON_FINITE);
  EXPECT_EQ(saw(-inf, RANKSCOPE_TENSOR_INFINITY_ALLOWED), RANKSCOPE_SAW_ALLOWED_INFINITY);
  EXPECT_EQ(saw(nan, RANKSCOPE_TENSOR_INFINITY_ALLOWED), RANKSCOPE_SAW_NON_FINITE);
  EXPECT_TRUE(read().records.at(2).tensor().infinity_allowed());
}

TEST_F(Tensors, OneCostsAtMostTwoKilobytes) {
  const std::vector<float> data = noise(1024 * 256 + 200);
  const std::array<RankscopeRange, 8> ranges = [] {
    std::array<RankscopeRange, 8> samples{};
    for (int i = 0; i < 8; ++i) samples[i] = {RANKSCOPE_TOKEN_KEY(0, i, 0), 128};
    return samples;
  }();
  std::array axes = {axis(RANKSCOPE_AXIS_TOKEN, 1024, 256), axis(RANKSCOPE_AXIS_COLUMN, 256, 1)};
  axes[0].extent = 128;
  axes[0].ranges = ranges.data();
  axes[0].range_count = ranges.size();
  Recorder recorder = open();
  const RankscopeWhere where = at(1000, "layers.10.attn.qkv");
  for (int i = 0; i < 200; ++i) {
    const RankscopeTensor tensor = tensor_of(data.data() + i, RANKSCOPE_DTYPE_F32, axes);
    rankscope_tensor(recorder.get(), &where, &tensor, nullptr);
  }
  recorder.close(0);
  EXPECT_EQ(read().records.size(), 200);
  EXPECT_LE(trace::Reader(folder.path()).bytes_on_disk(), 200 * 2000);
}

TEST_F(Tensors, SmallIntegerOnesAreExactAtTheFingerprintLevel) {
  std::vector<int64_t> tokens(131072);
  std::iota(tokens.begin(), tokens.end(), -100);
  Recorder recorder = open();
  record_vector(recorder, at(0), tokens, RANKSCOPE_DTYPE_I64);
  record_vector(recorder, at(0), std::vector<uint8_t>{1, 0}, RANKSCOPE_DTYPE_BOOL);
  record_vector(recorder, at(0), std::vector<int64_t>(131073), RANKSCOPE_DTYPE_I64);
  record_vector(recorder, at(0), std::vector{1.0F}, RANKSCOPE_DTYPE_F32);
  recorder.close(0);
  const Contents contents = read();
  const auto tensors = contents.of(Record::kTensor);
  EXPECT_EQ(values_of(contents, tensors.at(0)).as_integers(), tokens);
  EXPECT_THAT(values_of(contents, tensors.at(1)).as_integers(), ElementsAre(1, 0));
  EXPECT_EQ(tensors.at(2).tensor().value_bytes(), 0);
  EXPECT_EQ(tensors.at(3).tensor().value_bytes(), 0);
}

TEST_F(Tensors, FullLevelKeepsStridedValuesFarLargerThanTheRing) {
  options.level = RANKSCOPE_LEVEL_FULL;
  options.ring_bytes = small_ring;
  const std::vector<float> data = noise(200000);
  const float* middle = data.data() + 100000;
  using Strides = std::array<int64_t, 3>;
  const std::vector<Strides> cases = {{5000, 100, 1},   {6000, 101, 1}, {1, 7, 350},
                                      {-5000, 100, -1}, {0, 0, 2},      {100, 0, 0}};
  Recorder recorder = open();
  for (const auto& [outer, row, column] : cases) {
    const std::array axes = {axis(RANKSCOPE_AXIS_ROW, 7, outer), axis(RANKSCOPE_AXIS_ROW, 1, 3),
                             axis(RANKSCOPE_AXIS_ROW, 50, row),
                             axis(RANKSCOPE_AXIS_COLUMN, 100, column)};
    const RankscopeTensor tensor = tensor_of(middle, RANKSCOPE_DTYPE_F32, axes);
    rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  }
  const RankscopeTensor scalar = tensor_of(middle, RANKSCOPE_DTYPE_F32, {});
  rankscope_tensor(recorder.get(), nullptr, &scalar, nullptr);
  record_vector(recorder, at(0), std::vector<float>(), RANKSCOPE_DTYPE_F32);
  recorder.close(0);

  const Contents contents = read();
  EXPECT_EQ(contents.lost(), 0);
  const auto tensors = contents.of(Record::kTensor);
  ASSERT_EQ(tensors.size(), cases.size() + 2);
  for (size_t i = 0; i < cases.size(); ++i) {
    std::vector<double> expected(35000);
    for (int64_t n = 0; n < 35000; ++n) {
      expected[n] =
          middle[n / 5000 * cases[i][0] + n / 100 % 50 * cases[i][1] + n % 100 * cases[i][2]];
    }
    EXPECT_EQ(values_of(contents, tensors[i]).as_doubles(), expected) << i;
  }
  EXPECT_THAT(values_of(contents, tensors[cases.size()]).as_doubles(), ElementsAre(*middle));
  EXPECT_EQ(tensors.back().tensor().fingerprint().count(), 0);
}

TEST_F(Tensors, EventsLevelKeepsOnlyCapturesWithinTheirBudget) {
  options.level = RANKSCOPE_LEVEL_EVENTS;
  options.steps = "7";
  options.ring_bytes = small_ring;
  options.capture_bytes = 1000000;
  const std::vector<float> data = noise(200000);
  Recorder recorder = open();
  EXPECT_EQ(record_vector(recorder, at(7), data, RANKSCOPE_DTYPE_F32), 0);
  for (int i = 0; i < 2; ++i) {
    record_vector(recorder, at(0), data, RANKSCOPE_DTYPE_F32, RANKSCOPE_TENSOR_CAPTURE);
  }
  recorder.close(0);
  const Contents contents = read();
  const auto tensors = contents.of(Record::kTensor);
  ASSERT_EQ(tensors.size(), 2);
  EXPECT_EQ(values_of(contents, tensors[0]).as_doubles(),
            std::vector<double>(data.begin(), data.end()));
  EXPECT_EQ(tensors[1].tensor().value_bytes(), 0);
  EXPECT_EQ(tensors[1].tensor().fingerprint().count(), data.size());
}

TEST_F(Tensors, RowProjectionsOfALongSequenceWithAnIndexList) {
  constexpr int64_t tokens = 500000;
  options.row_projection_sites = "layers.*";
  const std::vector<float> data = noise(tokens * 2);
  std::vector<int64_t> keys(tokens);
  for (int64_t i = 0; i < tokens; ++i) keys[i] = RANKSCOPE_TOKEN_KEY(100 + i % 8, 3, i / 8);
  std::array axes = {axis(RANKSCOPE_AXIS_TOKEN, tokens, 2), axis(RANKSCOPE_AXIS_COLUMN, 2, 1)};
  axes[0].indices = keys.data();
  const RankscopeTensor tensor = tensor_of(data.data(), RANKSCOPE_DTYPE_F32, axes);
  const RankscopeWhere where = at(0, "layers.0");
  rankscope_tensor(open().get(), &where, &tensor, nullptr);

  const std::array<kernels::PlacedAxis, 2> placed = {
      {{kernels::AxisRole::token, tokens, 2, tokens, {}, keys}, {.size = 2, .stride = 1}}};
  std::vector<float> expected(tokens);
  kernels::fingerprint({data.data(), kernels::DType::f32, placed}, expected);
  const trace::Tensor stored = read().records.at(0).tensor();
  EXPECT_TRUE(std::ranges::equal(stored.fingerprint().row_projections(), expected));
  EXPECT_TRUE(std::ranges::equal(stored.placement().axes(0).indices(), keys));
}

TEST_F(Tensors, RowProjectionsComeWhenAskedOrImpliedAndIfTheyFit) {
  options.ring_bytes = small_ring;
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  const float one = 1;
  Recorder recorder = open();
  const auto record = [&](int32_t role, int64_t rows, uint32_t flags) {
    const std::array axes = {axis(role, rows, 0)};
    const RankscopeTensor tensor = tensor_of(&one, RANKSCOPE_DTYPE_F32, axes, flags);
    rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr);
  };
  record(RANKSCOPE_AXIS_TOKEN, 3, 0);
  record(RANKSCOPE_AXIS_ROW, 4, RANKSCOPE_TENSOR_ROW_PROJECTIONS);
  record(RANKSCOPE_AXIS_UNKEYED, 5, 0);
  record(RANKSCOPE_AXIS_UNKEYED, 100000, 0);
  recorder.close(0);
  const Contents contents = read();
  std::vector<int> sizes;
  sizes.reserve(contents.records.size());
  for (const Record& each : contents.records) {
    sizes.push_back(each.tensor().fingerprint().row_projections_size());
  }
  EXPECT_THAT(sizes, ElementsAre(0, 4, 5, 0));
  EXPECT_EQ(contents.lost(trace::LOSS_CAUSE_TOO_LARGE), 1);
}

TEST_F(Tensors, DeviceMemoryIsNeverReadAndItsResultComesLater) {
  const std::array axes = {axis(RANKSCOPE_AXIS_COLUMN, 2, 1)};
  RankscopeTensor tensor = tensor_of(nullptr, RANKSCOPE_DTYPE_I16, axes);
  tensor.device_kind = RANKSCOPE_DEVICE_CUDA;
  Recorder recorder = open();
  const RankscopeWhere where = at(4, "loss");
  const RankscopeId id = rankscope_tensor(recorder.get(), &where, &tensor, nullptr);

  kernels::Fingerprint print{.hash = 18};
  std::iota(print.sketch.begin(), print.sketch.end(), 1e200);
  std::iota(print.row_profile.begin(), print.row_profile.end(), 2e200);
  std::iota(print.column_profile.begin(), print.column_profile.end(), 3e200);
  const float projection = 0.5;
  const std::array<int16_t, 2> values = {-2, 300};
  RankscopeFingerprint result{sizeof result,
                              1,
                              1,
                              2,
                              3,
                              4,
                              5,
                              0,
                              7,
                              8,
                              9,
                              10,
                              11,
                              12,
                              13,
                              14,
                              15,
                              18,
                              print.sketch.data(),
                              256,
                              print.row_profile.data(),
                              128,
                              print.column_profile.data(),
                              64,
                              &projection,
                              1,
                              values.data(),
                              4,
                              2,
                              RANKSCOPE_TENSOR_INFINITY_ALLOWED};
  std::thread([&] { rankscope_tensor_result(recorder.get(), &where, id, &result); }).join();
  result.sketch_count = 255;
  rankscope_tensor_result(recorder.get(), &where, id, &result);
  recorder.close(0);

  const Contents contents = read();
  EXPECT_EQ(contents.lost(trace::LOSS_CAUSE_INVALID), 1);
  expect_message(contents.records.at(0).tensor(), R"(name: "output" dtype: DTYPE_I16 pending: true
      placement { axes { size: 2 extent: 2 } } device { kind: DEVICE_KIND_CUDA })");
  Record late = contents.records.at(1);
  expect_sketches(late.tensor_result().fingerprint(), print);
  clear_sketches(*late.mutable_tensor_result()->mutable_fingerprint());
  late.clear_time_ns();
  expect_message(late, R"(id: 1 step: 4 microbatch: -1 site: "loss" tensor_result { value_bytes: 4
      fingerprint { count: 1 min: 2 max: 3 sum: 4 sum_of_squares: 5 positive_inf_count: 7
        negative_inf_count: 8 zero_count: 9 first_non_finite { row: 10 column: 11 }
        padding_count: 12 padding_non_finite_count: 13
        first_padding_non_finite { row: 14 column: 15 } row_projections: 0.5 } })");
  EXPECT_THAT(values_of(contents, id, trace::DTYPE_I16, 4).as_integers(), ElementsAreArray(values));
}

TEST_F(Tensors, OfALaterDtypeOrAnUnknownPlacementKeepTheirShape) {
  record_vector(open(), at(0), std::vector<char>(3), 40, RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN);
  expect_message(read().records.at(0).tensor(),
                 "name: 'output' dtype: 40 placement { axes { size: 3 extent: 3 } unknown: true }");
}

TEST_F(Tensors, SenselessOnesAreCountedAndExplainedOnce) {
  const Child child([&] {
    const Recorder recorder = open();
    const float one = 1;
    const RankscopeRange short_range = {0, 1};
    std::vector<std::vector<RankscopeAxis>> cases = {{axis(0, 2, 0)},
                                                     {axis(0, -1, 0)},
                                                     {axis(256, 1, 0)},
                                                     {RankscopeAxis{}},
                                                     std::vector(9, axis(0, 1, 0)),
                                                     std::vector(2, axis(0, int64_t{1} << 40, 0))};
    cases[0][0].ranges = &short_range;
    cases[0][0].range_count = 1;
    for (const auto& axes : cases) {
      const RankscopeTensor tensor = tensor_of(&one, RANKSCOPE_DTYPE_F32, axes);
      Child::require(rankscope_tensor(recorder.get(), nullptr, &tensor, nullptr) == 0, "refused");
    }
    const RankscopeTensor no_data = tensor_of(nullptr, RANKSCOPE_DTYPE_F32, {});
    rankscope_tensor(recorder.get(), nullptr, &no_data, nullptr);
    rankscope_tensor(recorder.get(), nullptr, nullptr, nullptr);
  });
  const Child::End end = child.wait();
  EXPECT_EQ(end.exit_code, 0);
  EXPECT_THAT(end.errors, HasSubstr("ranges fall short"));
  EXPECT_EQ(std::ranges::count(end.errors, '\n'), 1);
  EXPECT_THAT(read().records, IsEmpty());
  EXPECT_EQ(read().lost(trace::LOSS_CAUSE_INVALID), 8);
}

}  // namespace
}  // namespace rankscope::test
