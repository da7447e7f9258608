#include "runtime/op/operation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "formats/trace/conventions.h"

namespace rankscope::runtime {

Operation::Operation(Context& context, const char* site, OperationKind kind, Values inputs,
                     int64_t reduction_length, std::span<const RankscopeAttribute> attributes)
    : context_(context), inputs_(std::move(inputs)), place_(context) {
  std::vector<RankscopeId> ids(inputs_.size());
  std::ranges::transform(inputs_, ids.begin(), &Value::id);
  auto scope = sized<RankscopeScope>();
  scope.kind = RANKSCOPE_SCOPE_OPERATION;
  scope.name = kind.name;
  scope.inputs = ids.data();
  scope.input_count = ids.size();
  scope.reduction_length = static_cast<uint64_t>(reduction_length);
  scope.operation_class = kind.operation_class;
  scope.unrecorded_inputs = std::ranges::count_if(
      inputs_, [](const Value& each) { return each.defined() && each.id == 0; });
  scope.attributes = attributes.data();
  scope.attribute_count = attributes.size();
  place_.site(site).enter(scope);
  context_.inject_at_start();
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
  RankscopeWhere where = context_.where();
  if (traits.site != nullptr) where.site = traits.site;
  const int32_t usual_role = where.phase == RANKSCOPE_PHASE_BACKWARD
                                 ? RANKSCOPE_ROLE_ACTIVATION_GRADIENT
                                 : RANKSCOPE_ROLE_ACTIVATION;
  Value value{std::move(data), std::move(placement), where.site, name,
              traits.role.value_or(usual_role)};
  if (!traits.by_product) context_.inject_output(value);
  const bool partial = context_.size(value.placement.partial_over) > 1;
  const Context::Recorded recorded = context_.record(
      where, value, name, partial ? RANKSCOPE_REDUCTION_BEFORE : RANKSCOPE_REDUCTION_NONE,
      traits.row_projections ? RANKSCOPE_TENSOR_ROW_PROJECTIONS : 0);
  value.id = recorded.id;
  if (context_.poisoned()) require_written(value);
  if (recorded.first_non_finite) capture_inputs();
  return value;
}

// No arithmetic makes the NaN whose bits are all set, so it marks memory that nothing wrote.
void Operation::require_written(const Value& output) const {
  const Tensor& data = output.data;
  if (kernels::is_integer(data.dtype())) return;
  const auto bytes = download<std::byte>(data);
  const size_t width = size_of(data.dtype());
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < data.size(); ++i) {
    const bool marked = std::ranges::all_of(std::span(bytes).subspan(i * width, width),
                                            [](std::byte each) { return each == std::byte{0xff}; });
    const int64_t row = i / data.columns();
    if (marked && (rows.empty() || rows.back() != row)) rows.push_back(row);
  }
  if (rows.empty()) return;
  const std::array evidence = {attribute("unwritten_rows", rows.size()),
                               attribute("rows", data.rows()),
                               attribute("first_row", rows.front())};
  fail_check("unwritten", output.name,
             fmt::format("{} of the {} rows of {} were not written, from local row {} on",
                         rows.size(), data.rows(), output.name, rows.front()),
             evidence);
}

void Operation::record_input(const Value& input) const {
  context_.inject_input(input);
  context_.record(context_.where(), input, input.name, RANKSCOPE_REDUCTION_NONE);
}

void Operation::capture_inputs() {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs_[i].defined()) continue;
    context_.record(context_.where(), inputs_[i],
                    fmt::format("{}{}", trace::tensor_names::captured, i).c_str(),
                    RANKSCOPE_REDUCTION_NONE, RANKSCOPE_TENSOR_CAPTURE);
  }
}

size_t Operation::choose(const char* subject, const Preference& preference,
                         std::span<const Candidate> candidates,
                         std::span<const RankscopeAttribute> facts) const {
  const std::string& requested = preference.requested;
  const auto eligible = [&](const Candidate& candidate) {
    return requested.empty() || preference.may_fall_back || candidate.name == requested;
  };
  auto chosen = std::ranges::find(candidates, requested, &Candidate::name);
  if (chosen == candidates.end() || !chosen->refusals.empty()) {
    chosen = std::ranges::find_if(candidates, [&](const Candidate& candidate) {
      return eligible(candidate) && candidate.refusals.empty();
    });
  }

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
