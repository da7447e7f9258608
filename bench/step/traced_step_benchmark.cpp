// What tracing adds to a training step. Two processes differ by more than that, so one trainer
// takes all the steps, and its recorder is switched between them. A round is one step at each level
// in a shuffled order, and a figure is the median over rounds of a ratio within one.
#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "kernels/ops/kernel_table.h"
#include "runtime/train/run_header.h"
#include "runtime/train/trainer.h"

namespace {

using namespace rankscope;
using namespace rankscope::runtime;
namespace fs = std::filesystem;

constexpr int tokens = 1024;
constexpr int vocabulary = 4096;
constexpr int warm_up_rounds = 1;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Products and attention are the same work at every level, and hold nearly all of a step's noise.
double heavy_seconds = 0;

template <auto entry, typename... Arguments>
void time_kernel(kernels::KernelTable& table, void (*kernel)(Arguments...)) {
  static const auto timed = kernel;
  table.*entry = [](Arguments... arguments) {
    const double start = now();
    timed(arguments...);
    heavy_seconds += now() - start;
  };
}

void time_heavy_kernels(const kernels::Device& device) {
  using Table = kernels::KernelTable;
  auto& table = const_cast<Table&>(device.kernel_table());
  time_kernel<&Table::multiply>(table, table.multiply);
  time_kernel<&Table::flash_attention>(table, table.flash_attention);
  time_kernel<&Table::flash_attention_backward>(table, table.flash_attention_backward);
}

// The processor time so far of all the recorders' background threads.
double drain_seconds() {
  double total = 0;
  for (const auto& task : fs::directory_iterator("/proc/self/task")) {
    std::string name;
    double nanoseconds = 0;
    std::ifstream(task.path() / "comm") >> name;
    std::ifstream(task.path() / "schedstat") >> nanoseconds;
    if (name == "rankscope-drain") total += nanoseconds / 1e9;
  }
  return total;
}

struct Level {
  const char* name;
  Recorder recorder;
  std::vector<double> seconds;
  std::vector<double> heavy;
};

using Levels = std::array<Level, 3>;

class Switcher final : public Progress {
 public:
  Switcher(const Plan& plan, Levels& levels, Recorder& in_use)
      : Progress(plan), levels_(levels), in_use_(in_use) {
    begin_step();
  }

  void step(const StepResult& /*result*/) override {
    // Compressing and writing count in full, as if they could overlap nothing.
    rankscope_flush(in_use_.get());
    Level& level = levels_[order_[turn_]];
    level.seconds.push_back(now() - start_);
    level.heavy.push_back(heavy_seconds);
    std::swap(in_use_, level.recorder);
    turn_ = (turn_ + 1) % order_.size();
    begin_step();
  }

 private:
  void begin_step() {
    if (turn_ == 0) std::ranges::shuffle(order_, engine_);
    std::swap(in_use_, levels_[order_[turn_]].recorder);
    heavy_seconds = 0;
    start_ = now();
  }

