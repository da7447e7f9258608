#include "viewer/diff/describe/divergence.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "formats/base/terminal.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

// Enough digits to tell the factor from 1.
std::string factor_text(double factor) {
  const double from_one = std::max(std::abs(factor - 1), 1e-9);
  const int digits = std::clamp(static_cast<int>(1.5 - std::log10(from_one)), 3, 9);
  return std::abs(factor) < 1e-2 || std::abs(factor) > 1e5 ? fmt::format("{:.4g}", factor)
                                                           : fmt::format("{:.{}f}", factor, digits);
}

// "CP size" or "1 / TP size", for each size of the layout that the factor is.
std::vector<std::string> sizes_matching(const StepView& view, double factor) {
  std::vector<std::pair<std::string, int64_t>> sizes;
  for (const auto& [key, name] :
       {std::pair{"tp", "TP"}, {"cp", "CP"}, {"dp", "DP"}, {"pp", "PP"}, {"ep", "EP"}}) {
    sizes.emplace_back(fmt::format("{} size", name), view.run.parallel_size(key));
  }
  int64_t microbatches = 1;
  for (const Record& record : view.step.rank_steps.front().records()) {
    microbatches = std::max<int64_t>(microbatches, record.microbatch() + 1);
  }
  sizes.emplace_back("number of microbatches", microbatches);
  const int64_t dp = view.run.parallel_size("dp");
  const int64_t cp = view.run.parallel_size("cp");
  if (dp > 1 && cp > 1) sizes.emplace_back("size of DP x CP", dp * cp);
  if (std::ranges::none_of(sizes,
                           [&](const auto& size) { return size.second == view.run.world_size(); }))
    sizes.emplace_back("number of ranks", view.run.world_size());
  std::vector<std::string> matches;
  for (const auto& [name, size] : sizes) {
    if (size <= 1) continue;
    const auto real = static_cast<double>(size);
    if (std::abs(factor / real - 1) < 0.01) matches.push_back(name);
    if (std::abs(factor * real - 1) < 0.01) matches.push_back("1 / " + name);
  }
  return matches;
}

std::string describe_tokens(const std::vector<int64_t>& keys) {
  std::map<int64_t, std::vector<int64_t>> by_sample;
  for (const int64_t key : keys) {
    const Token token = Token::from_key(key);
    add_rank(by_sample[token.sample], token.position);
  }
  std::vector<std::string> parts;
  for (const auto& [sample, positions] : by_sample) {
    if (parts.size() == 2) {
      parts.push_back(fmt::format("and {}", counted(std::ssize(by_sample) - 2, "more sample")));
      break;
    }
    parts.push_back(fmt::format("sample {}, {}", sample, numbered("position", positions)));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

// Every wrong token is the first or the last of a run of consecutive tokens on its rank.
bool at_shard_edges(const Location& location) {
  std::set<int64_t> edges;
  size_t rows = 0;
  for (const Event& piece : location.pieces) {
    const std::vector<int64_t> keys = row_keys(piece.tensor().placement());
    rows += keys.size();
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i == 0 || i + 1 == keys.size() || keys[i - 1] + 1 != keys[i] ||
          keys[i] + 1 != keys[i + 1]) {
        edges.insert(keys[i]);
      }
    }
  }
  return location.tokens.size() > 1 && 2 * edges.size() < rows &&
         std::ranges::all_of(location.tokens, [&](int64_t key) { return edges.contains(key); });
}

// The global rows or columns of the wrong pieces that fall into the wrong bands.
std::vector<int64_t> within_bands(const Location& location, const trace::SketchParameters& sketch,
                                  bool rows, size_t& total) {
  const std::vector<size_t>& bands = rows ? location.row_bands : location.column_bands;
  std::set<int64_t> all;
  std::vector<int64_t> within;
  for (const Event& piece : location.pieces) {
    const trace::Placement& placement = piece.tensor().placement();
    for (const int64_t key : rows ? row_keys(placement) : column_numbers(placement)) {
      if (key < 0 || !all.insert(key).second) continue;
      const size_t band =
          rows ? row_band(placement, sketch, key) : column_band(placement, sketch, key);
      if (std::ranges::binary_search(bands, band)) within.push_back(key);
    }
  }
  total = all.size();
  std::ranges::sort(within);
  return within;
}

