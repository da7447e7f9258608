#include "runtime/comm/transport.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>

namespace rankscope::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// How long a transfer may still take once another rank has failed. Ranks that are about to meet the
// same failure reach it in that time, so the trace does not depend on who was first.
constexpr auto grace_period = 1s;

// Polling is quickest for short waits. Sleeping leaves the core to the rank being waited for.
void back_off(int polls) {
  if (polls < 100) {
    sched_yield();
  } else {
    std::this_thread::sleep_for(polls < 2000 ? 50us : 1ms);
  }
}

}  // namespace

TransferResult wait_for_transfers(const Transport& transport, double timeout_seconds,
                                  const std::function<std::optional<TransferResult>()>& poll) {
  const auto start = Clock::now();
  std::optional<Clock::time_point> failure_seen;
  for (int polls = 0;; polls = std::min(polls + 1, INT_MAX - 1)) {
    if (const std::optional<TransferResult> result = poll()) return *result;
    const auto now = Clock::now();
    if (std::chrono::duration<double>(now - start).count() > timeout_seconds) {
      return TransferResult::timed_out;
    }
    if (!failure_seen && now - start > 10ms && transport.peer_has_failed()) failure_seen = now;
    if (failure_seen && now - *failure_seen > grace_period) return TransferResult::peer_failed;
    back_off(polls);
  }
}

}  // namespace rankscope::runtime
