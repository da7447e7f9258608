#include "viewer/diff/noise/routing.h"

#include <algorithm>
#include <cmath>

#include "viewer/diff/noise/outliers.h"

namespace rankscope::analysis {

std::optional<double> Routing::unflipped_error(const Comparison& comparison) const {
  if (!has_tokens(comparison.b->placement())) return std::nullopt;
  double differences = 0;
  double squares = 0;
  size_t kept = 0;
  const auto add = [&](double a, double b) {
    differences += (b - a) * (b - a);
    squares += a * a;
    ++kept;
  };
  for (const Part& part : comparison.parts) {
    const auto a = token_projections(part.a);
    const auto b = token_projections(part.b);
    if (!a.empty() && !b.empty()) {
      for (const auto& [key, value] : b) {
        if (!has_flipped(key) && a.contains(key)) add(a.at(key), value);
      }
      continue;
    }
    const auto& a_bands = part.a.sketch.row_profile;
    const auto& b_bands = part.b.sketch.row_profile;
    std::map<size_t, bool> flipped_bands;
    for (const SketchedShard& piece : part.b.pieces) {
      const trace::Placement& placement = piece.event.placement();
      const trace::SketchParameters& sketch = piece.event.header().sketch();
      for (const int64_t key : row_keys(placement)) {
        if (key >= 0) flipped_bands[row_band(placement, sketch, key)] |= has_flipped(key);
      }
    }
    for (const auto& [band, has_flip] : flipped_bands) {
      if (!has_flip && band < std::min(a_bands.size(), b_bands.size()))
        add(a_bands[band], b_bands[band]);
    }
  }
  // 16 numbers estimate an error within a factor of about two.
  if (kept < 16 || squares == 0) return std::nullopt;
  return std::sqrt(differences / squares);
}

std::vector<int64_t> Routing::unexplained_tokens(const Comparison& comparison) const {
  const trace::Placement& placement = comparison.b->placement();
  if (!any_flip() || whole_columns(placement) < fewest_token_columns) return {};
  const std::map<int64_t, double> errors = token_errors(comparison.parts);
  if (errors.empty()) return {};
  const double threshold = outlier_threshold(comparison, errors);
  // Until the next router runs, nothing says which flips attention has passed on; so all count.
  const bool in_last_layer =
      comparison.b->key.site.starts_with(last_site_.substr(0, last_site_.rfind('.') + 1));
  const std::set<int64_t>& spread = in_last_layer ? spread_ : flipped_;
  std::vector<int64_t> tokens;
  for (const auto& [key, error] : errors) {
    const int64_t sample = Token::from_key(key).sample;
    const auto first = spread.lower_bound(Token{.sample = sample}.key());
    const bool exposed =
        first != spread.end() &&
        *first < (causal_ ? original_token(key) : Token{.sample = sample + 1}.key());
    // A token that attends to a flip may be off by as much as an unrelated one.
    const double limit = std::max(exposed ? 1.5 : 0, threshold);
    if (error > limit && !has_flipped(key)) tokens.push_back(key);
  }
  return tokens;
}

std::optional<Flips> Routing::examine(const Comparison& choices,
                                      const std::optional<Comparison>& margins,
                                      double score_error) {
  spread_ = flipped_;
  last_site_ = choices.b->key.site;
  Flips flips;
  std::map<int64_t, const Part*> flipped;
  for (const Part& part : choices.parts) {
    flips.tokens += static_cast<int64_t>(part.a.count / whole_columns(choices.a->placement()));
    if (part.identical) continue;
    const auto differences = differing_elements(part, 0);
    if (!differences || differences->empty()) return std::nullopt;
    for (const ElementDifference& difference : *differences) flipped[difference.row] = &part;
  }
  flips.flipped = std::ssize(flipped);
  if (!margins) return std::nullopt;
  // A one-column tensor's row projections are its values times one constant near 1.
  std::map<int64_t, double> a;
  std::map<int64_t, double> b;
  for (const Part& part : margins->parts) {
    a.merge(token_projections(part.a));
    b.merge(token_projections(part.b));
  }
  if (a.empty() || b.empty()) return std::nullopt;

  double noise = 0;
  double size = 0;
  double unflipped = 0;
  for (const auto& [key, margin] : a) {
    if (flipped.contains(key) || flipped_.contains(key) || !std::isfinite(margin)) continue;
    noise += std::pow(b[key] - margin, 2);
    size += margin * margin;
    ++unflipped;
  }
  // A margin may move by 10 standard deviations of the unflipped margins' noise; by 40 after a
  // flip, since tokens that attend to one have a longer tail. Tokens may be so alike that all flip
  // together, so the error of two scores also passes. The last term is fp32's rounding.
  const double measured = (any_flip() ? 40 : 10) * std::sqrt(noise / std::max(unflipped, 1.0));
  Misrouting wrong{.tolerance = std::max(measured, 2 * score_error) +
                                1e-5 * std::sqrt(size / std::max(unflipped, 1.0))};
  for (const auto& [key, part] : flipped) {
    // The margin passed through zero on its way from one run's value to the other's.
    if (!flipped_.insert(key).second || std::abs(a[key]) + std::abs(b[key]) <= wrong.tolerance)
      continue;
    wrong.tokens.push_back(key);
    for (const SketchedShard& piece : part->b.pieces) {
      if (std::ranges::count(row_keys(piece.event.placement()), key) > 0)
        std::ranges::copy(piece.shard->copies, std::back_inserter(wrong.holders));
    }
  }
  if (wrong.holders.empty()) return flips;
  wrong.first_margin = std::abs(a[wrong.tokens.front()]);
  wrong.harmless_flips = flips.flipped - std::ssize(wrong.tokens);
  flips.misrouting = std::move(wrong);
  return flips;
}

}  // namespace rankscope::analysis
