// Gives rows the token keys that their rank could not know, and rebuilds their fingerprints.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "viewer/model/step.h"

namespace rankscope::analysis {

// Its ranks numbered samples by counting them, so a number means nothing in another run.
bool counts_samples(const Run& run);

// Calls `edit(piece, tensor)` for each tensor record.
template <typename Edit>
void edit_tensors(Step& step, const Edit& edit) {
  for (RankStep& rank_step : step.rank_steps) {
    for (Record& record : rank_step.records_to_edit()) {
      if (record.has_tensor()) edit(Event{&rank_step, &record}, *record.mutable_tensor());
    }
  }
}

// Gives each local row a new key; -1 makes it padding. The sketch, row profile and hash are rebuilt
// from the row projections, so they compare only with others rebuilt in this way. `positions` is
// the length of a sample. False if the tensor lacks projections, and is left as it was.
bool rekey(trace::Tensor& tensor, std::span<const int64_t> keys, uint64_t positions,
           const trace::SketchParameters& sketch);

// Its sketch was rebuilt from the row projections, which hold one number a row.
bool is_rekeyed(const trace::Tensor& tensor);

// Follows tokens from the routers' choices to the rows of experts, on any rank. The copy in such a
// row's key is its expert plus 1. docs/trace-format.md says what the writer records for this.
class Routes {
 public:
  // Keeps no reference to the step.
  explicit Routes(const Step& step);

  struct Rows {
    std::string router;  // its site
    std::vector<int64_t> keys;
    uint64_t positions = 0;
  };
  // Nothing unless the tensor is an expert's, and has as many rows as were routed to it.
  [[nodiscard]] std::optional<Rows> rows_of(const Event& piece) const;

  // False if the router was recorded, and did not send that token to that expert.
  [[nodiscard]] bool may_hold(const std::string& router, int64_t key) const;

 private:
  struct Choices {
    std::map<int64_t, std::vector<int64_t>> by_expert;
    uint64_t positions = 0;
  };
  struct Router {
    std::map<std::pair<int64_t, int32_t>, Choices> by_rank_and_microbatch;
    std::vector<int64_t> keys;  // ascending
  };
  std::map<std::string, Router> routers_;
};

// `layers.3.mlp.` for `layers.3.mlp.router`: what the sites of a router's experts start with.
std::string_view prefix_of_siblings(std::string_view site);

}  // namespace rankscope::analysis
