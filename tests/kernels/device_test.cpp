#include "kernels/core/device.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/norm.h"
#include "kernels/ops/rope.h"
#include "tests/kernels/harness.h"

namespace rankscope::kernels {
namespace {

using Floats = std::vector<float>;

TEST(Tensor, ViewsShareMemoryAndKeepItAlive) {
  const auto device = make_cpu_device();
  Tensor whole = from_floats(*device, DType::bf16, 3, 3, Floats{1, 2, 3, 4, 5, 6, 7, 8, 9});
  Tensor corner = whole.slice_rows(1, 2).slice_columns(1, 2);
  device->fill(whole.reshape(1, 9).slice_columns(8, 1), -0.5);
  whole = Tensor();
  EXPECT_EQ(to_floats(corner), (Floats{5, 6, 8, -0.5}));
  EXPECT_EQ(device->live_bytes(), 18);
  corner = Tensor();
  EXPECT_EQ(device->live_bytes(), 0);
  EXPECT_EQ(device->peak_bytes(), 18);
}

// The pages are never touched, but for one row.
TEST(Tensor, OffsetsPassThirtyTwoBits) {
  const auto device = make_cpu_device();
  Tensor huge;
  try {
    huge = device->allocate(DType::bf16, 3, (int64_t{1} << 30) + 8);
  } catch (const OutOfMemory& error) {
    GTEST_SKIP() << error.what();
  }
  const Tensor column = huge.slice_columns(1, 1);
  EXPECT_EQ(
      static_cast<char*>(column.slice_rows(2, 1).address()) - static_cast<char*>(huge.address()),
      (int64_t{1} << 32) + 34);
  device->copy(from_floats(*device, DType::bf16, 3, 1, Floats{1, 2, 3}), column);
  scale(column, 2, column);
  EXPECT_EQ(to_floats(column.slice_rows(2, 1)), Floats{6});
}

TEST(Device, ErrorsNameTheOperationAndTheShape) {
  const auto device = make_cpu_device();
  const Tensor x = device->zeros(DType::f32, 4, 6);
  const Tensor ints = device->zeros(DType::i32, 4, 6);
  EXPECT_EQ(error_of([&] { linear(x, x.slice_columns(0, 5), Tensor(), x); }),
            "linear: weight is fp32[4, 5] with row stride 6, but must be [4, 6]");
  EXPECT_EQ(error_of([&] { add(x, ints, x); }),
            "add: b is int32[4, 6], but must be fp32, bf16 or fp16");
  EXPECT_EQ(error_of([&] { cast(x, Tensor()); }), "cast: y is missing");
  EXPECT_EQ(error_of([&] { rms_norm(x, x.slice_columns(0, 1), 0, x); }),
            "rms_norm: weight is fp32[4, 1] with row stride 6, but must be contiguous");
  EXPECT_EQ(error_of([&] { (void)x.slice_rows(3, 2); }),
            "slice_rows: 2 rows from row 3 are not in fp32[4, 6]");
  EXPECT_EQ(error_of([&] { (void)x.reshape(5, 5); }),
            "reshape: fp32[4, 6] cannot be viewed as [5, 5]");
  EXPECT_EQ(error_of([&] { device->upload(std::vector<std::byte>(3), x); }),
            "upload: fp32[4, 6] has 96 bytes, but the host's buffer has 3");
  EXPECT_EQ(error_of([&] { device->fill(ints, 1e10); }), "fill: 10000000000 does not fit int32");
  EXPECT_EQ(error_of([&] { (void)device->allocate(DType::f32, int64_t{1} << 62, 2); }),
            "allocate: no tensor can be fp32[4611686018427387904, 2]");
  const auto other = make_cpu_device();
  EXPECT_EQ(error_of([&] { cast(x, other->zeros(DType::f32, 4, 6)); }),
            "cast: y is on another device than the other arguments");
  EXPECT_THROW(make_cpu_device({.simd = "MMX"}), KernelError);
  EXPECT_THROW(make_cpu_device({.threads = 0}), KernelError);
}

TEST(Device, SurvivesRunningOutOfMemory) {
  const auto device = make_cpu_device();
  EXPECT_THROW((void)device->allocate(DType::u8, 1, int64_t{1} << 60), OutOfMemory);
  EXPECT_EQ(device->live_bytes(), 0);
  EXPECT_EQ(to_floats(device->zeros(DType::f16, 1, 2)), (Floats{0, 0}));
}

TEST(Device, PoisonCoversReusedMemory) {
  const auto device = make_cpu_device({.poison = true});
  (void)device->zeros(DType::f16, 1, 1);
  EXPECT_TRUE(std::isnan(to_floats(device->allocate(DType::f16, 1, 1))[0]));
}

TEST(Device, ARepeatedStepTakesNoPageFaults) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan takes page faults of its own";
#endif
  const auto device = make_cpu_device();
  const auto faults_of_step = [&](int64_t rows) {
    rusage before{}, after{};
    getrusage(RUSAGE_THREAD, &before);
    // Above the size at which glibc always unmaps what is freed.
    const Tensor x = device->zeros(DType::f32, rows, 1024);
    add(x, x, device->allocate(DType::f32, rows, 1024));
    getrusage(RUSAGE_THREAD, &after);
    return after.ru_minflt - before.ru_minflt;
  };
  EXPECT_GT(faults_of_step(10000), 30);
  EXPECT_LT(faults_of_step(9900), 5);
}

TEST(ThreadPool, RunsEachTaskOnceAndSharesNoSlot) {
  cpu::ThreadPool pool(4);
  for (int run = 0; run < 2000; ++run) {
    const int tasks = run % 9;
    std::vector<int> runs(tasks);
    std::vector<std::atomic<int>> users(std::min(tasks, 4));
    std::atomic<int> clashes = 0;
    pool.run(tasks, [&](int64_t task, int slot) {
      if (++users.at(slot) != 1) ++clashes;
      ++runs[task];
      std::this_thread::yield();
      --users[slot];
    });
    ASSERT_EQ(runs, std::vector(tasks, 1));
    ASSERT_EQ(clashes, 0);
  }
}

TEST(Launch, TheValidatorNamesEveryOffendingDimension) {
  const Target hopper = *find_target("sm_90");
  EXPECT_EQ(launch_error({"k", {0x7fffffff, 65535, 1}, {32, 32, 1}, 227 * 1024}, hopper), "");
  EXPECT_EQ(launch_error({"k", {8, 0, 65536}, {1, 1, 65}}, hopper),
            "grid.y is 0, but must be at least 1; grid.z is 65536, but sm_90 allows 65535; "
            "block.z is 65, but sm_90 allows 64");
  EXPECT_EQ(launch_error({"k", {1, 1, 1}, {32, 33, 1}, 227 * 1024 + 1}, hopper),
            "the number of threads in a block is 1056, but sm_90 allows 1024; "
            "shared memory in bytes is 232449, but sm_90 allows 232448");
  EXPECT_FALSE(find_target("sm_91"));
}

// Keeps the plans, and stops an illegal one.
class Launches : public LaunchObserver {
 public:
  void on_launch(const LaunchPlan& plan, const Target& target, bool is_planned) override {
    (is_planned ? planned : run).push_back(plan);
    const std::string error = launch_error(plan, target);
    if (!error.empty()) throw KernelError(error);
  }

