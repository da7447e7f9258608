#include "runtime/op/operation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace rankscope::runtime {

Operation::Operation(Context& context, const char* site, const char* name, Values inputs,
                     int64_t reduction_length, std::span<const RankscopeAttribute> attributes)
    : context_(context), inputs_(std::move(inputs)), place_(context) {
  std::vector<RankscopeId> ids(inputs_.size());
  std::ranges::transform(inputs_, ids.begin(), &Value::id);
  auto scope = sized<RankscopeScope>();
  scope.kind = RANKSCOPE_SCOPE_OPERATION;
  scope.name = name;
  scope.inputs = ids.data();
  scope.input_count = ids.size();
  scope.reduction_length = static_cast<uint64_t>(reduction_length);
  scope.attributes = attributes.data();
  scope.attribute_count = attributes.size();
  place_.site(site).enter(scope);
}

Operation::~Operation() {
  if (std::uncaught_exceptions() <= exceptions_) return;
  try {
    capture_inputs();
  } catch (const std::exception&) {
    // The exception in flight is the one to report.
    rankscope_count_lost(context_.recorder().get(), 1);
  }
}

Value Operation::output(const char* name, Tensor data, Placement placement,
                        const OutputTraits& traits) {
  const RankscopeWhere& where = context_.where();
  const int32_t usual_role = where.phase == RANKSCOPE_PHASE_BACKWARD
                                 ? RANKSCOPE_ROLE_ACTIVATION_GRADIENT
                                 : RANKSCOPE_ROLE_ACTIVATION;
  Value value{std::move(data), std::move(placement), where.site, name,
              traits.role.value_or(usual_role)};
  if (!traits.by_product) context_.inject(value);
  const bool partial = context_.size(value.placement.partial_over) > 1;
  const Context::Recorded recorded = context_.record(
      where, value, name, partial ? RANKSCOPE_REDUCTION_BEFORE : RANKSCOPE_REDUCTION_NONE,
      traits.row_projections ? RANKSCOPE_TENSOR_ROW_PROJECTIONS : 0);
  value.id = recorded.id;
  if (recorded.first_non_finite) capture_inputs();
  return value;
}

void Operation::witness(const Value& input) const {
  context_.record(context_.where(), input, input.name, RANKSCOPE_REDUCTION_NONE);
}

void Operation::capture_inputs() {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs_[i].defined()) continue;
    context_.record(context_.where(), inputs_[i], fmt::format("captured.{}", i).c_str(),
                    RANKSCOPE_REDUCTION_NONE, RANKSCOPE_TENSOR_CAPTURE);
  }
}

size_t Operation::choose(const char* subject, const std::string& requested,
                         std::span<const Candidate> candidates,
                         std::span<const RankscopeAttribute> facts) const {
  const auto eligible = [&](const Candidate& candidate) {
    return requested.empty() || candidate.name == requested;
  };
  const auto chosen = std::ranges::find_if(candidates, [&](const Candidate& candidate) {
    return eligible(candidate) && candidate.refusals.empty();
  });

  std::vector<std::vector<const char*>> refusals(candidates.size());
  std::vector<RankscopeCandidate> described(candidates.size(), sized<RankscopeCandidate>());
  for (size_t i = 0; i < candidates.size(); ++i) {
    for (const std::string& refusal : candidates[i].refusals) {
      refusals[i].push_back(refusal.c_str());
    }
    described[i].name = candidates[i].name.c_str();
    described[i].refusals = refusals[i].data();
    described[i].refusal_count = static_cast<uint32_t>(refusals[i].size());
  }
  auto decision = sized<RankscopeDecision>();
  decision.subject = subject;
  if (!requested.empty()) decision.requested = requested.c_str();
  if (chosen != candidates.end()) decision.chosen = chosen->name.c_str();
  decision.candidates = described.data();
  decision.candidate_count = described.size();
  decision.attributes = facts.data();
  decision.attribute_count = facts.size();
  rankscope_decision(context_.recorder().get(), &context_.where(), &decision);
  if (chosen != candidates.end()) return static_cast<size_t>(chosen - candidates.begin());

  std::vector<std::string> reasons;
  for (const Candidate& candidate : candidates) {
    if (!eligible(candidate)) continue;
    reasons.push_back(fmt::format("{}: {}", candidate.name, fmt::join(candidate.refusals, ", ")));
  }
  throw TrainingFailure(
      fmt::format("no {} back end can run ({})", subject, fmt::join(reasons, "; ")));
}

void Operation::fail_check(const char* rule, const char* tensor, const std::string& message,
                           std::span<const RankscopeAttribute> evidence) const {
  auto check = sized<RankscopeFailedCheck>();
  check.rule = rule;
  check.tensor = tensor;
  check.message = message.c_str();
  check.evidence = evidence.data();
  check.evidence_count = evidence.size();
  rankscope_failed_check(context_.recorder().get(), &context_.where(), &check);
  throw TrainingFailure(message);
}

}  // namespace rankscope::runtime