  Levels& levels_;
  Recorder& in_use_;
  std::array<size_t, 3> order_ = {0, 1, 2};
  size_t turn_ = 0;
  std::mt19937 engine_{1};
  double start_ = 0;
};

struct Median {
  double value, low, high;
};

// With its 95% interval, from the order statistics.
template <typename Figure>
Median median_over(int rounds, const Figure& figure) {
  std::vector<double> values(rounds);
  for (int i = 0; i < rounds; ++i) values[i] = figure(warm_up_rounds + i);
  std::ranges::sort(values);
  const int outer = std::max(0, static_cast<int>((rounds - 1.96 * std::sqrt(rounds) - 1) / 2));
  return {std::midpoint(values[(rounds - 1) / 2], values[rounds / 2]), values[outer],
          values[rounds - 1 - outer]};
}

// `idle_share` is what a recorder's thread takes even between its steps.
void print_figures(const Levels& levels, int rounds, double idle_share) {
  const Level& plain = levels[0];
  fmt::print(
      "  untraced     {:.0f} ms, {:.0f}% of it in products and attention\n",
      median_over(rounds, [&](int i) { return plain.seconds[i] * 1e3; }).value,
      median_over(rounds, [&](int i) { return plain.heavy[i] / plain.seconds[i]; }).value * 100);
  fmt::print("  {:12} {:24} {:24} {}\n", "", "whole step", "those kernels alone",
             "with their time set equal");
  for (const Level& level : std::span(levels).subspan(1)) {
    const auto whole = [&](int i) { return level.seconds[i] / plain.seconds[i] + idle_share; };
    const auto heavy = [&](int i) { return level.heavy[i] / plain.heavy[i]; };
    const auto evened = [&](int i) {
      return whole(i) - (level.heavy[i] - plain.heavy[i]) / plain.seconds[i];
    };
    fmt::print("  {:12}", level.name);
    for (const Median median :
         {median_over(rounds, whole), median_over(rounds, heavy), median_over(rounds, evened)}) {
      fmt::print(" {:.4f} ({:.4f}-{:.4f})  ", median.value, median.low, median.high);
    }
    fmt::print("\n");
  }
}

// One document fills every pack, so that attention is over all the tokens.
void write_data(const fs::path& path, int steps) {
  std::ofstream file(path);
  std::mt19937 engine(0);
  file << R"({"input_ids": [0)";
  for (int i = 0; i < tokens * (steps + 1); ++i) file << ',' << engine() % vocabulary;
  file << "]}\n";
}

void race(const fs::path& folder, int rounds, int threads) {
  Levels levels = {{{"none"}, {"events"}, {"fingerprint"}}};
  const int steps = (warm_up_rounds + rounds) * static_cast<int>(levels.size());
  write_data(folder / "data.jsonl", steps);
  const auto plan_with = [&](std::vector<std::string> flags) {
    flags.insert(flags.end(),
                 {"--quiet", "--model", MODEL, "--global-batch-size=1",
                  fmt::format("--seq-length={}", tokens), fmt::format("--steps={}", steps),
                  "--data-path=" + (folder / "data.jsonl").string()});
    return make_plan(parse_options(flags), std::nullopt, 0);
  };
  const auto device = kernels::make_cpu_device({.threads = threads});
  time_heavy_kernels(*device);
  for (Level& level : std::span(levels).subspan(1)) {
    const Plan traced = plan_with(
        {"--trace=" + (folder / level.name).string(), fmt::format("--level={}", level.name)});
    level.recorder = open_recorder(traced, "benchmark", *device);
  }

  Plan plan = plan_with({});
  Recorder in_use;
  Communicator communicator(plan.layout, 0, nullptr, in_use, plan.options.timeout_seconds, {});
  Context context({.layout = plan.layout}, *device, communicator, in_use);
  Switcher switcher(plan, levels, in_use);
  const double start = now();
  if (const Ending ending = train(context, plan, switcher); !ending.failure.empty()) {
    throw std::runtime_error(ending.failure);
  }
  print_figures(levels, rounds, drain_seconds() / 2 / (now() - start));
}

}  // namespace

int main(int count, char** arguments) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  // What is no number reads as 0.
  const auto argument = [&](int index, int usual) {
    return index < count ? static_cast<int>(std::strtol(arguments[index], nullptr, 10)) : usual;
  };
  const int rounds = argument(1, 40);
  const int threads = argument(2, CPU_COUNT(&cores));
  std::string folder = fs::temp_directory_path() / "rankscope-step-XXXXXX";
  int status = 0;
  try {
    if (rounds < 6 || threads < 1)
      throw std::runtime_error("usage: [ROUNDS, at least 6 [THREADS]]");
    if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot create " + folder);
    fmt::print(
        "traced step over untraced: bench/llama.json, fp32, {} tokens, {} threads\n"
        "  medians of {} rounds, with 95% intervals\n",
        tokens, threads, rounds);
    race(folder, rounds, threads);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    status = 1;
  }
  fs::remove_all(folder);
  return status;
}
