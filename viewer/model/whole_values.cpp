#include "viewer/model/whole_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "viewer/findings/phrases.h"
#include "viewer/model/sketch.h"

namespace rankscope::analysis {
namespace {

constexpr std::string_view not_captured = "its values were not captured";
constexpr std::string_view contradictory = "its pieces' placements contradict each other";

WholeValues none(std::string_view problem) { return {.problem = std::string(problem)}; }

WholeValues too_large(const ValueOptions& options) {
  return none(fmt::format("it has more than {}, which is the limit",
                          counted(static_cast<int64_t>(options.most_elements), "element")));
}

bool has_values(const Event& piece) { return piece.tensor().value_bytes() > 0; }

// Calls `visit(cell, value)` for each local element.
template <typename Visit>
void for_each_cell(const trace::Placement& placement, size_t columns,
                   const std::vector<double>& values, const Visit& visit) {
  const bool rows_first = std::ranges::is_sorted(placement.axes(), {}, is_column_axis);
  Cell next{0, 0};
  for (size_t i = 0; i < values.size(); ++i) {
    visit(rows_first ? next : cell_of(placement, i), values[i]);
    if (++next.column == columns) next = {next.row + 1, 0};
  }
}

std::vector<uint64_t> shape_of(const trace::Placement& placement, size_t rows, bool every_row) {
  std::vector<uint64_t> shape;
  if (!every_row) shape.push_back(rows);
  for (const bool columns : {false, true}) {
    for (const trace::Axis& axis : placement.axes()) {
      if (is_column_axis(axis) != columns || (!columns && !every_row)) continue;
      shape.push_back(extent_of(axis));
    }
  }
  return shape;
}

// Stops once there are more than `most`.
std::vector<int64_t> keys_held(std::span<const Event> pieces, uint64_t most) {
  std::vector<int64_t> keys;
  const auto drop_repeats = [&] {
    std::ranges::sort(keys);
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  };
  for (const Event& piece : pieces) {
    std::ranges::copy_if(row_keys(piece.placement()), std::back_inserter(keys),
                         [](int64_t key) { return key >= 0; });
    if (keys.size() / 2 > most) drop_repeats();
    if (keys.size() / 2 > most) break;
  }
  drop_repeats();
  return keys;
}

class Accumulator {
 public:
  explicit Accumulator(WholeValues& whole) : whole_(whole) {
    whole.values.resize(whole.rows.size() * whole.columns);
    whole.missing.resize(whole.values.size());
    terms_.resize(whole.values.size());
  }

  // False if the piece does not fit the whole.
  bool add(const Event& piece) {
    const trace::Placement& placement = piece.placement();
    std::vector<int64_t> rows = row_keys(placement);
    std::vector<int64_t> columns = column_numbers(placement);
    if (whole_columns(placement) != whole_.columns || has_tokens(placement) != whole_.tokens) {
      return false;
    }
    for (int64_t& row : rows) {
      const auto at = std::ranges::lower_bound(whole_.rows, row);
      row = at != whole_.rows.end() && *at == row ? at - whole_.rows.begin() : -1;
    }
    const auto element_at = [&](Cell cell) -> std::optional<size_t> {
      const auto column = static_cast<uint64_t>(columns[cell.column]);
      if (rows[cell.row] < 0 || column >= whole_.columns) return std::nullopt;
      return rows[cell.row] * whole_.columns + column;
    };
    const auto values = piece.rank_step->reals(*piece.record);
    if (!values) {
      for (size_t row = 0; row < rows.size(); ++row) {
        for (size_t column = 0; column < columns.size() && rows[row] >= 0; ++column) {
          if (const auto at = element_at({row, column})) whole_.missing[*at] = true;
        }
      }
      return true;
    }
    if (rows.size() * columns.size() != values->size()) return false;
    const double scale = scale_of(piece.tensor());
    for_each_cell(placement, columns.size(), *values, [&](Cell cell, double value) {
      const auto at = element_at(cell);
      if (!at) return;
      // Adding to zero would lose the sign of a negative zero.
      whole_.values[*at] = terms_[*at] == 0 ? value / scale : whole_.values[*at] + value / scale;
      ++terms_[*at];
    });
    return true;
  }

