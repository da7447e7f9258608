// Works out which of run b's ranks hold a difference, and where in the tensor it lies.
#pragma once

#include "viewer/diff/noise/judge.h"

namespace rankscope::analysis {

// How b's copies of the same elements relate to the reference.
enum class Replicas {
  agree,
  some_wrong,
  all_wrong,
  terms,  // all are wrong, but add up to the reference or to a multiple of it
};

struct Location {
  // The pieces that are wrong if `certain`; otherwise those that could be.
  std::vector<Event> pieces;
  bool certain = false;
  // They are this multiple of what they should be.
  std::optional<double> factor;
  // Where the difference is confined to some of the bands; otherwise empty.
  std::vector<size_t> row_bands;
  std::vector<size_t> column_bands;
  // The keys of the tokens that differ, ascending, if values or row projections show them.
  std::vector<int64_t> tokens;
  // If the traces hold the values; the worst of each part first.
  std::vector<ElementDifference> elements;
  // Sums and sums of squares agree, which order does not change.
  bool same_values = false;
  Replicas replicas = Replicas::agree;
};

// `later` are comparisons of tensors made from this one, nearest first. Their row projections can
// tell which tokens of a band were wrong.
Location locate(const Comparison& comparison, const Judgement& judgement,
                const trace::SketchParameters& sketch, const std::vector<Comparison>& later);

// The profile's band for each global row, or each column, of a piece.
std::map<int64_t, size_t> bands_of(const Event& piece, const trace::SketchParameters& sketch,
                                   bool rows);

}  // namespace rankscope::analysis
