#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/trace/conventions.h"
#include "viewer/explain/clues.h"
#include "viewer/explain/detectors.h"
#include "viewer/explain/trends.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

// A buffer may be unwritten memory until its first use, so only a change in it is judged.
bool is_non_finite(const Record& record) {
  return record.has_tensor() && count_non_finite(record.tensor()) > 0 && !is_capture(record) &&
         record.tensor().role() != trace::TENSOR_ROLE_BUFFER;
}

bool has_bad_padding(const Record& record) {
  return record.tensor().fingerprint().padding_non_finite_count() > 0 && !is_capture(record) &&
         !record.tensor().infinity_allowed();
}

// The first matching tensor of each process that has one.
std::vector<Event> first_of_each(const StepView& view, bool (*wanted)(const Record&)) {
  std::vector<Event> events;
  for (const RankStep& rank_step : view.step.rank_steps) {
    const auto tensors = rank_step.tensors();
    const auto first = std::ranges::find_if(tensors, wanted);
    if (first != tensors.end()) events.push_back({&rank_step, &*first});
  }
  return events;
}

std::pair<std::string_view, trace::Phase> site_and_phase(const Event& event) {
  return {event.record->site(), event.record->phase()};
}

// Whether other ranks' values could have entered the operation before it made this tensor.
bool communicates(const Event& event) {
  const Record* operation = event.operation();
  if (operation == nullptr || operation->has_collective()) return true;
  if (has_inferred_inputs(*operation) && event.tensor().reduction() == trace::REDUCTION_AFTER)
    return true;
  return std::any_of(operation, event.record,
                     [](const Record& record) { return record.has_collective(); });
}

std::vector<const Record*> inputs_of(const Event& event) {
  const Record* operation = event.operation();
  return operation == nullptr ? std::vector<const Record*>() : event.rank_step->inputs(*operation);
}

// A gradient that a script passes to `backward`, as a pipeline does, is among nobody's inputs.
bool may_be_handed_in(const Event& event, const std::vector<const Record*>& inputs) {
  const auto is_gradient = [](const Record* record) {
    return record->tensor().role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT;
  };
  const Record* operation = event.operation();
  return is_gradient(event.record) && has_inferred_inputs(*operation) &&
         std::ranges::none_of(inputs, is_gradient);
}

// The trace holds every input of its operation, and shows them to be finite.
bool has_finite_inputs(const Event& event) {
  const auto inputs = inputs_of(event);
  return !inputs.empty() && !may_be_handed_in(event, inputs) &&
         event.operation()->scope_begin().unrecorded_inputs() == 0 &&
         std::ranges::all_of(inputs, [](const Record* input) {
           return input->tensor().has_fingerprint() && !is_non_finite(*input) &&
                  !has_bad_padding(*input);
         });
}

bool made_locally(const Event& event) { return !communicates(event) && has_finite_inputs(event); }

// Nothing but its own operation can have made it. Hooks do not see what a peer sends from within a
// module, and neither does anything tell apart ranks that exchange values and all end up with it.
bool is_proven_origin(const std::vector<Event>& origins) {
  return std::ranges::all_of(origins, [&](const Event& origin) {
    return made_locally(origin) || (origins.size() == 1 && has_finite_inputs(origin) &&
                                    !has_inferred_inputs(*origin.operation()));
  });
}

// An input with bad padding: of the event's operation, or of a peer in one of its collectives.
Event bad_padding_before(const StepView& view, const Event& event) {
  const Record* operation = event.operation();
  if (operation == nullptr) return {};
  std::vector<Event> readers{{event.rank_step, operation}};
  for (const Record* call = operation; call < event.record; ++call) {
    const Exchange* exchange = view.causality.exchange_of({event.rank_step, call});
    for (size_t i = 0; exchange != nullptr && i < exchange->calls.size(); ++i) {
      const Event& peer = exchange->calls[i];
      readers.push_back({peer.rank_step, call == operation ? peer.record : peer.operation()});
    }
  }
  for (const Event& reader : readers) {
    if (!reader) continue;
    for (const Record* record : reader.rank_step->inputs(*reader.record)) {
      const Event input{reader.rank_step, record};
      if (has_bad_padding(*record) && view.causality.time_of(input) < view.causality.time_of(event))
        return input;
    }
  }
  return {};
}

// Where the bad padding that led to an event began, on whatever rank, if there is any.
Event padding_source(const StepView& view, const Event& event) {
  Event source;
  for (Event at = event; (at = bad_padding_before(view, at));) source = at;
  return source;
}

std::string what_values(const trace::Tensor& tensor) {
  const trace::Fingerprint& print = tensor.fingerprint();
  if (count_non_finite(tensor) == 0) return "NaN or Inf";
  if (count_non_finite(tensor) == print.nan_count()) return "NaN";
  return print.nan_count() > 0 ? "NaN and Inf" : "Inf";
}