  // Each microbatch gives an element `terms` terms, or none.
  void mark_missing(uint64_t terms) {
    for (size_t i = 0; i < terms_.size(); ++i) {
      if (terms_[i] == 0 || (terms > 1 && terms_[i] % terms != 0)) whole_.missing[i] = true;
      if (whole_.missing[i]) whole_.values[i] = 0;
    }
    if (whole_.missing_count() == 0) whole_.missing.clear();
  }

 private:
  WholeValues& whole_;
  std::vector<uint32_t> terms_;
};

WholeValues add_up(std::span<const Event> pieces, bool every_row, uint64_t terms,
                   const ValueOptions& options) {
  if (std::ranges::none_of(pieces, has_values)) return none(not_captured);
  const trace::Placement& placement = pieces.front().placement();
  WholeValues whole{.tokens = has_tokens(placement), .columns = whole_columns(placement)};
  const uint64_t most_rows = options.most_elements / whole.columns;
  every_row = every_row && !whole.tokens;
  if (every_row) {
    if (whole_rows(placement) > most_rows) return too_large(options);
    whole.rows.resize(whole_rows(placement));
    std::iota(whole.rows.begin(), whole.rows.end(), 0);
  } else {
    whole.rows = keys_held(pieces, most_rows);
    if (whole.rows.size() > most_rows) return too_large(options);
  }
  whole.shape = shape_of(placement, whole.rows.size(), every_row);
  Accumulator sum(whole);
  for (const Event& piece : pieces) {
    if (!sum.add(piece)) return none(contradictory);
  }
  sum.mark_missing(terms);
  return whole;
}

}  // namespace

size_t WholeValues::missing_count() const {
  return std::count(missing.begin(), missing.end(), true);
}

Event chosen_copy(const Shard& shard, std::optional<int64_t> preferred_rank) {
  for (const Event& copy : shard.copies) {
    if (copy.rank() == preferred_rank) return copy;
  }
  const std::vector<Event> majority = variants_of(shard).front();
  const auto captured = std::ranges::find_if(majority, has_values);
  return captured != majority.end() ? *captured : majority.front();
}

WholeValues whole_values(const WholeTensor& tensor, const ValueOptions& options) {
  std::vector<Event> pieces;
  bool replicas_differ = false;
  for (const Shard& shard : tensor.shards) {
    pieces.push_back(chosen_copy(shard, options.preferred_rank));
    replicas_differ = replicas_differ || variants_of(shard).size() > 1;
  }
  if (std::ranges::none_of(pieces, has_values)) return none(not_captured);
  if (tensor.is_local() && pieces.size() > 1) {
    return none(fmt::format("the trace does not say how its {} fit together",
                            counted(std::ssize(pieces), "piece")));
  }
  WholeValues whole = tensor.is_local()
                          ? piece_values(pieces.front(), options)
                          : add_up(pieces, true, tensor.shards.front().terms, options);
  whole.replicas_differ = replicas_differ;
  return whole;
}

WholeValues sum_of_pieces(std::span<const Event> pieces, const ValueOptions& options) {
  return add_up(pieces, false, 1, options);
}

WholeValues piece_values(const Event& piece, const ValueOptions& options) {
  if (!has_values(piece)) return none(not_captured);
  const trace::Tensor& tensor = piece.tensor();
  if (tensor.value_bytes() / std::max<size_t>(trace::element_bytes(tensor.dtype()), 1) >
      options.most_elements) {
    return too_large(options);
  }
  std::optional<std::vector<double>> values = piece.rank_step->reals(*piece.record);
  if (!values) return none("some of its values are missing from the trace");
  for (double& value : *values) value /= scale_of(tensor);

  const trace::Placement& placement = tensor.placement();
  WholeValues local;
  for (const trace::Axis& axis : placement.axes()) local.shape.push_back(axis.size());
  if (!is_placed(placement)) {
    local.columns = local.shape.empty() ? 1 : local.shape.back();
    local.rows.resize(values->size() / local.columns);
    std::iota(local.rows.begin(), local.rows.end(), 0);
    local.values = std::move(*values);
    return local;
  }
  local.tokens = has_tokens(placement);
  local.rows = row_keys(placement);
  local.columns = column_numbers(placement).size();
  if (local.rows.size() * local.columns != values->size()) return none(contradictory);
  local.values.resize(values->size());
  for_each_cell(placement, local.columns, *values, [&](Cell cell, double value) {
    local.values[cell.row * local.columns + cell.column] = value;
  });
  return local;
}

}  // namespace rankscope::analysis
