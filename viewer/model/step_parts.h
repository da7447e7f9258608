// An evaluation loop lies within one step, and may have any length. Such a step is read in parts.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "formats/trace/record_head.h"
#include "viewer/model/chunk_index.h"
#include "viewer/model/run.h"

namespace rankscope::analysis {

// Each part is the step with only some of its evaluation passes, so that whatever holds for a step
// holds for a part. All have the training itself, the first pass with an anomaly, and the passes in
// which a failed run ended. A collective is in the same part on all its members.
class StepParts {
 public:
  // The step as one part, however large it is.
  explicit StepParts(int64_t step) : step_(step) {}
  // Divides the step alike in all these runs, if it is long in any. They must outlive this.
  // `earlier` is of another step of these runs, and spares it indexing their chunks again.
  StepParts(const std::vector<const Run*>& runs, int64_t step, const StepParts* earlier = nullptr);

  // In place of a part's number: the training alone.
  static constexpr size_t training = SIZE_MAX;

  [[nodiscard]] int64_t step() const { return step_; }
  [[nodiscard]] size_t count() const { return count_; }

  // Those that may hold records of the step, which is not -1.
  [[nodiscard]] std::vector<size_t> chunks_of(const trace::Process& process) const {
    return chunks_of(process, step_);
  }

  // For a step of several parts: visits one process's records of a part, in no particular order.
  void read(const Run& run, size_t process, size_t part, const trace::EncodedVisitor& visit) const;

 private:
  // Of microbatch numbers or of ids, with both ends.
  template <typename Number>
  struct Range {
    Number first = std::numeric_limits<Number>::max();
    Number last = std::numeric_limits<Number>::min();

    void add(Number number) { *this = {std::min(first, number), std::max(last, number)}; }
    [[nodiscard]] bool overlaps(Range other) const {
      return std::max(first, other.first) <= std::min(last, other.last);
    }
  };
  using Passes = Range<int64_t>;
  using Ids = Range<uint64_t>;

  // The calls that are numbered together: sender or first member, receiver, and group.
  using Channel = std::tuple<int64_t, std::optional<int64_t>, std::string>;
  // From each sequence number on, the pass that the channel's first rank was in.
  using Schedule = std::vector<std::pair<uint64_t, int64_t>>;
  using Schedules = std::map<Channel, Schedule>;

  struct Chunk {
    size_t number = 0;
    int64_t pass_before = 0;
    Passes passes;
    Ids begins;
    Ids ends;
    std::map<Channel, Ids> sequences;
  };
  struct ProcessIndex;

  using ChunkIndices = std::map<const trace::Process*, ChunkIndex>;

  [[nodiscard]] std::vector<size_t> chunks_of(const trace::Process& process, int64_t step) const;
  [[nodiscard]] bool may_be_long(const Run& run) const;
  [[nodiscard]] ProcessIndex index_of(const Run& run, size_t process) const;
  void keep_index(const Run& run, std::vector<ProcessIndex> indices);

  int64_t step_;
  std::shared_ptr<const ChunkIndices> chunk_indices_;
  size_t count_ = 1;
  int64_t training_passes_ = 0;
  int64_t passes_in_part_ = 0;
  std::vector<Passes> in_every_part_;
  std::map<const trace::Process*, std::vector<Chunk>> chunks_;
  std::map<const Run*, Schedules> schedules_;
};

}  // namespace rankscope::analysis