void describe_extent(const StepView& view, const Comparison& comparison, const Location& location,
                     Finding& finding) {
  const trace::Placement& placement = comparison.b->sample().placement();
  const trace::SketchParameters& sketch = view.run.header().sketch();
  size_t total = 0;
  const std::vector<int64_t> rows = within_bands(location, sketch, true, total);
  if (!location.tokens.empty()) {
    const bool edges = at_shard_edges(location);
    finding.details.push_back(
        fmt::format("It differs in {}{}: {}.", counted(std::ssize(location.tokens), "token"),
                    edges ? ", all at the edges of shards" : "", describe_tokens(location.tokens)));
    const Token first = Token::from_key(location.tokens.front());
    finding.evidence.insert(finding.evidence.end(), {{"tokens", std::ssize(location.tokens)},
                                                     {"sample", first.sample},
                                                     {"position", first.position},
                                                     {"at_shard_edges", int64_t{edges}}});
  } else if (!rows.empty() && 2 * rows.size() <= total) {
    finding.details.push_back(
        fmt::format("The difference lies within {}.",
                    has_tokens(placement) ? describe_tokens(rows) : numbered("row", rows)));
  }
  const std::vector<int64_t> columns = within_bands(location, sketch, false, total);
  if (location.elements.empty() && !columns.empty() && 2 * columns.size() <= total) {
    finding.details.push_back(
        fmt::format("The difference lies within {}.", numbered("column", columns)));
  }
  std::vector<std::string> worst;
  for (size_t i = 0; i < std::min<size_t>(location.elements.size(), 3); ++i) {
    const ElementDifference& element = location.elements[i];
    worst.push_back(fmt::format("{}: {:.9g} instead of {:.9g}",
                                describe_element(placement, element.row, element.column), element.b,
                                element.a));
    finding.details.push_back("At " + worst.back() + ".");
  }
  if (!worst.empty()) finding.evidence.emplace_back("worst_elements", worst);
}

std::string subject_of(const WholeTensor& tensor, const Place& place) {
  const bool before = tensor.key.reduction == trace::REDUCTION_BEFORE;
  const bool after = tensor.key.reduction == trace::REDUCTION_AFTER;
  return fmt::format("{} of {}{}", place.tensor, place.site,
                     before  ? ", before its reduction,"
                     : after ? ", after its reduction,"
                             : "");
}

std::string appearance(const StepView& view, const Judgement& judgement, const Location& location,
                       Finding& finding) {
  if (judgement.symptom == Symptom::non_finite) return "is finite in only one of the runs";
  if (location.factor) {
    finding.evidence.emplace_back("factor", *location.factor);
    const std::vector<std::string> sizes = sizes_matching(view, *location.factor);
    if (sizes.empty())
      return fmt::format("is {} times the reference", factor_text(*location.factor));
    finding.evidence.emplace_back("factor_equals", sizes);
    finding.advice =
        "Look for a sum that should be a mean over that group, or a division by its "
        "size that is missing or made twice.";
    return fmt::format("is {} times the reference (= {})", factor_text(*location.factor),
                       fmt::join(sizes, " = "));
  }
  if (location.same_values) {
    finding.evidence.emplace_back("same_values_reordered", int64_t{1});
    finding.advice = "Check how these rows or shards are indexed, split, gathered or loaded.";
    return "holds the reference's values in another order";
  }
  const auto is_zero = [](const Event& piece) {
    return piece.fingerprint().zero_count() == piece.fingerprint().count();
  };
  if (!location.pieces.empty() && std::ranges::all_of(location.pieces, is_zero))
    return "is all zero";
  if (judgement.symptom == Symptom::bits && judgement.error < 1e-5) {
    return "differs from the reference in its low bits";
  }
  return fmt::format("differs from the reference by {:.2g} of its norm", judgement.error);
}

bool draws_random_numbers(const WholeTensor& tensor) {
  const Event& piece = tensor.shards.front().first();
  const Record* operation = piece.rank_step->operation_of(*piece.record);
  return operation != nullptr && operation->scope_begin().name().starts_with("Drop");
}

bool is_source(const WholeTensor& tensor) {
  return tensor.inputs.empty() && tensor.earlier_inputs.empty();
}

bool is_initial_weight(const WholeTensor& tensor) {
  return tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER && is_source(tensor);
}

