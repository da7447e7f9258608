#include "viewer/analysis/diff/elements.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace rankscope::analysis {
namespace {

using Rows = std::map<int64_t, std::vector<double>>;

// Far above what a `full` trace is practical for. It bounds the memory that a placement can ask
// for.
constexpr uint64_t most_elements = uint64_t{1} << 28;

std::optional<Rows> reassemble(const Side& side) {
  Rows rows;
  for (const Piece& piece : side.pieces) {
    const auto values = piece.event.timeline->reals(*piece.event.record);
    if (!values) return std::nullopt;
    const trace::Placement& placement = piece.event.tensor().placement();
    const std::vector<int64_t> keys = row_keys(placement);
    const std::vector<int64_t> columns = column_numbers(placement);
    const uint64_t width = whole_columns(placement);
    if (keys.size() * columns.size() != values->size() ||
        width > most_elements / (rows.size() + keys.size() + 1)) {
      return std::nullopt;
    }
    const double scale = scale_of(piece.event.tensor());
    std::vector<double*> targets(keys.size());
    for (size_t row = 0; row < keys.size(); ++row) {
      if (keys[row] < 0) continue;
      std::vector<double>& target = rows.try_emplace(keys[row], width).first->second;
      if (target.size() != width) return std::nullopt;
      targets[row] = target.data();
    }
    for (size_t i = 0; i < values->size(); ++i) {
      const Cell cell = cell_of(placement, i);
      if (targets[cell.row] != nullptr && static_cast<uint64_t>(columns[cell.column]) < width) {
        targets[cell.row][columns[cell.column]] += (*values)[i] / scale;
      }
    }
  }
  return rows;
}

double size_of(const ElementDifference& difference) {
  if (difference.a == difference.b || (std::isnan(difference.a) && std::isnan(difference.b)))
    return 0;
  const double size = std::abs(difference.b - difference.a);
  return std::isnan(size) ? std::numeric_limits<double>::infinity() : size;
}

}  // namespace

std::optional<std::vector<ElementDifference>> differing_elements(const Part& part,
                                                                 double tolerance) {
  const std::optional<Rows> a = reassemble(part.a);
  const std::optional<Rows> b = a ? reassemble(part.b) : std::nullopt;
  if (!a || !b) return std::nullopt;
  const double typical =
      std::sqrt(squared_norm(part.a.sketch) / std::max(static_cast<double>(part.a.count), 1.0));
  std::vector<ElementDifference> differences;
  for (const auto& [key, row] : *b) {
    const auto reference = a->find(key);
    if (reference == a->end()) continue;
    for (size_t c = 0; c < std::min(row.size(), reference->second.size()); ++c) {
      const ElementDifference difference{key, static_cast<int64_t>(c), reference->second[c],
                                         row[c]};
      const double size =
          std::isfinite(difference.a) ? std::max(typical, std::abs(difference.a)) : 0;
      if (size_of(difference) > tolerance * size) differences.push_back(difference);
    }
  }
  std::ranges::stable_sort(differences, std::greater(), size_of);
  return differences;
}

}  // namespace rankscope::analysis
