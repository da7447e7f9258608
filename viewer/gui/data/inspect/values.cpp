// A tensor's captured values as a grid, alone or beside another run's.
#include <fmt/format.h>

#include <algorithm>

#include "formats/base/terminal.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/both_steps.h"
#include "viewer/gui/data/inspect/measures.h"
#include "viewer/model/keys.h"
#include "viewer/model/whole_values.h"

namespace rankscope::inspect {
namespace {

using analysis::WholeTensor;
using analysis::WholeValues;

constexpr uint64_t most_elements = uint64_t{1} << 25;

// Tokens run across, as they do in the batch's strip and the diff's map.
Grid grid_of(WholeValues values, bool local) {
  const Ruler columns{.unit = values.columns == 1 ? ""
                              : local             ? "local column"
                                                  : "column",
                      .size = values.columns};
  Ruler rows{.unit = values.tokens             ? "sample:position"
                     : values.rows.size() == 1 ? ""
                                               : "row",
             .size = values.rows.size(),
             .keys = std::move(values.rows),
             .tokens = values.tokens};
  const bool across = rows.tokens || columns.size == 1;
  Grid grid{.x = columns,
            .y = std::move(rows),
            .column_major = across,
            .cells = std::move(values.values),
            .missing = std::move(values.missing)};
  if (across) std::swap(grid.x, grid.y);
  grid.measure();
  return grid;
}

bool has_values(const WholeTensor& tensor) {
  return std::ranges::any_of(tensor.shards, [](const analysis::Shard& shard) {
    return std::ranges::any_of(
        shard.copies, [](const analysis::Event& copy) { return copy.tensor().value_bytes() > 0; });
  });
}

std::string capture_flags(const Query& query) {
  std::string flags = "--level full";
  if (query.step >= 0) flags += fmt::format(" --trace-steps {}", query.step);
  if (!query.tensor.site.empty()) flags += " --trace-sites " + text::shell_word(query.tensor.site);
  return flags;
}

std::string name_piece(const analysis::Event& piece) {
  const int microbatch = piece.record->microbatch();
  return fmt::format("Rank {}'s piece{}", piece.rank(),
                     microbatch < 0 ? "" : fmt::format(" of microbatch {}", microbatch));
}

// Each side's tensor, and the records that it points into.
struct Sides {
  const analysis::Run run_a;
  const analysis::Run run_b;
  analysis::Step step_a;
  analysis::Step step_b;
  std::optional<BothSteps> both;
  WholeTensor a;
  WholeTensor b;
  bool every_rank = true;
  std::string_view problem;
};

constexpr std::string_view too_large = "This step is too large to read on every rank.";

// Samples that were only counted are matched by their content, which takes the whole step.
void load_aligned(const Query& query, int64_t shift, const Effort& effort, Sides& sides) {
  if (bytes_of(sides.run_a, query.step + shift, query.step + shift) +
          bytes_of(sides.run_b, query.step, query.step) >
      effort.bytes) {
    sides.problem = too_large;
    return;
  }
  const BothSteps& both = sides.both.emplace(sides.run_a, sides.run_b, query.step, shift);
  const WholeTensor* own = both.aligned.b->assembly.find(key_of(query.tensor));
  const WholeTensor* same = analysis::counterpart(both.aligned.a->assembly, key_of(query.tensor));
  if (own == nullptr || same == nullptr) return;
  if (!both.aligned.pairing.can_relate(*same, *own))
    sides.problem = "It is not known how its pieces fit together.";
  sides.a = *same;
  sides.b = *own;
}

void load_sides(const Pair& pair, const Query& query, const Effort& effort, Sides& sides) {
  const analysis::Run& run_a = sides.run_a;
  const analysis::Run& run_b = sides.run_b;
  const Slice own = slice_of(query.tensor, true);
  if (pair.ranks) {
    const auto [first, second] = *pair.ranks;
    sides.step_b =
        load_slice(run_b, processes_of(run_b, std::array{first, second}), query.step, own, effort);
    const WholeTensor both = only_tensor(sides.step_b);
    sides.a = shared_replicas(both, first, second);
    sides.b = shared_replicas(both, second, first);
    return;
  }
  if (analysis::counts_samples(run_a) || analysis::counts_samples(run_b)) {
    return load_aligned(query, pair.shift, effort, sides);
  }
  const auto read = [&](const analysis::Run& run, int64_t step, const Slice& slice) {
    const auto processes = affordable_processes(run, step, query.rank, effort.bytes);
    sides.every_rank &= processes.size() == run.processes().size();
    return load_slice(run, processes, step, slice, effort);
  };
  sides.step_b = read(run_b, query.step, own);
  sides.b = only_tensor(sides.step_b);
  const auto related =
      [&, source = analysis::source_name(query.tensor.name)](const trace::Record& record) {
        return record.has_tensor() && record.site() == query.tensor.site &&
               analysis::phase_of(record) == query.tensor.phase &&
               analysis::source_name(record.tensor().name()) == source;
      };
  sides.step_a = read(run_a, query.step + pair.shift, {.keep = related, .values = true});
  const analysis::Assembly reference(sides.step_a);
  if (const WholeTensor* same = analysis::counterpart(reference, key_of(query.tensor))) {
    sides.a = *same;
  }
}

}  // namespace

Values load_values(const Source& source, const Query& query, bool whole, const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  std::vector<size_t> processes = affordable_processes(run, query.step, query.rank, effort.bytes);
  const analysis::Step step =
      load_slice(run, processes, query.step, slice_of(query.tensor, true), effort);
  const WholeTensor tensor = only_tensor(step);
  if (!has_values(tensor)) {
    return {.problem = "The trace holds this tensor's fingerprint, and not its values.",
            .flags = capture_flags(query)};
  }
  const analysis::Event piece = nearest_piece(tensor, query);
  const analysis::ValueOptions options{most_elements, piece.rank()};
  Values result{.whole = whole && !tensor.is_local()};
  WholeValues values;
  if (result.whole) {
    values = analysis::whole_values(tensor, options);
    result.whole = values.problem.empty();
  }
  if (result.whole) {
    result.caption =
        fmt::format("Reassembled from {}.", analysis::counted(std::ssize(tensor.shards), "piece"));
    if (processes.size() < run.processes().size()) {
      result.caption += fmt::format(" Read from {} of {} ranks.", processes.size(),
                                    analysis::with_commas(std::ssize(run.processes())));
    }
    if (const auto missing = static_cast<int64_t>(values.missing_count()); missing > 0) {
      result.caption += fmt::format(" Missing: {}.", analysis::counted(missing, "element"));
    }
    if (statistics_of(tensor, query.rank).padding_non_finite > 0) {
      result.caption.insert(0, "Only Piece shows the NaN or Inf in the padding. ");
    }
    if (values.replicas_differ) {
      result.caption += fmt::format(" Replicas differ; rank {}'s is shown.", piece.rank());
    }
  } else {
    result.caption = name_piece(piece) + ".";
    if (!values.problem.empty())
      result.caption += " The whole is not shown: " + values.problem + ".";
    values = analysis::piece_values(piece, options);
  }
  if (!values.problem.empty() || values.values.empty()) {
    return {.problem = fmt::format("{} cannot be shown: {}.", name_piece(piece),
                                   values.problem.empty() ? "it is empty" : values.problem)};
  }
  effort.check();
  result.grid = std::make_shared<const Grid>(grid_of(std::move(values), !result.whole));
  result.histogram = histogram_of(*result.grid, 64);
  return result;
}

SideBySide load_side_by_side(const Pair& pair, const Query& query, const Effort& effort) {
  Sides sides{{*pair.a.reader, pair.a.attempt}, {*pair.b.reader, pair.b.attempt}};
  load_sides(pair, query, effort, sides);
  if (!sides.problem.empty()) return {.problem = std::string(sides.problem)};
  if (sides.a.shards.empty() || sides.b.shards.empty()) {
    return {.problem =
                fmt::format("{} {} in step {}.",
                            pair.ranks ? "The two ranks share no replica of" : "Only one run has",
                            query.tensor.title(), query.step)};
  }
  // A part of a sum, or of a profile, in one layout says nothing about a part in another.
  const bool comparable = sides.every_rank || sides.b.is_local();
  const analysis::ValueOptions options{most_elements / 2, query.rank};
  const auto values_of = [&](const WholeTensor& tensor) {
    return tensor.is_local() ? analysis::piece_values(nearest_piece(tensor, query), options)
                             : analysis::whole_values(tensor, options);
  };
  SideBySide result;
  Grid a;
  Grid b;
  WholeValues values_a = values_of(sides.a);
  WholeValues values_b = values_a.problem.empty() ? values_of(sides.b) : WholeValues();
  effort.check();
  result.from_values = !values_a.values.empty() && !values_b.values.empty();
  if (result.from_values) {
    a = grid_of(std::move(values_a), sides.a.is_local());
    b = grid_of(std::move(values_b), sides.b.is_local());
    result.caption = sides.b.is_local() ? name_piece(nearest_piece(sides.b, query)) + "."
                                        : "Every element, reassembled.";
    if (!comparable) result.caption += " Only some ranks were read.";
  } else {
    if (!has_values(sides.a) || !has_values(sides.b)) result.flags = capture_flags(query);
    const bool exact = has_projections(sides.a) && has_projections(sides.b);
    const Profile first = row_profile(sides.a, query, exact);
    const Profile second = row_profile(sides.b, query, exact);
    if (!comparable || !first.grid || !second.grid) {
      result.problem =
          comparable ? "This tensor has neither values nor a profile in both traces." : too_large;
      return result;
    }
    a = *first.grid;
    b = *second.grid;
    result.caption = second.caption;
  }
  std::optional<Grid> difference =
      sides.a.is_local() == sides.b.is_local() ? subtract(a, b) : std::nullopt;
  if (!difference) return {.problem = "The tensor has another shape in A than in B."};
  result.a = std::make_shared<const Grid>(std::move(a));
  result.b = std::make_shared<const Grid>(std::move(b));
  result.difference = std::make_shared<const Grid>(std::move(*difference));
  return result;
}

}  // namespace rankscope::inspect
