// Finds ranks that their peers wait for, from whole steps. Unlike a comparison of single calls,
// this needs no equal work, and so cannot show that a device is slow.
#pragma once

#include <map>
#include <vector>

#include "viewer/profile/calls.h"
#include "viewer/profile/timing.h"

namespace rankscope::profile {

class Laggards {
 public:
  enum class Basis : uint8_t {
    device,
    all_cpu_work,  // as in an imported trace
    some_cpu_work  // as in a recorded job, whose data loading is known and may be shorter
  };

  void add(const std::vector<RankTiming>& timings, const Cluster& cluster);

  // Ranks that spend longer on no work at all, as in a data loader.
  [[nodiscard]] std::optional<analysis::Finding> late(const Cluster& cluster, Basis basis) const;
  // Ranks whose GPUs compute for longer, but for those that are `explained` already.
  [[nodiscard]] std::optional<analysis::Finding> busy(const Cluster& cluster,
                                                      const analysis::Ranks& explained) const;
  // Some rank waits much longer than another of its stage, for whatever reason.
  [[nodiscard]] bool waits_differ(Basis basis) const;

 private:
  // A way to spend time.
  struct Use {
    double seconds = 0;
    int64_t long_steps = 0;  // in which it took much longer than on the peers
  };

  // Sums over the steps.
  struct Rank {
    int64_t number = 0;
    int64_t stage = 0;
    Use compute;
    Use unused;
    Use loading;
    double waiting = 0;
    double beside_waiting = 0;
    bool has_graph = false;
    DeviceUse device;
  };

  // Means over the steps.
  struct Lag {
    const Rank* rank = nullptr;
    double seconds = 0;
    double peer_seconds = 0;
    double lost_seconds = 0;
    int64_t long_steps = 0;  // a count, and no mean
  };

  using Ranks = std::map<int64_t, Rank>;
  using Peers = std::vector<const Rank*>;

  static std::vector<Peers> peer_groups(const Ranks& ranks, Use Rank::* use);
  static const Rank* lower_quartile(Peers peers, Use Rank::* use);
  // The costliest first.
  [[nodiscard]] std::vector<Lag> lags(Use Rank::* use, double least_seconds,
                                      double least_share_of_steps) const;
  [[nodiscard]] double least_lag(Basis basis) const;

  Ranks ranks_;
  int64_t steps_ = 0;
  double seconds_ = 0;
};

}  // namespace rankscope::profile