void describe_first_element(const Event& origin, Finding& finding) {
  const trace::Fingerprint& print = origin.fingerprint();
  const trace::Placement& placement = origin.placement();
  const trace::Coordinate& at = print.first_non_finite();
  finding.evidence = {
      {"nan_count", static_cast<int64_t>(print.nan_count())},
      {"inf_count", static_cast<int64_t>(print.positive_inf_count() + print.negative_inf_count())},
      {"elements", static_cast<int64_t>(print.count())}};
  if (print.count() <= 1 && !has_tokens(placement)) return;
  std::string source;
  if (has_tokens(placement)) {
    const Token token = Token::from_key(at.row());
    source = dataset_origin(origin, token);
    finding.evidence.insert(finding.evidence.end(),
                            {{"sample", token.sample}, {"position", token.position}});
  } else {
    finding.evidence.emplace_back("row", static_cast<int64_t>(at.row()));
  }
  finding.evidence.emplace_back("column", static_cast<int64_t>(at.column()));
  finding.details.push_back(
      fmt::format("{} of {} on rank {}; the first at {}{}.",
                  with_commas(static_cast<int64_t>(count_non_finite(origin.tensor()))),
                  counted(static_cast<int64_t>(print.count()), "element"), origin.rank(),
                  describe_element(placement, at.row(), at.column()), source));
}

void describe_spread(const StepView& view, const std::vector<Event>& origins,
                     const std::vector<Event>& firsts, Finding& finding) {
  const auto contacts = view.causality.spread_from(origins);
  std::vector<Event> calls;
  for (const Event& first : firsts) {
    const Event& contact = contacts[view.step.index_of(*first.rank_step)];
    if (has_rank(finding.ranks, first.rank()) || !contact || contact.index() > first.index())
      continue;
    add_rank(finding.victims, first.rank());
    // The last collective before its first bad value is the one that brought it.
    const Record* call = first.record;
    while (call > contact.record &&
           (!call->has_collective() || call->collective().kind() == trace::COLLECTIVE_KIND_SEND))
      --call;
    calls.push_back({first.rank_step, call});
  }
  std::vector<std::string> path;
  const auto key = [](const Event& call) {
    return std::pair(site_and_phase(call), call.collective().group());
  };
  // A receive may be posted long before its values are sent, so their arrival gives the order.
  auto hops = group_events(view, calls, key);
  std::ranges::stable_sort(hops, {}, [&](const std::vector<Event>& hop) {
    uint64_t earliest = UINT64_MAX;
    for (const Event& call : hop) {
      if (const Record* end = call.rank_step->end_of(*call.record))
        earliest = std::min(earliest, view.causality.time_of({call.rank_step, end}));
    }
    return earliest;
  });
  for (const auto& hop : hops) {
    const Record& call = *hop.front().record;
    finding.path.push_back(
        {ranks_of(hop), place_of(call), call.id(),
         fmt::format("{} over {}", name_of(call.collective().kind()), call.collective().group())});
    path.push_back(fmt::format("to {} by the {} at {}", name_ranks(finding.path.back().ranks),
                               finding.path.back().carrier,
                               call.site().empty() ? "no site" : call.site()));
  }
  if (path.empty()) return;
  finding.evidence.emplace_back("path", path);
  const bool cut = path.size() > 3;
  path.resize(std::min<size_t>(path.size(), 3));
  finding.details.push_back(
      fmt::format("It spread {}{}.", fmt::join(path, ", then "), cut ? ", and on from there" : ""));
}

// The operation says that it had no token to count, and a mean over none is 0/0.
bool divides_by_no_tokens(const Event& origin) {
  const Record* operation = origin.operation();
  if (operation == nullptr || origin.fingerprint().nan_count() == 0) return false;
  if (const auto count =
          find_integer(operation->scope_begin().attributes(), trace::scope_keys::counted_tokens))
    return *count == 0;
  if (origin.rank_step->metric(trace::metric_names::counted_tokens, *operation) == 0) return true;
  return std::ranges::any_of(origin.rank_step->inputs(*operation), [](const Record* input) {
    const trace::Fingerprint& print = input->tensor().fingerprint();
    return input->tensor().name() == trace::tensor_names::loss_mask &&
           input->tensor().has_fingerprint() && print.zero_count() == print.count();
  });
}

