#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <memory>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "formats/trace/record_shape.h"
#include "viewer/explain/clues.h"
#include "viewer/explain/detectors.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/sketch.h"

namespace rankscope::analysis {
namespace {

bool is_usable(const Record* tensor) {
  return tensor != nullptr && tensor->tensor().has_fingerprint() &&
         is_placed(tensor->tensor().placement()) && count_non_finite(tensor->tensor()) == 0;
}

// One member's part in a reduction.
struct Reduced {
  Event call;
  const Record* input = nullptr;
  const Record* output = nullptr;
};

struct BadReduction {
  Clue clue;
  // Equal where several groups of one name show the same fault: the kind of collective, the group,
  // the site, and whether the inputs were reduced already.
  std::tuple<trace::CollectiveKind, std::string_view, std::string, bool> fault;
};

// Each member's one input and its result; empty unless all members recorded both.
std::vector<Reduced> reduced_by(const Exchange& exchange) {
  const trace::Collective& kind = exchange.collective();
  if (!exchange.absent().empty() || kind.reduce_op() != trace::REDUCE_OP_SUM ||
      (kind.kind() != trace::COLLECTIVE_KIND_ALL_REDUCE &&
       kind.kind() != trace::COLLECTIVE_KIND_REDUCE_SCATTER)) {
    return {};
  }
  std::vector<Reduced> members;
  for (const Event& call : exchange.calls) {
    const trace::Group* group = find_group(call.header(), kind.group());
    const auto inputs = call.rank_step->inputs(*call.record);
    const Record* end = call.rank_step->end_of(*call.record);
    if (group == nullptr || group->ranks_size() != std::ssize(exchange.calls) ||
        inputs.size() != 1 || end == nullptr || end < call.record)
      return {};
    const Record* output = std::find_if(call.record, end, [&](const Record& record) {
      return record.has_tensor() && record.scope() == call.record->id();
    });
    if (output == end || !is_usable(inputs[0]) || !is_usable(output) ||
        call.record->site() != exchange.calls[0].record->site())
      return {};
    members.push_back({call, inputs[0], output});
  }
  return members;
}

// The hash is keyed by global coordinates, as the sketch is.
bool have_same_bits(const trace::Tensor& a, const trace::Tensor& b) {
  return a.fingerprint().hash() != 0 && a.fingerprint().hash() == b.fingerprint().hash() &&
         scale_of(a) == scale_of(b);
}

std::optional<BadReduction> check_reduction(const StepView& view, const Exchange& exchange,
                                            const std::vector<Reduced>& members) {
  if (members.empty()) return std::nullopt;
  // The members' records lie far apart, and prefetching overlaps their cache misses.
  for (const Reduced& member : members) trace::prefetch_sketch(member.input->tensor());
  const bool scatters = exchange.collective().kind() == trace::COLLECTIVE_KIND_REDUCE_SCATTER;
  Sketch expected;
  Sketch scattered;
  double terms = 0;
  for (const Reduced& member : members) {
    const Sketch term(member.input->tensor(), false);
    expected.add(term);
    terms += std::sqrt(squared_norm(term));
    if (scatters) scattered.add(Sketch(member.output->tensor(), false));
  }
  // tolerance = 2 * epsilon * sqrt(members) * (sum of the inputs' norms). Each addition rounds
  // once, in the dtype on the wire, and independent errors add in squares. A sketch also rounds, in
  // fp32.
  const double epsilon =
      std::max({epsilon_of(exchange.collective().dtype()),
                epsilon_of(members[0].output->tensor().dtype()), 8.0 * FLT_EPSILON});
  const double tolerance = 2 * epsilon * std::sqrt(static_cast<double>(members.size())) * terms;
  std::vector<Event> wrong;
  Sketch result;
  const trace::Tensor* right = nullptr;
  for (const Reduced& member : members) {
    const trace::Tensor& output = member.output->tensor();
    if (right != nullptr && (scatters || have_same_bits(output, *right))) continue;
    Sketch own = scatters ? scattered : Sketch(output, false);
    if (squared_distance(own, expected) <= tolerance * tolerance) {
      right = &output;
      continue;
    }
    if (wrong.empty()) result = std::move(own);
    wrong.push_back({member.call.rank_step, member.output});
  }
  const auto all_equal = [&](const Reduced& member) {
    return member.input->tensor().fingerprint().hash() ==
           members[0].input->tensor().fingerprint().hash();
  };
  // The inputs were declared replicas, so summing them only multiplies them.
  const auto& replicas = members[0].input->tensor().placement().replicated_over();
  const bool summed_again =
      terms > 0 && std::ranges::all_of(members, all_equal) &&
      std::ranges::find(replicas, exchange.collective().group()) != replicas.end();
  if (wrong.empty() && !summed_again) return std::nullopt;

  const trace::Collective& collective = exchange.collective();
  BadReduction bad{
      clue_at(view, wrong.empty() ? exchange.calls : wrong, Kind::collective_mismatch)};
  Finding& finding = bad.clue.finding;
  bad.fault = {collective.kind(), collective.group(), finding.place.site, wrong.empty()};
  finding.evidence = evidence_of(collective);
  const std::string call = fmt::format("The {} over {} at {}", name_of(collective.kind()),
                                       collective.group(), finding.place.site);
  if (wrong.empty()) {
    finding.message = fmt::format(
        "{} sums values that are already equal on all members, which multiplies them by {}", call,
        members.size());
    finding.evidence.emplace_back("factor", static_cast<double>(members.size()));
    finding.advice = "This tensor has been reduced already. Remove one of the two reductions.";
    return bad;
  }
  const double factor =
      squared_norm(expected) > 0 ? dot(result, expected) / squared_norm(expected) : 0;
  Sketch rest = result;
  rest.add(expected, -factor);
  const bool multiple =
      squared_norm(rest) <= tolerance * tolerance * std::max(factor * factor, 1.0);
  finding.message = fmt::format("{} does not return the sum of its inputs", call);
  if (squared_norm(result) == 0) {
    finding.details.emplace_back(
        "Its result is all zero, so it ran on another buffer than the one that was filled.");
  } else if (multiple) {
    finding.details.push_back(fmt::format("Its result is {:.4g} times the sum.", factor));
    finding.evidence.emplace_back("factor", factor);
  } else {
    finding.details.push_back(fmt::format("Its result is off by {:.2g} of the inputs' norm.",
                                          std::sqrt(squared_distance(result, expected)) / terms));
  }
  if (scatters) leave_open(finding, exchange.members);
  finding.advice =
      "Check which buffer is reduced, that it is complete by then, and that it is reduced once.";
  return bad;
}

// The term of a sum that this operation reads, unless it is a reduction.
const Record* partial_sum_read_by(const RankStep& rank_step, const Record& operation) {
  if (operation.scope_begin().kind() != trace::SCOPE_KIND_OPERATION) return nullptr;
  for (const Record* input : rank_step.inputs(operation)) {
    const trace::Tensor& tensor = input->tensor();
    // Scalars such as losses are rightly added up locally first.
    if (tensor.reduction() != trace::REDUCTION_BEFORE ||
        tensor.placement().partial_over().empty() || tensor.fingerprint().count() <= 1)
      continue;
    const Record* end = rank_step.end_of(operation);
    if (end == nullptr || end < &operation) continue;
    const bool passes_on = std::any_of(&operation, end, [](const Record& record) {
      return record.tensor().reduction() == trace::REDUCTION_BEFORE &&
             record.tensor().role() != trace::TENSOR_ROLE_LOCAL;
    });
    const bool linear =
        passes_on && std::ranges::all_of(rank_step.inputs(operation), [](const Record* one) {
          return one->tensor().reduction() == trace::REDUCTION_BEFORE;
        });
    // Hooks see both sides of a reduction, and not the call between them.
    const bool reduces =
        has_inferred_inputs(operation) && std::any_of(&operation, end, [](const Record& record) {
          return record.tensor().role() == trace::TENSOR_ROLE_PARAMETER ||
                 record.tensor().reduction() == trace::REDUCTION_AFTER;
        });
    if (!linear && !reduces) return input;
  }
  return nullptr;
}

}  // namespace

Detector reduction_detector() {
  // The members are by exchange. Their records keep their addresses while steps repeat.
  return
      [members = std::vector<std::vector<Reduced>>()](const StepView& view, bool repeats) mutable {
        const std::vector<Exchange>& exchanges = view.causality.exchanges();
        members.resize(exchanges.size());
        std::vector<std::unique_ptr<BadReduction>> found(exchanges.size());
        parallel_for(exchanges.size(), [&](size_t i) {
          if (!repeats) members[i] = reduced_by(exchanges[i]);
          if (auto bad = check_reduction(view, exchanges[i], members[i]))
            found[i] = std::make_unique<BadReduction>(std::move(*bad));
        });
        std::erase(found, nullptr);
        if (found.empty()) return std::vector<Clue>();
        Clue first = found.front()->clue;
        for (const auto& bad : found) {
          if (bad->fault == found.front()->fault)
            add_ranks(first.finding.ranks, bad->clue.finding.ranks);
        }
        return std::vector{first};
      };
}

std::vector<Clue> find_unreduced_sums(const StepView& view) {
  std::vector<Event> unreduced;
  for (const RankStep& rank_step : view.step.rank_steps) {
    for (const Record& record : rank_step.records()) {
      const Record* term = partial_sum_read_by(rank_step, record);
      if (term == nullptr) continue;
      unreduced.push_back({&rank_step, term});
      break;
    }
  }
  if (unreduced.empty()) return {};
  const std::vector<Event> terms = at_first_site(view, unreduced);
  Clue clue = clue_at(view, terms, Kind::collective_mismatch);
  Finding& finding = clue.finding;
  const std::string& group = terms.front().placement().partial_over(0);
  finding.message =
      fmt::format("{} of {} is a partial sum over {}, and is used on {} without its reduction",
                  finding.place.tensor, finding.place.site, group, who(view, finding.ranks));
  finding.evidence = {{"group", group}};
  finding.advice = fmt::format("Add the all-reduce over {} after {}.", group, finding.place.site);
  return {std::move(clue)};
}

std::vector<Clue> find_wrong_gradient_norm(const StepView& view) {
  if (!view.step.finished() || !view.run.header().filters().sites().empty()) return {};
  const WholeTensor* norm = nullptr;
  std::vector<std::pair<double, std::string>> gradients;
  double squares = 0;
  for (const auto& [key, tensor] : view.assembly.tensors()) {
    if (key.name == trace::tensor_names::grad_norm) norm = &tensor;
    if (role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT || key.phase != Phase::backward ||
        key.reduction == trace::REDUCTION_BEFORE || source_name(key.name) != key.name) {
      continue;
    }
    if (tensor.has_terms() || tensor.pending) return {};
    double own = 0;
    for (const Shard& shard : tensor.shards) {
      if (count_non_finite(shard.first().tensor()) > 0) return {};
      own += shard.first().fingerprint().sum_of_squares() /
             std::pow(scale_of(shard.first().tensor()), 2);
    }
    gradients.emplace_back(own, key.site + " " + key.name);
    squares += own;
  }
  if (norm == nullptr || norm->pending || gradients.empty() || squares > FLT_MAX ||
      !view.run.is_whole())
    return {};
  const auto value_of = [](const Event& copy) {
    return copy.fingerprint().sum() / scale_of(copy.tensor());
  };
  std::vector<Event> wrong = norm->shards.front().copies;
  // A float sum over a billion terms can be off by this much.
  std::erase_if(wrong, [&](const Event& copy) {
    return count_non_finite(copy.tensor()) > 0 ||
           std::abs(value_of(copy) - std::sqrt(squares)) <= 2e-4 * std::sqrt(squares);
  });
  if (wrong.empty()) return {};
  Clue clue = clue_at(view, wrong, Kind::contract);
  Finding& finding = clue.finding;
  const double used = value_of(wrong.front());
  finding.message =
      fmt::format("The gradient norm is {:.6g}, but the recorded gradients have a norm of {:.6g}",
                  used, std::sqrt(squares));
  finding.evidence = {{"grad_norm", used}, {"recomputed", std::sqrt(squares)}};
  const double gap = std::abs(squares - used * used);
  const auto& [share, name] = *std::ranges::min_element(
      gradients, {}, [&](const auto& gradient) { return std::abs(gradient.first - gap); });
  if (std::abs(share - gap) < 0.01 * gap) {
    finding.details.push_back(fmt::format("The gap is just {}, {}.", name,
                                          used * used < squares ? "left out" : "counted twice"));
  }
  finding.advice = "Count every shard once and every replica once, over all model-parallel groups.";
  return {std::move(clue)};
}

}  // namespace rankscope::analysis
