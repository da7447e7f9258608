// Planted faults, as --inject describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

// The values are those of the trace format and the C ABI.
enum class Phase : uint8_t { none, data, forward, backward, optimizer };

const char* name_of(Phase phase);

enum class Fault : uint8_t { nan, inf, scale };

struct Injection {
  Fault fault = Fault::nan;
  std::string site;
  Phase phase = Phase::forward;
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  double value = 0;

  [[nodiscard]] bool fires(int at_rank, int64_t at_step, Phase at_phase,
                           std::string_view at_site) const;
};

struct Site {
  static constexpr int every_stage = -1;
  std::string name;
  int stage = every_stage;
};

// What a run will execute.
struct InjectionTargets {
  std::span<const Site> sites;
  Layout layout;
  int64_t first_step = 0;
  int64_t end_step = 0;
};

// Parses KIND@SITE[,rank=R][,step=S][,phase=P][,value=V]. Throws InputError, also for a fault that
// could never fire.
Injection parse_injection(std::string_view text, const InjectionTargets& targets);

}  // namespace rankscope::runtime
