#include "viewer/diff/noise/routing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/diff/measure/elements.h"
#include "viewer/diff/noise/spots.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

// How far, in standard deviations of the margins' noise, a margin may move and flip its token.
// Tokens that attend to an earlier flip have a longer tail.
constexpr double sigmas = 10;
constexpr double sigmas_after_flips = 40;

// In typical projections, what a token may be off by if it attends to a flip.
constexpr double exposed_token_error = 1.5;

// So many numbers estimate an error within a factor of about two.
constexpr size_t fewest_steady = 16;

struct Margins {
  std::map<int64_t, double> a;
  std::map<int64_t, double> b;
};

// A one-column tensor's row projections are its values times one constant near 1.
Margins margins_of(const Comparison* comparison) {
  Margins margins;
  if (comparison == nullptr) return margins;
  for (const Part& part : comparison->parts) {
    margins.a.merge(token_projections(part.a));
    margins.b.merge(token_projections(part.b));
  }
  return margins;
}

}  // namespace

bool Routing::has_flipped(int64_t key) const {
  Token token = Token::from_key(key);
  token.copy = 0;
  return flipped_.contains(token.key());
}

std::optional<double> Routing::error_beside_flips(const Comparison& comparison) const {
  if (!has_tokens(comparison.b->sample().placement())) return std::nullopt;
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
    std::map<size_t, bool> spoilt;
    for (const SketchedShard& piece : part.b.pieces) {
      const trace::Placement& placement = piece.event.tensor().placement();
      const trace::SketchParameters& sketch = piece.event.rank_step->header().sketch();
      for (const int64_t key : row_keys(placement)) {
        if (key >= 0) spoilt[row_band(placement, sketch, key)] |= has_flipped(key);
      }
    }
    for (const auto& [band, has_flip] : spoilt) {
      if (!has_flip && band < std::min(a_bands.size(), b_bands.size()))
        add(a_bands[band], b_bands[band]);
    }
  }
  if (kept < fewest_steady || squares == 0) return std::nullopt;
  return std::sqrt(differences / squares);
}

std::vector<int64_t> Routing::unexplained_tokens(const Comparison& comparison) const {
  const trace::Placement& placement = comparison.b->sample().placement();
  if (!any_flip() || whole_columns(placement) < 16) return {};
  const std::map<int64_t, double> errors = token_errors(comparison);
  if (errors.empty()) return {};
  const double outstanding = outstanding_error(comparison, errors);
  // Until the next router runs, nothing says which flips attention has passed on; so all count.
  const bool in_last_layer =
      comparison.b->key.site.starts_with(last_site_.substr(0, last_site_.rfind('.') + 1));
  const std::set<int64_t>& spread = in_last_layer ? spread_ : flipped_;
  std::vector<int64_t> tokens;
  for (const auto& [key, error] : errors) {
    Token token = Token::from_key(key);
    token.copy = 0;
    const auto first = spread.lower_bound(Token{.sample = token.sample}.key());
    const bool exposed = first != spread.end() &&
                         *first < (causal_ ? token : Token{.sample = token.sample + 1}).key();
    const double limit = std::max(exposed ? exposed_token_error : 0, outstanding);
    if (error > limit && !has_flipped(key)) tokens.push_back(key);
  }
  return tokens;
}

std::optional<Flips> Routing::examine(const StepView& view, const Comparison& choices,
                                      const Comparison* margin_comparison, double score_error) {
  spread_ = flipped_;
  last_site_ = choices.b->key.site;
  Flips flips;
  std::map<int64_t, const Part*> flipped;
  for (const Part& part : choices.parts) {
    flips.tokens +=
        static_cast<int64_t>(part.a.count / whole_columns(choices.a->sample().placement()));
    if (part.identical) continue;
    const auto differences = differing_elements(part, 0);
    if (!differences || differences->empty()) return std::nullopt;
    for (const ElementDifference& difference : *differences) flipped[difference.row] = &part;
  }
  flips.flipped = std::ssize(flipped);
  Margins margins = margins_of(margin_comparison);
  if (margins.a.empty() || margins.b.empty()) return std::nullopt;

  double noise = 0;
  double size = 0;
  double steady = 0;
  for (const auto& [key, margin] : margins.a) {
    if (flipped.contains(key) || flipped_.contains(key) || !std::isfinite(margin)) continue;
    noise += std::pow(margins.b[key] - margin, 2);
    size += margin * margin;
    ++steady;
  }
  // Tokens that did not flip measure the noise, unless all are so alike that they flip together.
  // The last term is fp32's rounding, for margins that agree in every bit elsewhere.
  const double measured =
      (any_flip() ? sigmas_after_flips : sigmas) * std::sqrt(noise / std::max(steady, 1.0));
  const double allowed =
      std::max(measured, 2 * score_error) + 1e-5 * std::sqrt(size / std::max(steady, 1.0));

  std::vector<int64_t> misrouted;
  std::vector<Event> holders;
  for (const auto& [key, part] : flipped) {
    // The margin passed through zero on its way from one run's value to the other's.
    if (flipped_.contains(key) || std::abs(margins.a[key]) + std::abs(margins.b[key]) <= allowed)
      continue;
    misrouted.push_back(key);
    for (const SketchedShard& piece : part->b.pieces) {
      const std::vector<int64_t> keys = row_keys(piece.event.tensor().placement());
      if (std::ranges::find(keys, key) == keys.end()) continue;
      holders.insert(holders.end(), piece.shard->copies.begin(), piece.shard->copies.end());
    }
  }
  for (const auto& [key, part] : flipped) flipped_.insert(key);
  if (holders.empty()) return flips;

  const Token first = Token::from_key(misrouted.front());
  flips.bug = Clue{
      {.kind = Kind::divergence,
       .ranks = ranks_of(holders),
       .place = place_of(*holders.front().record),
       .message = fmt::format(
           "{} sends {} to other experts than the reference, although the choice was clear",
           choices.b->key.site, counted(std::ssize(misrouted), "token")),
       .details = {fmt::format(
           "The first is sample {}, position {}, with a margin of about {:.2g}; noise flips "
           "margins up to {:.2g}.",
           first.sample, first.position, std::abs(margins.a[misrouted.front()]), allowed)},
       .evidence = {{"misrouted_tokens", std::ssize(misrouted)},
                    {"harmless_flips", flips.flipped - std::ssize(misrouted)},
                    {"sample", first.sample},
                    {"position", first.position}},
       .advice = "Check the router's top-k, its bias, and the order of the rows that it is given."},
      view.causality.time_of(holders.front())};
  return flips;
}

}  // namespace rankscope::analysis
