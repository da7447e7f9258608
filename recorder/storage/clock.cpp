#include "recorder/storage/clock.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <string_view>

#include "formats/base/descriptor.h"

namespace rankscope::recorder {
namespace {

// The rate is measured between two readings, and holds for a few times their distance.
constexpr uint64_t least_interval_ns = 10'000'000;
constexpr double valid_ns = 50e6;
// A reading that took longer was interrupted.
constexpr uint64_t most_reading_ticks = 400;
// The counter jumps when a machine is suspended or moved.
constexpr double most_rate_change = 1e-3;

// Then the kernel has found the counter steady, and the same on all cores.
bool kernel_uses_the_counter() {
  const Descriptor file(open("/sys/devices/system/clocksource/clocksource0/current_clocksource",
                             O_RDONLY | O_CLOEXEC));
  std::array<char, 8> name{};
  return read(file.get(), name.data(), name.size() - 1) > 0 &&
         std::string_view(name.data()) == "tsc\n";
}

}  // namespace

void QuickClock::tune() {
  // Not a static with an initialiser, whose lock a fork could copy while it is held.
  enum class Use { unknown, yes, no };
  static constinit std::atomic<Use> use = Use::unknown;
  if (use == Use::unknown) use = kernel_uses_the_counter() ? Use::yes : Use::no;
  uint64_t version = version_.load();
  if (use == Use::no || now_ns() < start_ns_ + least_interval_ns) return;

  const uint64_t before = ticks();
  const uint64_t time = now_ns();
  const uint64_t reading = ticks() - before;
  const uint64_t middle = before + reading / 2;
  if (reading > most_reading_ticks || version % 2 != 0 ||
      !version_.compare_exchange_strong(version, version + 1))
    return;

  const double rate = static_cast<double>(time - start_ns_.exchange(time)) /
                      static_cast<double>(middle - start_ticks_.exchange(middle));
  const bool plausible = rate > 0.01 && rate < 100;
  const double scale = plausible ? std::ldexp(rate, scale_bits) : 0;
  const auto earlier = static_cast<double>(scale_.exchange(static_cast<uint64_t>(scale)));
  const bool steady = std::abs(scale - earlier) < most_rate_change * scale;
  valid_ticks_ = steady ? static_cast<uint64_t>(valid_ns / rate) : 0;
  version_ = version + 2;
}

}  // namespace rankscope::recorder
