// A program of its own, because it replaces malloc.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/recorder/fixture.h"

namespace {
thread_local uint64_t allocations = 0;
}

// librankscope has its own operator new, which ends up here.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* memory, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

#pragma GCC visibility push(default)
void* malloc(size_t size) noexcept { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) noexcept {
  return ++allocations, __libc_calloc(count, size);
}
void* realloc(void* memory, size_t size) noexcept {
  return ++allocations, __libc_realloc(memory, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return ++allocations, __libc_memalign(alignment, size);
}
#pragma GCC visibility pop
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace rankscope::test {
namespace {

class HotPath : public RecorderTest {
 protected:
  HotPath() {
    options.ring_bytes = small_ring;
    options.steps = "0-";
    options.sites = "layers.*";
  }

  // Goes on until the ring has been full, so that dropping is covered too.
  void record_everything(const Recorder& recorder) const {
    const RankscopeWhere where = at(0, "layers.0");
    const auto launch = sized<RankscopeLaunch>();
    const auto completion = sized<RankscopeCompletion>();
    const auto decision = sized<RankscopeDecision>();
    const auto check = sized<RankscopeFailedCheck>();
    const auto death = sized<RankscopeDeath>();
    for (int i = 0; i < 1000 || rankscope_lost_records(recorder.get()) == 0; ++i) {
      const Scope scope(recorder, where, "op");
      const Scope call(recorder, where, sized<RankscopeCollective>());
      const RankscopeId id = rankscope_launch(recorder.get(), &where, &launch);
      rankscope_complete(recorder.get(), &where, id, &completion);
      rankscope_decision(recorder.get(), &where, &decision);
      record_vector(recorder, where, floats_, RANKSCOPE_DTYPE_F32,
                    RANKSCOPE_TENSOR_ROW_PROJECTIONS);
      record_vector(recorder, where, integers_, RANKSCOPE_DTYPE_I32);
      rankscope_failed_check(recorder.get(), &where, &check);
      rankscope_metric(recorder.get(), &where, "loss", 1);
      rankscope_death(recorder.get(), &where, &death);
    }
  }

 private:
  std::vector<float> floats_ = std::vector<float>(100, 1);
  std::vector<int32_t> integers_ = std::vector<int32_t>(100, 1);
};

// From now on this thread may only read the clock, which some hosts do in the kernel, and exit.
bool forbid_system_calls() {
  std::array<sock_filter, 5> rules = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_F(HotPath, AllocatesNothing) {
  const Recorder recorder = open();
  const uint64_t before_first = allocations;
  count(recorder, 0, 1);
  const uint64_t before = allocations;
  ASSERT_GT(before, before_first) << "the library's allocations are not being counted";
  record_everything(recorder);
  EXPECT_EQ(allocations, before);
}

TEST_F(HotPath, MakesNoSystemCall) {
  constexpr int unavailable = 77;
  const auto run = [&](bool flush) {
    return Child([&] {
             const Recorder recorder = open();
             count(recorder, 0, 1);
             if (!forbid_system_calls()) _exit(unavailable);
             record_everything(recorder);
             if (flush) rankscope_flush(recorder.get());
             _exit(0);
           })
        .wait();
  };
  const Child::End end = run(false);
  if (end.exit_code == unavailable) GTEST_SKIP() << "this kernel has no seccomp filters";
  EXPECT_EQ(end.exit_code, 0);
  EXPECT_EQ(run(true).signal, SIGSYS) << "system calls are not being caught";
}

}  // namespace
}  // namespace rankscope::test
