// One attempt of a run on one clock, read lazily and within a memory budget.
#pragma once

#include <functional>
#include <memory>

#include "viewer/gui/data/timeline/moments.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::timeline {

class Store;

struct Options {
  std::optional<uint32_t> attempt;  // the last, unless given
  size_t detail_bytes = size_t{256} << 20;
  size_t overview_bytes = size_t{128} << 20;
  // Called from any thread whenever there is more to draw.
  std::function<void()> on_change;
};

struct Status {
  double read = 0;  // the share of the trace
  bool busy = false;
  bool behind = false;  // something that was asked for is not there yet
  size_t detail_bytes = 0;
  std::string error;  // why reading stopped, if it did
};

// Opening reads only chunk summaries. A background thread then reads the steps, those asked for
// first. Every method may be called from any thread.
class Model {
 public:
  // To follow a trace that is being written, open it again and pass the model so far as `earlier`:
  // its finished steps are not read again, and times keep their meaning.
  explicit Model(std::shared_ptr<const trace::Reader> reader, Options options = {},
                 const Model* earlier = nullptr);
  ~Model();

  // These never wait, and suit every frame. Until a step has been read, they answer for it from the
  // summaries.

  [[nodiscard]] uint32_t attempt() const;
  [[nodiscard]] int64_t world_size() const;
  // The lowest rank that left a trace, and the one after the highest.
  [[nodiscard]] std::pair<int64_t, int64_t> recorded_ranks() const;
  [[nodiscard]] Interval range() const;
  // Ascending; empty for a trace without steps.
  [[nodiscard]] std::shared_ptr<const std::vector<StepTime>> steps() const;
  // The latest step that has begun, or else the first.
  [[nodiscard]] std::optional<StepTime> step_at(Time time) const;
  [[nodiscard]] std::optional<StepTime> find_step(int64_t step) const;
  [[nodiscard]] std::optional<Time> death_of(int64_t rank) const;
  // By rank. A rank is non-finite from its first NaN or Inf to the end of that step.
  [[nodiscard]] std::vector<RankState> states_at(Time time) const;
  [[nodiscard]] Status status() const;
  // Rises whenever an answer may have changed.
  [[nodiscard]] uint64_t revision() const;

  // These may first have to read a step of every rank.

  // The item with that id; or else the place's tensor, its operation or its step. Marked items go
  // before others, and of several ranks the first to get there.
  [[nodiscard]] std::optional<Item> locate(const Target& target) const;
  // The rank's operation that last began, or else its first.
  [[nodiscard]] std::optional<Item> operation_at(int64_t rank, Time time) const;
  // The rank's next or previous operation, or the first one of the next or previous microbatch or
  // step. A microbatch's forward and backward pass count apart.
  [[nodiscard]] std::optional<Item> advance(Position from, Stride stride, bool forward) const;
  // The first item of these ranks whose mark lies in that time.
  [[nodiscard]] std::optional<Item> first_marked(int64_t first_rank, int64_t ranks,
                                                 Interval time) const;
  // The calls of all members of a collective, by rank.
  [[nodiscard]] std::vector<Item> members_of(const Item& collective) const;
  // The rank's nearest item whose site or name holds the text, in any case; or another rank's, in
  // steps where this one has none. "nan" also finds non-finite tensors. Goes round at the ends.
  [[nodiscard]] std::optional<Item> search(std::string_view text, Position from, bool forward,
                                           const std::function<bool()>& cancelled = {}) const;
  // Returns once the whole trace has been read, and all that was asked for is there.
  void wait() const;

  // For picture.h.
  [[nodiscard]] Store& store() const { return *store_; }

 private:
  std::unique_ptr<Store> store_;
};

}  // namespace rankscope::timeline
