// Which rank is where, and whom it talks to. The order of ranks is Megatron's: tp-cp-dp-pp.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/options.h"

namespace rankscope::runtime {

// A group varies the coordinates in its name and fixes the others.
enum class Group : uint8_t {
  self,
  world,
  tp,
  cp,
  dp,
  pp,
  tp_cp,
  dp_cp,
  tp_dp_cp,
  tp_pp,
  ep,
  edp,
  // `dp_cp` on the first and the last stage: everyone who holds one shard of a tied embedding.
  embedding_dp_cp,
};
inline constexpr size_t group_count = static_cast<size_t>(Group::embedding_dp_cp) + 1;

// As the trace spells it: `dp-cp`.
const char* name_of(Group group);

struct Coordinates {
  int tp = 0;
  int cp = 0;
  int dp = 0;
  int pp = 0;
  // Each stage's ranks, folded a second way for the experts.
  int ep = 0;
  int edp = 0;
};

struct Layout {
  int tp = 1;
  int cp = 1;
  int dp = 1;
  int pp = 1;
  int ep = 1;
  bool sequence_parallel = false;
  CpComm cp_comm = CpComm::ring;

  // `world_size` is the launcher's, if there is one. Throws InputError.
  static Layout resolve(const LayoutOptions& options, std::optional<int> world_size);

  [[nodiscard]] int stage_size() const { return tp * cp * dp; }
  [[nodiscard]] int world_size() const { return stage_size() * pp; }
  [[nodiscard]] Coordinates coordinates(int rank) const;

  // In rising order. A rank that belongs to no group of this kind is alone in its own.
  [[nodiscard]] std::vector<int> members(Group group, int rank) const;

  // For people: "4 ranks (tp 2, cp 2)".
  [[nodiscard]] std::string describe() const;
};

// Part `index` of `total` things, cut into `parts` runs whose lengths differ by at most one.
struct Share {
  int64_t start = 0;
  int64_t length = 0;
};
Share share_of(int64_t total, int parts, int index);

}  // namespace rankscope::runtime
