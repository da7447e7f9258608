#include "viewer/explain/audit/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/explain/audit/linear.h"
#include "viewer/explain/clues.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

namespace keys = trace::scope_keys;
namespace names = trace::tensor_names;

// Gradients behind a layer that starts at zero are zero for a few steps, and so is a warm-up's
// rate.
constexpr int64_t steps_to_get_going = 10;

// The squared size of the change that the optimizer computed, or 0 if that cannot be told.
double due_squares(const Update& update) {
  if (role_of(*update.result) == trace::TENSOR_ROLE_UPDATE) return Totals(*update.result).squares;
  const double rate = update.number(keys::lr).value_or(0);
  const WholeTensor* first = update.state_of(names::first_moment);
  const WholeTensor* second = update.state_of(names::second_moment);
  // Further state may compensate for rounding, as Kahan's summation does.
  if (update.state.size() == 2 && is_measured(first) && is_measured(second)) {
    const double count = update.number(keys::update_number).value_or(HUGE_VAL);
    const auto debias = [&](const char* key) {
      return 1 - std::pow(update.number(key).value_or(0), count);
    };
    const Totals v(*second);
    if (v.non_zero == 0 || count < 1) return 0;
    const double root = std::sqrt(v.sum / v.non_zero / debias(keys::beta2)) +
                        update.number(keys::epsilon).value_or(0);
    return Totals(*first).squares * std::pow(rate / debias(keys::beta1) / root, 2);
  }
  if (update.setting(keys::optimizer) != Value("SGD")) return 0;
  const WholeTensor* momentum = update.state_of(names::momentum_buffer);
  const WholeTensor* direction = momentum != nullptr ? momentum : update.gradient();
  return is_measured(direction) ? Totals(*direction).squares * rate * rate : 0;
}

bool is_called(const Assembly& assembly, const std::string& site) {
  const auto& tensors = assembly.tensors();
  for (auto at = tensors.lower_bound({Phase::forward, site});
       at != tensors.end() && at->first.phase == Phase::forward && at->first.site == site; ++at) {
    if (!at->first.name.starts_with(names::evaluation)) return true;
  }
  return false;
}

// The longest path of modules that holds both sites.
std::string common_path(std::string a, std::string_view b) {
  while (!a.empty() && !(b == a || b.starts_with(a + "."))) {
    const size_t dot = a.rfind('.');
    a.resize(dot == std::string::npos ? 0 : dot);
  }
  return a;
}

}  // namespace

// Weights with one complaint.
struct WeightProgress::Group {
  std::vector<const Weight*> members;
  double share = 0;  // of all trainable elements

  [[nodiscard]] Finding finding(Severity severity, Phase phase, std::string_view complaint,
                                std::string advice) const {
    Place place = members.front()->place;
    std::vector<std::string> listed;
    std::string path = place.site;
    for (const Weight* weight : members) {
      path = common_path(std::move(path), weight->place.site);
      listed.push_back(weight->place.site + "." + weight->place.tensor);
    }
    const std::string subject = members.size() == 1 ? listed.front()
                                : share >= 1        ? "Every trainable weight"
                                : path.empty()
                                    ? fmt::format("Each of {} weights", members.size())
                                    : fmt::format("Each of {} weights in {}", members.size(), path);
    place.phase = phase;
    if (members.size() > 1) place.tensor.clear();
    if (!path.empty() || share >= 1) place.site = path.empty() ? "optimizer" : path;
    Finding finding{.kind = Kind::update,
                    .severity = severity,
                    .confidence = Confidence::likely,
                    .place = std::move(place),
                    .message = fmt::format("{} {}", subject, complaint),
                    .evidence = {{"share_of_elements", share}},
                    .advice = std::move(advice)};
    add_lines(finding, "weights", std::move(listed));
    if (members.size() == 1 || share >= 1) finding.details.clear();
    return finding;
  }
};

template <typename Test>
WeightProgress::Group WeightProgress::select(const Test& test) const {
  Group group;
  double all = 0;
  for (const auto& [name, weight] : weights_) {
    if (weight.steps == 0 || weight.elements == 0) continue;
    all += weight.elements;
    if (!test(weight)) continue;
    group.members.push_back(&weight);
    group.share += weight.elements;
  }
  if (all > 0) group.share /= all;
  return group;
}

void WeightProgress::note_update(const StepView& view, const Update& update, Weight& weight) {
  const int64_t step = view.step.number;
  if (weight.steps++ == 0)
    weight.place = {.step = step, .site = update.site, .tensor = update.name};
  const auto optimizer = update.setting(keys::optimizer);
  const bool is_left_out = optimizer == Value(keys::no_optimizer);
  weight.is_held |= optimizer && !is_left_out;
  weight.is_left_out = is_left_out && !weight.is_held;
  const WholeTensor* gradient = update.gradient();
  const bool non_zero =
      gradient != nullptr && (gradient->pending || Totals(*gradient).non_zero > 0);
  weight.gradients += gradient != nullptr ? 1 : 0;
  weight.non_zero_gradients += non_zero ? 1 : 0;
  if (weight.non_zero_gradients == 0 && !weight.is_called)
    weight.is_called = is_called(view.assembly, update.site);
  const auto rate = update.number(keys::lr);
  const bool has_rate = is_left_out || rate.value_or(view.step.metric(keys::lr).value_or(1)) != 0;
  weight.push = {step, non_zero && has_rate, is_left_out ? 0 : due_squares(update)};
}

