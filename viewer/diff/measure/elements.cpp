#include "viewer/diff/measure/comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "viewer/model/whole_values.h"

namespace rankscope::analysis {
namespace {

std::optional<WholeValues> reassemble(const Side& side) {
  std::vector<Event> pieces;
  for (const SketchedShard& piece : side.pieces) {
    if (!piece.event.rank_step->reals(*piece.event.record)) return std::nullopt;
    pieces.push_back(piece.event);
  }
  if (pieces.empty()) return WholeValues();
  WholeValues whole = sum_of_pieces(pieces);
  if (!whole.problem.empty()) return std::nullopt;
  return whole;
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
  const std::optional<WholeValues> a = reassemble(part.a);
  const std::optional<WholeValues> b = a ? reassemble(part.b) : std::nullopt;
  if (!a || !b) return std::nullopt;
  const double typical =
      std::sqrt(squared_norm(part.a.sketch) / std::max(static_cast<double>(part.a.count), 1.0));
  std::vector<ElementDifference> differences;
  for (size_t row = 0; row < b->rows.size(); ++row) {
    const auto same = std::ranges::lower_bound(a->rows, b->rows[row]);
    if (same == a->rows.end() || *same != b->rows[row]) continue;
    const size_t reference = same - a->rows.begin();
    for (size_t c = 0; c < std::min(a->columns, b->columns); ++c) {
      const ElementDifference difference{b->rows[row], static_cast<int64_t>(c),
                                         a->values[reference * a->columns + c],
                                         b->values[row * b->columns + c]};
      const double size =
          std::isfinite(difference.a) ? std::max(typical, std::abs(difference.a)) : 0;
      if (size_of(difference) > tolerance * size) differences.push_back(difference);
    }
  }
  std::ranges::stable_sort(differences, std::greater(), size_of);
  return differences;
}

}  // namespace rankscope::analysis