Clue describe_padding_leak(const StepView& view, const std::vector<Event>& origins) {
  std::vector<Event> sources;
  for (const Event& origin : origins) {
    if (const Event source = padding_source(view, origin)) sources.push_back(source);
  }
  Clue clue = clue_at(view, group_events(view, sources, site_and_phase).front(), Kind::non_finite);
  Finding& finding = clue.finding;
  const Event& source = sources.front();
  const auto count = static_cast<int64_t>(source.fingerprint().padding_non_finite_count());
  finding.message =
      fmt::format("NaN or Inf at padded positions of {} of {} on {} leaks into real values",
                  finding.place.tensor, finding.place.site, who(view, finding.ranks));
  if (!made_locally(source)) finding.confidence = Confidence::likely;
  finding.details = {
      fmt::format("{} of padding, from local row {}.", counted(count, "element"),
                  source.fingerprint().first_padding_non_finite().row()),
      fmt::format("Real values are first hit in {}.", describe(place_of(*origins.front().record)))};
  finding.evidence = {{"padding_non_finite", count}, {"leaks_at", origins.front().record->site()}};
  finding.advice =
      "0 x NaN is NaN, so a mask does not remove it. Select the real rows instead, or write zeros "
      "to the padding.";
  return clue;
}

// Where the trace has holes, the first bad value that it shows need not be the first there was.
void weigh_unseen_sources(const StepView& view, const Event& origin, Finding& finding) {
  const auto is_weight = [](const Record* input) {
    return input->tensor().role() == trace::TENSOR_ROLE_PARAMETER;
  };
  const bool filtered = !view.run.header().filters().sites().empty();
  if (made_locally(origin) && !(filtered && std::ranges::all_of(inputs_of(origin), is_weight)))
    return;
  const Ranks unseen = unseen_peers(view, origin);
  if (unseen.empty() && !filtered && view.run.is_whole()) return;
  const std::string seen =
      fmt::format("{} is first seen in {} of {} on {}", what_values(origin.tensor()),
                  finding.place.tensor, finding.place.site, who(view, finding.ranks));
  finding.confidence = Confidence::unknown;
  finding.advice = fmt::format("Record step {} again, with every rank and site.", view.step.number);
  if (unseen.empty()) {
    finding.message = seen + ", but the trace leaves out what came before";
    if (view.run.world_size() > 1) leave_open(finding, finding.ranks);
    return;
  }
  finding.message = fmt::format("{}, after an exchange with {}, which the trace does not show",
                                seen, name_ranks(unseen));
  finding.victims = std::exchange(finding.ranks, unseen);
  if (unseen.size() > 1 || filtered) leave_open(finding, unseen);
  if (!finding.ranks.empty()) finding.confidence = Confidence::likely;
}

Clue describe_origin(const StepView& view, const std::vector<Event>& origins,
                     const Trends& trends) {
  const Event& origin = origins.front();
  if (padding_source(view, origin)) return describe_padding_leak(view, origins);
  Clue clue = clue_at(view, origins, Kind::non_finite);
  Finding& finding = clue.finding;
  const Record* operation = origin.operation();
  describe_first_element(origin, finding);
  add_source_line(origin, finding);
  if (divides_by_no_tokens(origin)) {
    finding.message =
        fmt::format("0/0: {} {} no counted token and {} by {} own count", who(view, finding.ranks),
                    finding.ranks.size() == 1 ? "holds" : "hold",
                    finding.ranks.size() == 1 ? "divides" : "divide",
                    finding.ranks.size() == 1 ? "its" : "their");
    finding.evidence.emplace_back("counted_tokens", int64_t{0});
    finding.advice =
        view.run.parallel_size(trace::dimensions::cp) > 1
            ? "Sum the loss and the token count over the CP group before dividing."
            : "Every label there is ignored, as when truncation leaves only the prompt. Drop such "
              "samples, or sum the loss and the count over the whole batch before dividing.";
    return clue;
  }
  if (operation != nullptr &&
      (find_integer(operation->scope_begin().attributes(), trace::scope_keys::given_nan) == 1 ||
       origin.rank_step->metric(trace::metric_names::given_nan, *operation) == 1)) {
    finding.message = fmt::format("NaN enters {} on {}, from code that is not recorded",
                                  finding.place.site, who(view, finding.ranks));
    finding.confidence = Confidence::likely;
    finding.advice =
        "That operator was given it. Follow its operands back: to the batch, or to what runs "
        "before the step's first module or outside the chosen sites.";
    return clue;
  }
  const bool has_large_values = describe_inputs(origin, inputs_of(origin), trends, clue);
  const bool overflow = has_large_values && origin.fingerprint().nan_count() == 0;
  finding.message = fmt::format("{} first appears in {} of {} on {}", what_values(origin.tensor()),
                                finding.place.tensor, finding.place.site, who(view, finding.ranks));
  if (overflow) {
    finding.message += fmt::format(": it overflows {}", name_of(origin.tensor().dtype()));
    finding.advice =
        "Compute this in a wider type, scale it first, or lower the learning rate if the values "
        "grew.";
  } else if (origin.tensor().role() == trace::TENSOR_ROLE_PARAMETER ||
             finding.place.phase == Phase::data) {
    finding.advice =
        "No operation made it: check the checkpoint or the data that it was loaded from.";
  } else {
    finding.advice =
        fmt::format("Look in {} for a division by zero, a fully masked row or unwritten memory.",
                    finding.place.site);
    if (operation != nullptr && has_inferred_inputs(*operation) &&
        !find_value(operation->scope_begin().attributes(), trace::scope_keys::source)) {
      finding.advice += fmt::format(
          " To get the operator and its line, run `rankscope record` with --operator-steps {}.",
          view.step.number);
    }
  }
  // Values that are nearly out of range were wrong before they got here.
  if (!is_proven_origin(origins) || has_large_values) finding.confidence = Confidence::likely;
  weigh_unseen_sources(view, origin, finding);
  return clue;
}