  std::vector<LaunchPlan> planned, run;
};

TEST(Launch, RopeHasTransformerEnginesGeometry) {
  const auto device = make_cpu_device();
  Launches launches;
  device->observe_launches(&launches, find_target("sm_90"));
  const Tensor table = rope_table(*device, Floats(4, 1), 100);
  const auto rotate = [&](int64_t heads, const std::vector<int32_t>& boundaries) {
    const Tensor x = device->zeros(DType::bf16, 6, heads * 8);
    return error_of([&] { rope(x, table, {boundaries, 2, 1, 8}, x); });
  };
  EXPECT_EQ(rotate(15, {0, 8, 12}), "no error");
  EXPECT_EQ(launches.planned.back().grid, (Dim3{100, 2, 1}));
  EXPECT_EQ(launches.planned.back().block, (Dim3{32, 4, 1}));
  EXPECT_EQ(launches.planned.back().shared_bytes, 64);
  EXPECT_EQ(rotate(16, {0, 12}), "no error");
  EXPECT_EQ(launches.planned.back().block, (Dim3{32, 8, 1}));

  EXPECT_EQ(rotate(2, {0}), "grid.y is 0, but must be at least 1");
  EXPECT_EQ(rotate(2, std::vector<int32_t>(65537)), "grid.y is 65536, but sm_90 allows 65535");
  EXPECT_EQ(launches.run.size(), 2);
}

TEST(Launch, TheCpuShowsItsTasksAndScratchWhateverTheThreads) {
  for (const int threads : {1, 3}) {
    const auto device = make_cpu_device({.threads = threads});
    Launches launches;
    device->observe_launches(&launches, cpu_target());
    const Tensor x = device->zeros(DType::bf16, 100, 1024);
    scale(x, 2, x);
    scale(x.slice_rows(0, 0), 2, x.slice_rows(0, 0));
    ASSERT_EQ(launches.run.size(), 1);
    EXPECT_EQ(launches.run[0].kernel, "scale");
    EXPECT_EQ(launches.run[0].grid, (Dim3{4, 1, 1}));
    EXPECT_EQ(launches.run[0].shared_bytes, 4096);
    EXPECT_TRUE(launches.planned.empty());
  }
}

TEST(Launch, AttentionIsLegalExactlyWhereItIsNotRefused) {
  const auto device = make_cpu_device();
  const std::vector<AttentionSegment> segments{{0, 3, 0, 3}};
  for (const Target& target : known_targets()) {
    for (const int64_t head_size : {8, 128, 256}) {
      Launches launches;
      device->observe_launches(&launches, target);
      const auto rows = [&](int64_t columns) { return device->zeros(DType::f32, 3, columns); };
      const Tensor x = rows(head_size);
      const std::string error = error_of([&] {
        attention_backward(x, x, x, x, rows(1), x, {segments, head_size, 1},
                           {rows(head_size), rows(head_size), rows(head_size)}, Write::overwrite);
      });
      const auto refusals =
          attention_refusals(AttentionBackend::flash, {DType::f32, 1, 1, head_size, 3}, target);
      EXPECT_EQ(error == "no error", refusals.empty()) << target.name << ": " << error;
    }
  }
}

}  // namespace
}  // namespace rankscope::kernels