// Returns the squared distance from the step before, if the trace shows it.
double WeightProgress::note_weight(int64_t step, const WholeTensor& tensor, Weight& weight) {
  const Totals totals(tensor);
  Sketch sketch = sketch_of(tensor);
  double squares = 0;
  if (weight.hash) {
    weight.moved |= totals.hash != *weight.hash;
    if (weight.push && weight.push->should_move) ++weight.pushes;
    if (weight.push && step - weight.seen_in <= 1) {
      squares = squared_distance(sketch, weight.sketch);
      weight.due_squares += weight.push->squares;
      if (weight.push->squares > 0) weight.moved_squares += squares;
    }
  }
  weight.push.reset();
  weight.elements = totals.count;
  weight.dtype = tensor.sample().dtype();
  weight.hash = totals.hash;
  weight.seen_in = step;
  weight.sketch = std::move(sketch);
  return squares;
}

std::optional<Movement> WeightProgress::add_step(const StepView& view,
                                                 std::span<const Update> updates) {
  const int64_t step = view.step.number;
  const bool skipped = view.step.metric(trace::metric_names::skipped) == 1;
  has_skipped_ |= skipped;
  if (const auto rate = view.step.metric(trace::metric_names::lr); rate && !skipped) {
    ++steps_with_rate_;
    is_warming_up_ = steps_with_rate_ > 1 && *rate > highest_rate_;
    highest_rate_ = std::max(highest_rate_, *rate);
  }
  Movement movement;
  double furthest = 0;
  int64_t passes = 0;
  for (const Update& update : updates) {
    Weight& weight = weights_[{update.site, update.name}];
    const auto follow = [&](const WholeTensor* tensor) {
      if (!is_measured(tensor)) return;
      const int64_t pushed_in = weight.push ? weight.push->step : step;
      const double squares = note_weight(step, *tensor, weight);
      movement.distance += squares;
      if (squares <= furthest) return;
      furthest = squares;
      movement.step = pushed_in;
      movement.furthest = update.site;
    };
    const WholeTensor* master = update.state_of(names::master);
    // Once there is a master, only that shows the updates.
    const bool had_master =
        weight.hash && update.before != nullptr && weight.dtype != update.before->sample().dtype();
    if (master == nullptr && !had_master) follow(update.before);
    if (update.result != nullptr && !skipped) note_update(view, update, weight);
    if (!skipped && (master != nullptr || update.weight() != update.before))
      follow(master != nullptr ? master : update.result);
    if (update.terms != nullptr && update.result == nullptr)
      passes =
          std::max<int64_t>(passes, update.terms->shards.back().first().record->microbatch() + 1);
  }
  idle_passes_ += passes;
  movement.distance = std::sqrt(movement.distance);
  return furthest > 0 ? std::optional(std::move(movement)) : std::nullopt;
}

// Hooks record an update in every step of a job that has no optimizer.
std::optional<Finding> WeightProgress::find_no_step(const Run& run) const {
  const bool has_update =
      std::ranges::any_of(weights_, [](const auto& one) { return one.second.steps > 0; });
  if (has_update || has_skipped_ || steps_with_rate_ > 0 || idle_passes_ < steps_to_get_going ||
      !std::ranges::all_of(
          run.members(),
          [](const trace::Process& process) {
            return ended_well(process) && !process.close->interrupted();
          }))
    return std::nullopt;
  return Finding{
      .kind = Kind::update,
      .confidence = Confidence::likely,
      .place = {.step = run.steps().front(), .phase = Phase::optimizer, .site = "optimizer"},
      .message = fmt::format("The job ran {} backward passes, and its optimizer never stepped",
                             with_commas(idle_passes_)),
      .advice = "Look for the call of step(), and at the condition that guards it."};
}