// Only the loss or the gradient norm shows it, and every rank shares those.
std::optional<Clue> find_non_finite_metric(const StepView& view) {
  const auto bad = [](const Record& record) {
    return (record.metric().name() == trace::metric_names::loss ||
            record.metric().name() == trace::metric_names::grad_norm) &&
           !std::isfinite(record.metric().value());
  };
  Event first;
  for (const RankStep& rank_step : view.step.rank_steps) {
    for (const Record& record : rank_step.metrics()) {
      if (!first && bad(record)) first = {&rank_step, &record};
    }
  }
  if (!first) return std::nullopt;
  const trace::Metric& metric = first.record->metric();
  return Clue{{.kind = Kind::non_finite,
               .confidence = Confidence::unknown,
               .place = {.step = view.step.number,
                         .phase = metric.name() == trace::metric_names::loss ? Phase::forward
                                                                             : Phase::backward},
               .message = fmt::format(
                   "The {} is {}, but the trace holds no tensor that shows where that began",
                   metric.name(), metric.value()),
               .evidence = {{metric.name(), metric.value()}},
               .advice = fmt::format(
                   "Run it again with --level fingerprint --trace-steps {}, and no site filter.",
                   view.step.number)},
              view.causality.time_of(first)};
}

Clue describe_harmless_padding(const StepView& view, const std::vector<Event>& firsts) {
  Clue clue = clue_at(view, group_events(view, firsts, site_and_phase).front(), Kind::non_finite);
  clue.finding.severity = Severity::warning;
  clue.finding.message =
      fmt::format("Padded positions of {} of {} hold NaN or Inf, which has not reached real values",
                  clue.finding.place.tensor, clue.finding.place.site);
  clue.finding.advice =
      "Write zeros there: any kernel that multiplies by a mask would let it through.";
  return clue;
}

// `trends` holds the steps before this one. `finite` says that its tensors are known to be.
std::vector<Clue> find_non_finite(const StepView& view, const Trends& trends, bool finite) {
  const std::vector<Event> firsts =
      finite ? std::vector<Event>() : first_of_each(view, is_non_finite);
  std::vector<Clue> clues;
  const auto contacts = view.causality.spread_from(firsts);
  std::vector<Event> origins;
  for (const Event& first : firsts) {
    const Event& contact = contacts[view.step.index_of(*first.rank_step)];
    if (!contact || contact.index() > first.index() || made_locally(first) ||
        first.record->phase() == trace::PHASE_DATA)
      origins.push_back(first);
  }
  const auto start = [&](const Event& origin) {
    const Event padding = padding_source(view, origin);
    return site_and_phase(padding ? padding : origin);
  };
  Ranks blamed;
  for (const auto& group : group_events(view, origins, start)) {
    Finding& finding = clues.emplace_back(describe_origin(view, group, trends)).finding;
    if (padding_source(view, group.front()))
      finding.victims = without(ranks_of(group), finding.ranks);
    describe_spread(view, group, firsts, finding);
    add_ranks(blamed, finding.ranks);
  }
  for (Clue& clue : clues) clue.finding.victims = without(clue.finding.victims, blamed);
  if (clues.empty()) {
    if (auto clue = find_non_finite_metric(view)) clues.push_back(std::move(*clue));
  }
  if (clues.empty() && !finite) {
    const std::vector<Event> padding = first_of_each(view, has_bad_padding);
    if (!padding.empty()) clues.push_back(describe_harmless_padding(view, padding));
  }
  return clues;
}

}  // namespace

Detector non_finite_detector() {
  return [trends = Trends()](const StepView& view, bool repeats) mutable {
    std::vector<Clue> clues = find_non_finite(view, trends, repeats);
    add_peaks(view, trends);
    return clues;
  };
}

}  // namespace rankscope::analysis
