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
  grow,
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
  bad_sample,
  replay_data,
  // In what an operation is told to compute.
  merge_sequences,
  local_positions,
  wrong_buffer,
  collapse_router,
  local_mean,
  wipe_accumulation,
  no_gradient,
  // In the optimizer.
  omit_from_norm,
  no_update,
  inf_state,
  round_update,
  keep_gradients,
  scale_lr,
  reset_schedule,
  no_clip,
  lose_state,
  // In the weights that a run starts from.
  equal_shards,
  untie,
};

struct Injection {
  Fault fault = Fault::nan;
  std::string site;
  Phase phase = Phase::forward;
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  int64_t from = 0;             // no step before it
  std::optional<int64_t> pass;  // 0 for the first forward pass, 1 for the recomputation
  double value = 0;

  [[nodiscard]] int64_t first_step() const { return step.value_or(from); }
  [[nodiscard]] bool fires(int at_rank, int64_t at_step, Phase at_phase, std::string_view at_site,
                           int64_t at_pass = 0) const;
};

struct Site {
  static constexpr int every_stage = -1;
  // What each rank of a TP group holds of them.
  enum class Weights : uint8_t { none, whole, split };

  std::string name;
  int stage = every_stage;
  Weights weights = Weights::none;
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
  int64_t micro_batch_size = 1;
  bool clipped = false;
  bool scheduled = false;     // the learning rate changes
  bool free_routing = false;  // routers have a choice to make
  bool weights_like = false;
};

// Parses KIND@SITE[,rank=R][,step=S|from=S][,phase=P][,pass=N][,value=V]. Throws InputError, also
// for a fault that could never fire.
Injection parse_injection(std::string_view text, const InjectionTargets& targets);

}  // namespace rankscope::runtime
