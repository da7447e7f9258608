#include "viewer/diff/measure/factors.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rankscope::analysis {
namespace {

using Matrix = std::vector<std::vector<double>>;

// Inverts a positive definite matrix in place. False if it is singular.
bool invert(Matrix& m) {
  for (size_t k = 0; k < m.size(); ++k) {
    const double pivot = m[k][k];
    if (!(pivot > 1e-9)) return false;
    m[k][k] = 1;
    for (double& value : m[k]) value /= pivot;
    for (size_t i = 0; i < m.size(); ++i) {
      if (i == k) continue;
      const double factor = std::exchange(m[i][k], 0);
      for (size_t j = 0; j < m.size(); ++j) m[i][j] -= factor * m[k][j];
    }
  }
  return true;
}

}  // namespace

std::optional<RankFit> fit_ranks(const std::vector<Part>& parts) {
  RankFit fit;
  double freedom = 0;
  for (const Part& part : parts) {
    for (const SketchedShard& piece : part.b.pieces) {
      if (squared_norm(piece.sketch) > 0) add_rank(fit.ranks, piece.event.rank());
    }
    fit.squared_error += part.squared_error;
    freedom += static_cast<double>(std::min<uint64_t>(
        part.b.sketch.lanes.size(),
        part.b.pieces.empty() ? 0 : part.b.count / part.b.pieces.front().shard->terms));
  }
  const size_t n = fit.ranks.size();
  // With few numbers to explain, any difference would fit.
  if (n == 0 || n > 256 || (n > 1 && freedom < 2 * static_cast<double>(n))) return std::nullopt;
  const auto column_of = [&](const SketchedShard& piece) -> size_t {
    return std::ranges::find(fit.ranks, piece.event.rank()) - fit.ranks.begin();
  };
  // The normal equations, scaled to a unit diagonal. Pieces that are all zero have no column.
  Matrix gram(n, std::vector<double>(n));
  std::vector<double> products(n);
  for (const Part& part : parts) {
    for (const SketchedShard& piece : part.b.pieces) {
      if (column_of(piece) == n) continue;
      products[column_of(piece)] += dot(part.difference, piece.sketch);
      for (const SketchedShard& other : part.b.pieces) {
        if (column_of(other) < n)
          gram[column_of(piece)][column_of(other)] += dot(piece.sketch, other.sketch);
      }
    }
  }
  std::vector<double> norms(n);
  for (size_t i = 0; i < n; ++i) norms[i] = std::sqrt(gram[i][i]);
  for (size_t i = 0; i < n; ++i) {
    for (size_t j = 0; j < n; ++j) gram[i][j] /= norms[i] * norms[j];
  }
  if (!invert(gram)) return std::nullopt;
  fit.shares.resize(n);
  for (size_t i = 0; i < n; ++i) {
    for (size_t j = 0; j < n; ++j)
      fit.shares[i] += gram[i][j] * products[j] / (norms[i] * norms[j]);
  }
  std::vector<double> variances(n);
  for (const Part& part : parts) {
    Sketch rest = part.difference;
    for (const SketchedShard& piece : part.b.pieces) {
      if (column_of(piece) < n) rest.add(piece.sketch, -fit.shares[column_of(piece)]);
    }
    fit.squared_rest += squared_norm(rest);
    for (const SketchedShard& piece : part.b.pieces) {
      if (column_of(piece) == n) continue;
      const auto lanes = static_cast<double>(piece.sketch.lanes.size());
      const auto count = static_cast<double>(piece.event.fingerprint().count());
      variances[column_of(piece)] +=
          squared_norm(rest) * squared_norm(piece.sketch) * (1 / lanes + 1 / count);
    }
  }
  for (size_t i = 0; i < n; ++i) {
    fit.sizes.push_back(std::abs(fit.shares[i]) * norms[i]);
    fit.deviations.push_back(std::sqrt(variances[i] * gram[i][i]) / (norms[i] * norms[i]));
  }
  return fit;
}

}  // namespace rankscope::analysis