void WeightProgress::find_no_gradient(std::vector<Finding>& findings) const {
  const auto lacks_gradient = [](const Weight& weight) {
    return weight.gradients == 0
               ? weight.steps >= 2 && !weight.moved
               : weight.steps >= steps_to_get_going && weight.non_zero_gradients == 0;
  };
  const Group starved =
      select([&](const Weight& weight) { return weight.is_called && lacks_gradient(weight); });
  if (!starved.members.empty()) {
    const Group all = select([](const Weight& /*weight*/) { return true; });
    const bool most = 2 * starved.members.size() >= all.members.size() || starved.share >= 0.5;
    const bool zero = starved.members.front()->gradients > 0;
    findings.push_back(starved.finding(
        most ? Severity::error : Severity::warning, Phase::backward,
        zero ? "is trainable and in use, and its gradient is zero in every step"
             : "is trainable and in use, and never gets a gradient",
        zero ? "Look for a mask, a factor or a dead activation between it and the loss."
             : "Look for detach(), no_grad, reentrant checkpointing of inputs that need no "
               "gradient, or a result that the loss ignores. If that is intended, freeze it."));
  }
  const Group unused = select([&](const Weight& weight) {
    return !weight.is_called && weight.is_held && weight.steps >= steps_to_get_going &&
           lacks_gradient(weight);
  });
  if (unused.members.empty()) return;
  findings.push_back(unused.finding(Severity::note, Phase::backward,
                                    "is in the optimizer, and no training pass uses it", ""));
}

void WeightProgress::find_no_movement(std::vector<Finding>& findings) const {
  const auto is_stuck = [](const Weight& weight) { return weight.pushes >= 2 && !weight.moved; };
  const Group left_out =
      select([&](const Weight& weight) { return weight.is_left_out && is_stuck(weight); });
  if (!left_out.members.empty()) {
    // Hooks put `modelN.` before the sites of further models. One may only judge the first.
    const auto is_of_further_model = [](const Weight* weight) {
      const std::string& site = weight->place.site;
      return site.starts_with("model") && site.size() > 5 && std::isdigit(site[5]) != 0;
    };
    findings.push_back(left_out.finding(
        std::ranges::all_of(left_out.members, is_of_further_model) ? Severity::warning
                                                                   : Severity::error,
        Phase::optimizer, "gets gradients and is never updated: it is in no optimizer",
        "Build the optimizer after the model has all its weights. To freeze them, set "
        "requires_grad to False."));
    return;
  }
  const bool none_moved =
      std::ranges::none_of(weights_, [](const auto& one) { return one.second.moved; });
  if (none_moved && highest_rate_ == 0 && steps_with_rate_ >= steps_to_get_going) {
    const Group all = select([](const Weight& /*weight*/) { return true; });
    if (all.members.empty()) return;
    findings.push_back(all.finding(Severity::error, Phase::optimizer,
                                   "stays as it was: the learning rate is 0 in every step",
                                   "Check that the scheduler is stepped, and its total of steps."));
    return;
  }
  const Group stuck = select([&](const Weight& weight) {
    const bool is_unknown = weight.due_squares == 0;
    return is_stuck(weight) &&
           (is_unknown ? none_moved && steps_with_rate_ > 0 : weight.can_resolve_updates());
  });
  if (stuck.members.empty()) return;
  findings.push_back(stuck.finding(
      Severity::error, Phase::optimizer, "gets gradients and never moves",
      "The optimizer may hold other tensors than the model does now: build it after moving, "
      "wrapping or loading the model. Or something writes the old values back."));
}

std::optional<Finding> WeightProgress::find_rounding() const {
  // Elements near zero still move, so the share of the squares is about that of the elements.
  constexpr double most_kept = 0.25;
  constexpr double hardly_any = 0.05;
  const Group rounded = select([](const Weight& weight) {
    return weight.pushes >= 2 && weight.moved_squares < most_kept * weight.due_squares &&
           !weight.can_resolve_updates();
  });
  // In fp32 that is the fate of a bias without effect, and says something only of most weights.
  if (rounded.members.empty() ||
      (epsilon_of(rounded.members.front()->dtype) <= FLT_EPSILON && rounded.share < 0.5))
    return std::nullopt;
  double due = 0;
  double moved = 0;
  for (const Weight* weight : rounded.members) {
    due += weight->due_squares;
    moved += weight->moved_squares;
  }
  const bool is_hopeless = rounded.share >= 0.5 && moved < hardly_any * due && !is_warming_up_;
  Finding finding = rounded.finding(
      is_hopeless                  ? Severity::error
      : rounded.share >= most_kept ? Severity::warning
                                   : Severity::note,
      Phase::optimizer,
      fmt::format("loses its updates to rounding in {}", name_of(rounded.members.front()->dtype)),
      "Keep the weights, or masters of them, in fp32, or round stochastically.");
  finding.details.insert(
      finding.details.begin(),
      fmt::format("The weights took up {:.1f}% of the optimizer's changes, in squares.",
                  100 * moved / due));
  finding.evidence.emplace_back("share_kept", moved / due);
  return finding;
}

std::vector<Finding> WeightProgress::conclude(const Run& run) const {
  std::vector<Finding> findings;
  if (auto finding = find_no_step(run)) findings.push_back(std::move(*finding));
  // Without all records, a gradient or a change may only have gone unseen.
  if (!run.is_whole()) return findings;
  find_no_movement(findings);
  find_no_gradient(findings);
  if (auto finding = find_rounding()) findings.push_back(std::move(*finding));
  return findings;
}

}  // namespace rankscope::analysis
