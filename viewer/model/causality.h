// Orders a step's records across ranks by their collectives. Clocks play no part.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "viewer/model/step.h"

namespace rankscope::analysis {

inline CollectiveCall call_of(const Event& event, CallSource source = CallSource::recorder) {
  const trace::Collective& call = event.collective();
  return {.rank = event.rank(),
          .kind = call.kind(),
          .group = call.group(),
          .sequence = call.sequence(),
          .peer = call.peer(),
          .dtype = call.dtype(),
          .send_count = call.send_count(),
          .receive_count = call.receive_count(),
          .has_empty_split = std::ranges::count(call.receive_splits(), uint64_t{0}) > 0,
          .source = source};
}

inline std::optional<CollectiveKey> key_of(const Event& call) {
  return key_of(call_of(call), call.header());
}

// One collective, or a send with its receive, as the ranks that reached it recorded it.
struct Exchange {
  Ranks members;             // all that should take part
  std::vector<Event> calls;  // by rank

  [[nodiscard]] const trace::Collective& collective() const { return calls.front().collective(); }
  [[nodiscard]] Ranks absent() const { return without(members, ranks_of(calls)); }
};

class Causality {
 public:
  // The step must outlive this.
  explicit Causality(const Step& step);

  // In an order that every rank's own agrees with, where there is one. Their members include only
  // ranks that left a trace.
  [[nodiscard]] const std::vector<Exchange>& exchanges() const { return exchanges_; }
  // Null unless the record is a call in one of them.
  [[nodiscard]] const Exchange* exchange_of(const Event& call) const;

  // After the step's records took other sequence numbers: whether these pair the calls as before.
  [[nodiscard]] bool still_pairs_alike() const;

  // A logical clock: lower for a cause than for anything that it affected.
  [[nodiscard]] uint64_t time_of(const Event& event) const;

  // For each rank, its first collective or receive with another rank that some source had affected,
  // if there is one. All that follows that call is affected.
  [[nodiscard]] std::vector<Event> spread_from(const std::vector<Event>& sources) const;

 private:
  void match_calls();
  void number_exchanges();
  void run_clocks();

  const Step* step_;
  std::vector<Exchange> exchanges_;
  // By rank and record. An index into `exchanges_` plus 1, or 0 for none.
  std::vector<std::vector<uint32_t>> exchange_numbers_;
  std::vector<std::vector<uint64_t>> times_;
};

}  // namespace rankscope::analysis