void describe_cause(const Comparison& comparison, const Judgement& judgement, Finding& finding) {
  const WholeTensor& tensor = *comparison.b;
  const auto has_values = [](const WholeTensor* whole) {
    return whole->shards.front().first().rank_step->header().level() == trace::LEVEL_FULL;
  };
  std::string advice = fmt::format("Look at {} itself. ", finding.place.site);
  if (has_values(comparison.a) && has_values(comparison.b)) {
    advice += "rankscope view A B shows the elements.";
  } else {
    advice +=
        fmt::format("To see the elements, record both runs with --level full --trace-sites {}.",
                    text::shell_word(tensor.key.site));
  }
  if (is_initial_weight(tensor)) {
    finding.message = "The initial weights differ: " + finding.message;
    advice =
        "Start both runs from one checkpoint, or make the initialisation independent of the "
        "layout.";
  } else if (tensor.key.phase == Phase::data) {
    finding.message = "The data differs: " + finding.message;
    advice =
        "Check the sampler, the packing, and what is shifted or built after the batch is split.";
  } else if (judgement.symptom == Symptom::factor) {
    finding.details.push_back(
        fmt::format("The difference is within the noise of {:.1g}, but noise has no common factor "
                    "above {:.2g}.",
                    judgement.allowed, judgement.allowed_factor));
  } else if (judgement.symptom == Symptom::spot) {
    finding.details.emplace_back(
        "The tensor as a whole is within the noise, but a few of its tokens are far outside.");
  }
  const auto shape_of = [](const WholeTensor& whole) {
    return std::pair(whole_rows(whole.sample().placement()),
                     whole_columns(whole.sample().placement()));
  };
  if (const auto a = shape_of(*comparison.a), b = shape_of(tensor);
      a != b && !tensor.is_local() && !has_tokens(tensor.sample().placement())) {
    finding.details.push_back(fmt::format("As a whole it is {} x {} in A, and {} x {} in B.",
                                          a.first, a.second, b.first, b.second));
    advice = "Give both runs the same sizes. Megatron pads the vocabulary by the TP size.";
  } else if (draws_random_numbers(tensor)) {
    advice =
        "Dropout draws other masks in another layout or from another seed. Set it to 0 in both "
        "runs.";
  }
  if (finding.advice.empty()) finding.advice = std::move(advice);
}

bool is_near_the_limit(const Judgement& judgement) {
  return (judgement.symptom == Symptom::distance || judgement.symptom == Symptom::factor) &&
         judgement.error < 3 * judgement.allowed && judgement.factor < 3 * judgement.allowed_factor;
}

// Replicas that disagree, and of which even the closest is far from the reference.
struct Discord {
  std::vector<Event> copies;
  // They add up to the reference, or to a multiple of it: they are the terms of a sum.
  bool are_terms = true;
};

Discord find_discord(const Comparison& comparison, const Judgement& judgement) {
  Discord discord;
  for (const Part& part : comparison.parts) {
    const double squares = squared_norm(part.a.sketch);
    const auto agrees = [](const SketchedShard& piece) {
      return variants_of(*piece.shard).size() == 1;
    };
    if (std::ranges::any_of(part.b.pieces, agrees)) continue;
    Sketch sum;
    for (const SketchedShard& piece : part.b.pieces) {
      for (const auto& variant : variants_of(*piece.shard))
        sum.add(Sketch(variant.front().tensor()));
    }
    const auto unexplained_in = [&](const Sketch& sketch) {
      const double product = dot(sketch, part.a.sketch);
      return 1 - product / squares * product / squared_norm(sketch);
    };
    const double unexplained = unexplained_in(sum);
    // In 16 bits the limit can be so wide that one term of a sum passes for the whole.
    const bool sum_fits_better = unexplained_in(part.b.sketch) > std::max(25 * unexplained, 1e-4);
    if (!sum_fits_better &&
        part.squared_error <= std::pow(3 * std::max(judgement.allowed, 1e-6), 2) * squares) {
      continue;
    }
    for (const SketchedShard& piece : part.b.pieces) {
      discord.copies.insert(discord.copies.end(), piece.shard->copies.begin(),
                            piece.shard->copies.end());
    }
    discord.are_terms =
        discord.are_terms && unexplained <= std::pow(std::min(judgement.allowed, 0.1), 2);
  }
  return discord;
}

// Replicas are compared with each other, so the finding needs no search.
Location locate_strays(const Comparison& comparison) {
  Location location{.pieces = comparison.strays, .certain = !comparison.strays_unsure};
  const Event& stray = comparison.strays.front();
  for (const Part& part : comparison.parts) {
    for (const SketchedShard& piece : part.b.pieces) {
      const auto& copies = piece.shard->copies;
      if (std::ranges::find(copies, stray.record, &Event::record) == copies.end()) continue;
      const Sketch own(stray.tensor());
      const double squares = squared_norm(piece.sketch);
      if (squares == 0) return location;
      const double factor = dot(own, piece.sketch) / squares;
      Sketch rest = own;
      rest.add(piece.sketch, -factor);
      const double gap = squared_norm(own - piece.sketch);
      if (gap > 0 && squared_norm(rest) < gap / 4) location.factor = factor;
      return location;
    }
  }
  return location;
}

}  // namespace

