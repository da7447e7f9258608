#include "viewer/diff/measure/factors.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// Among fewer numbers, any error looks like a factor. Such pieces share one fit.
constexpr double fewest_elements = 16;
constexpr double even_purity = 0.5;

// How many elements carry the norm. Trained models have a few outliers that dwarf the rest.
double weighty_elements(const trace::Tensor& tensor) {
  const trace::Fingerprint& print = tensor.fingerprint();
  const double peak = peak_of(print);
  if (peak == 0) return 0;
  if (is_rekeyed(tensor)) {
    double squares = 0;
    double largest = 0;
    for (const double projection : print.row_projections()) {
      squares += projection * projection;
      largest = std::max(largest, projection * projection);
    }
    const double rows = print.row_projections_size();
    return largest > 0 && std::isfinite(largest) ? std::min(rows, 4 * squares / largest) : 0;
  }
  return std::min(static_cast<double>(print.count()), 4 * print.sum_of_squares() / (peak * peak));
}

double beyond_chance(const Fit& fit, double purity) {
  constexpr double sigmas = 6;
  // Noise also correlates with the values that hold it, by its own square.
  const double chance =
      sigmas * std::sqrt(fit.variance) + fit.rest + purity * std::sqrt(fit.rest * fit.squares);
  return (std::abs(fit.product) - chance) / fit.squares;
}

// Whether the bands of rows carry the factor each, whatever their size. Of bands that have only
// noise, at most a sixth come within half of it.
bool is_even(const std::vector<Part>& parts, int64_t rank, double factor) {
  constexpr size_t fewest_bands = 12;
  size_t bands = 0;
  size_t close = 0;
  for (const Part& part : parts) {
    Sketch own;
    for (const SketchedShard& piece : part.b.pieces) {
      if (rank < 0 || piece.event.rank() == rank) own.add(piece.sketch);
    }
    const std::vector<double>& difference = part.difference.row_profile;
    for (size_t i = 0; i < own.row_profile.size(); ++i) {
      if (own.row_profile[i] == 0) continue;
      ++bands;
      const double ratio = i < difference.size() ? difference[i] / own.row_profile[i] : 0;
      close += std::abs(ratio / factor - 1) < 0.5 ? 1 : 0;
    }
  }
  return bands >= fewest_bands && 5 * close >= 2 * bands;
}

}  // namespace

void Fitter::Sums::add(double own_squares, double own_count) {
  squares += own_squares;
  if (own_count > 0) unevenness += own_squares * own_squares / own_count;
}

double Fitter::Sums::count() const { return unevenness > 0 ? squares * squares / unevenness : 0; }

// A rank's pieces are fitted together, or each would count as the others' noise.
void Fitter::add(const Part& part) {
  std::vector<const SketchedShard*> pieces;
  for (const SketchedShard& piece : part.b.pieces) pieces.push_back(&piece);
  const auto rank_of = [](const SketchedShard* piece) { return piece->event.rank(); };
  std::ranges::stable_sort(pieces, {}, rank_of);
  double most = 0;
  for (std::span rest(pieces); !rest.empty();) {
    const int64_t rank = rank_of(rest.front());
    const std::span own(rest.begin(), std::ranges::upper_bound(rest, rank, {}, rank_of));
    rest = rest.subspan(own.size());
    Sums together;
    Sketch sum;
    double count = 0;
    for (const SketchedShard* piece : own) {
      const double elements = weighty_elements(piece->event.tensor());
      count = std::max(count, elements);
      if (own.size() == 1) break;
      sum.add(piece->sketch);
      together.add(squared_norm(piece->sketch), elements);
    }
    // Without tokens, they are terms of a sum and lie on the same elements.
    if (own.size() > 1 && !own.front()->shard->samples.empty()) count = together.count();
    add(part, rank, own.size() == 1 ? own.front()->sketch : sum, count);
    most = std::max(most, count);
  }
  add(part, -1, part.b.sketch, most);
}

std::map<int64_t, Fit> Fitter::finish() {
  for (const auto& [rank, pool] : pools_) {
    if (pool.count() >= fewest_elements) fit(rank, pool);
  }
  return std::move(fits_);
}

void Fitter::add(const Part& part, int64_t rank, const Sketch& sketch, double count) {
  const double squares = squared_norm(sketch);
  if (squares == 0 || count <= 0) return;
  Sums own;
  Sums& sums = count < fewest_elements ? pools_[rank] : own;
  sums.add(squares, count);
  sums.product += dot(part.difference, sketch);
  sums.errors += part.squared_error;
  sums.lanes = static_cast<double>(sketch.lanes.size());
  if (count >= fewest_elements) fit(rank, own);
}

void Fitter::fit(int64_t rank, const Sums& sums) {
  const double rest = std::max(sums.errors - sums.product * sums.product / sums.squares, 0.0);
  Fit& own = fits_[rank];
  own.product += sums.product;
  own.squares += sums.squares;
  own.rest += rest;
  // Chance correlates the rest with the piece once in the tensor and once more in the sketch.
  own.variance += rest * sums.squares * (1 / sums.count() + 1 / sums.lanes);
}

bool has_dominant_token(const WholeTensor& tensor) {
  if (tensor.sample().role() != trace::TENSOR_ROLE_ACTIVATION_GRADIENT) return false;
  struct Size {
    double squares = 0;
    double peak = 0;
  };
  std::map<int64_t, Size> sizes;
  for (const Shard& shard : tensor.shards) {
    const trace::Fingerprint& print = shard.first().fingerprint();
    Size& size = sizes[shard.first().rank()];
    size.squares += print.sum_of_squares();
    size.peak = std::max(size.peak, peak_of(print));
  }
  const auto columns = static_cast<double>(whole_columns(tensor.sample().placement()));
  return std::ranges::any_of(sizes, [&](const auto& entry) {
    return 4 * entry.second.squares < columns * std::pow(entry.second.peak, 2);
  });
}

double certain_factor(const Comparison& comparison, double purity) {
  double largest = 0;
  for (const auto& [rank, fit] : comparison.fits)
    largest = std::max(largest, beyond_chance(fit, purity));
  // By the same chance, a small error along such a projection looks like a large factor.
  return comparison.norm > 0 ? largest * comparison.sketch_norm / comparison.norm : largest;
}

double apparent_factor(const Comparison& comparison) {
  double largest = 0;
  for (const auto& [rank, fit] : comparison.fits)
    largest = std::max(largest, std::abs(fit.product) / fit.squares);
  return largest;
}

double even_factor(const Comparison& comparison) {
  double largest = 0;
  for (const auto& [rank, fit] : comparison.fits) {
    const double factor = beyond_chance(fit, even_purity);
    if (factor > largest && is_even(comparison.parts, rank, fit.product / fit.squares))
      largest = factor;
  }
  return largest;
}

bool may_have_even_factor(const Comparison& comparison, double least) {
  return certain_factor(comparison, even_purity) > least;
}

}  // namespace rankscope::analysis
