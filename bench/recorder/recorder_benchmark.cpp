// What recording costs. Each figure is a ratio within one run, or a size.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <random>
#include <vector>

#include "rankscope/rankscope.hpp"
#include "tests/support/temp_folder.h"

namespace rankscope {
namespace {

double seconds_now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

template <typename Work>
double seconds_each(int repeats, const Work& work) {
  const double start = seconds_now();
  for (int i = 0; i < repeats; ++i) work();
  return (seconds_now() - start) / repeats;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

Recorder open_in(const test::TempFolder& folder) {
  auto options = sized<RankscopeOptions>();
  options.directory = folder.path().c_str();
  return Recorder(options);
}

RankscopeWhere typical_place() {
  RankscopeWhere where = nowhere();
  where.step = 1000;
  where.microbatch = 3;
  where.phase = RANKSCOPE_PHASE_FORWARD;
  where.site = "layers.12.attn.qkv";
  where.scope = 123456;
  return where;
}

double folder_bytes(const test::TempFolder& folder) {
  uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
    bytes += file.file_size();
  }
  return static_cast<double>(bytes);
}

// The begin and end of a scope on the recording thread, against the two clock reads that they need.
// Batches are flushed in between, so that none is dropped; that is the drain thread's share.
void scope_against_clock(benchmark::State& state) {
  constexpr int batch = 2000;
  const test::TempFolder folder;
  Recorder recorder = open_in(folder);
  const RankscopeWhere where = typical_place();
  std::vector<double> scopes;
  std::vector<double> clocks;
  std::vector<double> drains;
  for ([[maybe_unused]] auto iteration : state) {
    clocks.push_back(seconds_each(batch, [] {
      timespec time{};
      clock_gettime(CLOCK_MONOTONIC, &time);
      clock_gettime(CLOCK_MONOTONIC, &time);
    }));
    scopes.push_back(seconds_each(batch, [&] { const Scope scope(recorder, where, "linear"); }));
    drains.push_back(seconds_each(1, [&] { rankscope_flush(recorder.get()); }) / batch);
  }
  if (rankscope_lost_records(recorder.get()) != 0) state.SkipWithError("records were dropped");
  recorder.close(0);
  state.counters["median_ratio"] = median(scopes) / median(clocks);
  // Other work on the same core slows a scope far more than it slows the clock.
  state.counters["best_ratio"] = std::ranges::min(scopes) / std::ranges::min(clocks);
  state.counters["scope_ns"] = median(scopes) * 1e9;
  state.counters["drain_ns"] = median(drains) * 1e9;
  state.counters["bytes"] = folder_bytes(folder) / static_cast<double>(scopes.size() * batch);
}
BENCHMARK(scope_against_clock)->Iterations(1000);

// Eight samples of noise fill every number of the sketch and the profiles, which is the worst case.
void bytes_per_tensor(benchmark::State& state) {
  constexpr int64_t samples = 8;
  constexpr int64_t positions = 128;
  constexpr int64_t columns = 512;
  std::vector<float> data(
      static_cast<size_t>(samples * positions * columns + state.max_iterations));
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (float& value : data) value = normal(random);
  const std::array<RankscopeAxis, 3> axes = {
      {{sizeof(RankscopeAxis), RANKSCOPE_AXIS_SAMPLE, samples, positions * columns},
       {sizeof(RankscopeAxis), RANKSCOPE_AXIS_POSITION, positions, columns},
       {sizeof(RankscopeAxis), RANKSCOPE_AXIS_COLUMN, columns, 1}}};
  auto tensor = sized<RankscopeTensor>();
  tensor.name = "output";
  tensor.dtype = RANKSCOPE_DTYPE_F32;
  tensor.axes = axes.data();
  tensor.axis_count = axes.size();

  const test::TempFolder folder;
  Recorder recorder = open_in(folder);
  const RankscopeWhere where = typical_place();
  size_t tensors = 0;
  for ([[maybe_unused]] auto iteration : state) {
    tensor.data = &data[tensors++];  // no two alike, so that compression finds no repeats
    rankscope_tensor(recorder.get(), &where, &tensor, nullptr);
  }
  if (rankscope_lost_records(recorder.get()) != 0) state.SkipWithError("records were dropped");
  recorder.close(0);
  state.counters["bytes"] = folder_bytes(folder) / static_cast<double>(tensors);
}
BENCHMARK(bytes_per_tensor)->Iterations(1000);

}  // namespace
}  // namespace rankscope