Clue describe_divergence(const StepView& view, const Comparison& comparison,
                         const Judgement& judgement, const std::vector<Comparison>& later) {
  const WholeTensor& tensor = *comparison.b;
  // Another shard can be wrong on all of its copies while this one is wrong on one.
  const bool strays = !comparison.strays.empty() && judgement.symptom != Symptom::non_finite;
  Location location = strays ? locate_strays(comparison)
                             : locate(comparison, judgement, view.run.header().sketch(), later);
  const Discord discord = strays ? find_discord(comparison, judgement) : Discord();
  if (!discord.copies.empty()) location = {.pieces = discord.copies, .certain = true};
  std::vector<Event> culprits = location.pieces;
  for (const Part& part : comparison.parts) {
    for (const SketchedShard& piece : part.b.pieces) {
      if (strays || std::ranges::find(location.pieces, piece.event.record, &Event::record) ==
                        location.pieces.end())
        continue;
      for (const Event& copy : piece.shard->copies) {
        if (copy.fingerprint().hash() == piece.event.fingerprint().hash()) culprits.push_back(copy);
      }
    }
  }

  Clue clue{{.kind = Kind::divergence, .place = place_of(tensor.key, view.step.number)}};
  Finding& finding = clue.finding;
  const auto time_of = [&](const Event& event) { return view.causality.time_of(event); };
  const Event first =
      culprits.empty() ? tensor.shards.front().first() : std::ranges::min(culprits, {}, time_of);
  clue.time = time_of(first);
  finding.place = origin_of(first);
  finding.evidence = {{"relative_error", judgement.error}, {"allowed_error", judgement.allowed}};

  const Ranks suspects = ranks_of(culprits);
  std::string where;
  if (location.certain) {
    finding.ranks = suspects;
    if (view.run.world_size() > 1 && !suspects.empty()) {
      where = " on " +
              (suspects.size() == 1 ? view.run.describe_rank(suspects[0]) : name_ranks(suspects));
    }
  } else {
    finding.evidence.emplace_back("candidate_ranks", suspects);
  }
  std::string looks = appearance(view, judgement, location, finding);
  if (strays && !location.factor) looks = "differs from its replicas";
  if (strays && (!location.certain || !discord.copies.empty()))
    looks = "differs between its replicas";
  finding.message = fmt::format("{}{} {}", subject_of(tensor, finding.place), where, looks);
  describe_cause(comparison, judgement, finding);
  if (!discord.copies.empty()) {
    finding.kind = Kind::replica_mismatch;
    finding.details.emplace_back(discord.are_terms
                                     ? "None agrees with the reference, but their sum or mean does."
                                     : "None of them agrees with the reference.");
    if (discord.are_terms) finding.advice = "The all-reduce over these ranks is missing there.";
  } else if (strays && location.certain) {
    finding.details.emplace_back(
        "The other ranks that hold the same elements agree with the reference.");
  } else if (!strays && !location.factor) {
    describe_extent(view, comparison, location, finding);
  }
  if (!location.certain) {
    finding.details.push_back(fmt::format(
        "The fingerprints cannot tell which of {} is wrong. A reference in the same layout would.",
        name_ranks(suspects)));
  }
  if ((tensor.inputs_guessed && judgement.symptom != Symptom::replicas) ||
      judgement.symptom == Symptom::spot || (judgement.drifted && is_near_the_limit(judgement)))
    finding.confidence = Confidence::likely;
  return clue;
}

void describe_inputs(const WholeTensor& tensor, const Judgement& judgement, Finding& finding) {
  finding.evidence.emplace_back("input_error", judgement.input_error);
  if (is_initial_weight(tensor) || tensor.key.phase == Phase::data) return;
  if (judgement.symptom == Symptom::bits && !is_source(tensor)) {
    finding.details.emplace(finding.details.begin(),
                            "Its inputs are identical in every bit, so it should be too.");
  } else if (judgement.symptom == Symptom::distance) {
    finding.details.insert(
        finding.details.begin(),
        fmt::format("Relative error {:.1e}, from inputs that agree to {:.1e}; {} rounding explains "
                    "up to {:.1e}.",
                    judgement.error, judgement.input_error, name_of(tensor.sample().dtype()),
                    judgement.allowed));
  }
}

}  // namespace rankscope::analysis
