// What all panes share: one selection and one replay cursor. Plain data, with no window behind it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "viewer/findings/report.h"
#include "viewer/gui/data/timeline/moments.h"

namespace rankscope::gui {

using timeline::Health;
using timeline::RankState;
using timeline::Stride;

// The runs of a diff. With one trace open, both mean that trace.
enum class Side { a, b };

// Any part may be unset: a finding often names a place and no record.
struct Selection {
  std::optional<int64_t> rank;
  analysis::Place place;
  uint64_t record = 0;            // the id of a scope, collective, tensor or launch of `rank`
  std::optional<size_t> finding;  // in the session's report, while it is what is selected
};

// The moment that every pane shows.
struct Cursor {
  int64_t step = -1;
  double fraction = 0;  // of the step's duration
  double seconds = 0;   // since the step began
  bool operator==(const Cursor&) const = default;
};

struct Move {
  Stride stride = Stride::operation;
  bool forward = true;
};

enum class Tab { inspector, diff, launches, backends, profile, plots, rerun };

struct State {
  Side side = Side::b;  // the run that the selection, the cursor and the ranks refer to
  Selection selection;
  uint64_t revision = 0;  // rises with every new selection
  Cursor cursor;
  std::vector<RankState> ranks;  // at the cursor, by global rank
  bool playing = false;
  Tab tab = Tab::inspector;
  std::optional<size_t> open_finding;   // the last one selected, whatever is selected since
  bool rerun = false;                   // asks the re-run pane to replay the selection
  std::optional<int64_t> compare_with;  // asks for a diff of the selected rank and this one

  // Requests, which the timeline carries out once it has the records, and then clears. It stops
  // `playing` when a move runs into either end of the run.
  bool locate = false;         // bring the cursor to the selection, and both into view
  std::optional<Cursor> seek;  // bring the cursor to this step and fraction; select what runs there
  std::vector<Move> moves;     // oldest first; each selects the operation that it lands on

  // Selects, and asks for the cursor to follow.
  void select(Selection next);
  // The same in run B, which findings and diffs are about.
  void select_in_b(Selection next);
  // Selects something that the caller has already put the cursor on.
  void select_here(Selection next);
  // Both pause the replay.
  void move(Move by);
  void go_to(Cursor at);
  // Looks at another rank at the same moment.
  void select_rank(int64_t rank);
  // Selects the finding's place on the first rank at fault, or else on the first victim, and
  // turns to the tab that holds its evidence.
  void select_finding(const analysis::Report& report, size_t index);
  // The next or the previous one, going round.
  void select_other_finding(const analysis::Report& report, bool forward);

  [[nodiscard]] bool has_requests() const { return locate || seek || !moves.empty(); }
};

std::string_view name_of(Health health);
std::string_view name_of(Tab tab);

}  // namespace rankscope::gui
