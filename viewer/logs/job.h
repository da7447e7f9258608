// What the sightings say together: the job's settings, and which global rank each process is.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "viewer/logs/log.h"

namespace rankscope::logs {

using Sightings = std::vector<const Sighting*>;

class LoggedJob {
 public:
  explicit LoggedJob(const Log& scanned);

  [[nodiscard]] const Sightings& of(std::string_view rule) const;
  [[nodiscard]] Sightings with_role(Role first, Role last) const;
  [[nodiscard]] bool saw(std::string_view rule) const { return !of(rule).empty(); }

  // By Megatron's name, with underscores. Of several values, the largest.
  [[nodiscard]] std::optional<int64_t> setting(std::string_view key) const;
  [[nodiscard]] std::string text_setting(std::string_view key) const;
  [[nodiscard]] std::optional<int64_t> world_size() const { return world_size_; }
  [[nodiscard]] std::optional<int64_t> vocabulary() const;
  [[nodiscard]] bool several_nodes() const;

  // Nothing unless the log ties the process to a global rank.
  [[nodiscard]] std::optional<int64_t> rank_of(const Sighting& sighting) const;
  [[nodiscard]] analysis::Ranks ranks_of(const Sightings& sightings) const;
  // All ranks of the launcher that printed this, if they can be told.
  [[nodiscard]] analysis::Ranks neighbours_of(const Sighting& sighting) const;
  // "ranks 2, 5", or else "local rank 5" or "process 812"; empty if nothing is known.
  [[nodiscard]] std::string who(const Sightings& sightings) const;

  // It reached its last step, or says that it did.
  [[nodiscard]] bool finished() const;
  // The job went on after it, so the program caught it.
  [[nodiscard]] bool survived(const Sighting& sighting) const;

  // "train.log:120: TEXT".
  [[nodiscard]] std::string cite(const Quote& quote) const;
  // Fills a text of a Rule.
  [[nodiscard]] std::string fill(std::string_view text, const Sighting* sighting = nullptr) const;

  const Log& log;

 private:
  // One launcher's processes, as far as files and prefixes keep them apart.
  struct Node {
    std::set<int64_t> first_ranks;
    std::set<int64_t> ranks;
    std::set<int64_t> pids;
    int64_t failures = 0;
    int64_t highest_local = -1;
  };
  using NodeKey = std::tuple<size_t, int32_t, uint32_t>;
  static NodeKey key_of(const Sighting& sighting);

  void read_settings();
  void read_processes();
  [[nodiscard]] int64_t size_of(const Node& node) const;
  [[nodiscard]] std::optional<int64_t> first_rank_of(const Sighting& sighting) const;
  [[nodiscard]] std::string command(std::string_view name) const;

  std::map<std::string_view, Sightings> by_rule_;
  std::map<std::string, int64_t, std::less<>> settings_;
  std::optional<int64_t> world_size_;
  std::map<NodeKey, Node> nodes_;
  std::multimap<int32_t, const Sighting*> by_pid_;  // those that also give a rank or a local rank
  bool tasks_are_ranks_ = true;
  bool process_ended_ = false;  // of a signal, an exit code or an uncaught exception
};

}  // namespace rankscope::logs
