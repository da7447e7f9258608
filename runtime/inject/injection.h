// Planted faults, as --inject describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "formats/base/codes.h"
#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

// The values are those of the trace format and the C ABI.
enum class Phase : uint8_t { none, data, forward, backward, optimizer };

inline const char* name_of(Phase phase) { return phase_name(static_cast<int>(phase)); }

enum class Fault : uint8_t {
  // In an operation's outputs.
  nan,
  inf,
  scale,
  bitflip,
  swap_rows,
  garbage,
  nan_padding,
  unwritten,
  // As an operation begins.
  bad_grid,
  segv,
  kill,
  hang,
  delay,
  oom,
  leak,
  // In a site's collectives.
  skip_collective,
  double_collective,
  short_collective,
  // In the data.
  local_boundaries,
  same_data,
  other_data,
  shift_labels,
  // In what an operation is told to compute.
  merge_sequences,
  local_positions,
  local_mean,
  wipe_accumulation,
  omit_from_norm,
};

struct Injection {
  Fault fault = Fault::nan;
  std::string site;
  Phase phase = Phase::forward;
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  std::optional<int64_t> pass;  // 0 for the first forward pass, 1 for the recomputation
  double value = 0;

  [[nodiscard]] bool fires(int at_rank, int64_t at_step, Phase at_phase, std::string_view at_site,
                           int64_t at_pass = 0) const;
};

struct Site {
  static constexpr int every_stage = -1;
  std::string name;
  int stage = every_stage;
  bool has_parameters = false;
  // Pipeline sends do not count. The first of these stands for the optimizer's phase too.
  bool forward_collective = false;
  bool backward_collective = false;
};

// What a run will execute.
struct InjectionTargets {
  std::span<const Site> sites;
  Layout layout;
  int64_t first_step = 0;
  int64_t end_step = 0;
  int64_t microbatches = 1;  // on each rank, in each step
  int element_bits = 32;
  bool recompute = false;
};

// Parses KIND@SITE[,rank=R][,step=S][,phase=P][,pass=N][,value=V]. Throws InputError, also for a
// fault that could never fire.
Injection parse_injection(std::string_view text, const InjectionTargets& targets);

}  // namespace rankscope::runtime
