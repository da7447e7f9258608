#include "viewer/diff/describe/resumption.h"

#include <fmt/format.h>

namespace rankscope::analysis {
namespace {

constexpr char shift_key[] = "step_shift";

template <typename Track, typename Find>
std::optional<Resumption> in_either_order(Track& a, Track& b, const Find& find) {
  if (const auto junction = find(a, b))
    return Resumption{*junction, false, junction->step, b.first_step()};
  if (const auto junction = find(b, a))
    return Resumption{*junction, true, a.first_step(), junction->step};
  return std::nullopt;
}

}  // namespace

Finding Resumption::note() const {
  Finding note =
      config_note(fmt::format("{} resumes at step {} of {}; steps were aligned by {}",
                              of_a ? "A" : "B", junction.step, of_a ? "B" : "A", junction.basis()));
  if (shift() != 0) {
    note.details = {fmt::format("Steps have the numbers of B, whose step {} is step {} of A.",
                                step_in_b, step_in_a)};
  }
  note.evidence = {{"resumed", std::string(of_a ? "A" : "B")},
                   {"resumes_at", junction.step},
                   {shift_key, shift()}};
  return note;
}

int64_t step_shift(const Report& report) {
  for (const Finding& finding : report.findings) {
    for (const auto& [key, value] : finding.evidence) {
      if (key == shift_key) return std::get<int64_t>(value);
    }
  }
  return 0;
}

std::vector<int64_t> shifted(std::vector<int64_t> steps, int64_t shift) {
  std::erase_if(
      steps, [&](int64_t step) { return shift > 0 ? step > INT64_MAX - shift : step + shift < 0; });
  for (int64_t& step : steps) step += shift;
  return steps;
}

std::optional<Resumption> find_stated_resumption(const resume::Track& a, const resume::Track& b) {
  return in_either_order(a, b, resume::find_stated_junction);
}

std::optional<Resumption> find_resumption(resume::Track& a, resume::Track& b) {
  return in_either_order(a, b, resume::find_junction);
}

}  // namespace rankscope::analysis
