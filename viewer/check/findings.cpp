#include "viewer/check/findings.h"

#include <fmt/core.h>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"

namespace rankscope::check {

analysis::Finding& Findings::add(analysis::Severity severity, std::string message,
                                 std::string advice) {
  analysis::Finding& finding = list.emplace_back();
  finding.kind = analysis::Kind::config;
  finding.severity = severity;
  finding.message = std::move(message);
  finding.advice = std::move(advice);
  return finding;
}

Size Findings::size(const Flags& flags, std::string_view name, std::optional<int64_t> fallback) {
  const std::string spelling = flags.spelling(name);
  if (Names needs = flags.needs(name); !needs.empty()) return {{}, spelling, std::move(needs)};
  const std::string text = flags.text(name);
  if (flags.find(name) == nullptr || text == "None" || text == "none") {
    return {fallback, fallback ? fmt::format("{} {}", spelling, *fallback) : spelling};
  }
  const auto value = shell::to_integer(text);
  if (value > 0 && value <= INT32_MAX) {
    return {value,
            fmt::format("{} {}{}", spelling, *value, flags.has(name) ? "" : " (the default)")};
  }
  const std::string problem = fmt::format("{} needs a whole number from 1 to {}, not '{}'",
                                          spelling, INT32_MAX, text::excerpt(text));
  if (flags.typed(name)) throw InputError(problem);
  error(problem);
  return {{}, spelling, {"a valid " + spelling}};
}

bool Findings::divides(const Size& divisor, const Size& total, std::string_view why,
                       std::string advice) {
  if (divisor.value == 1 || total.absent()) return true;
  if (!divisor.value || !total.value) {
    const std::string subject = fmt::format("whether {} divides {}", divisor.label, total.label);
    unsettled(subject, divisor.needs);
    unsettled(subject, total.needs);
    return false;
  }
  if (*total.value % *divisor.value == 0) return true;
  const auto with_value = [](const Size& size) {
    return size.label.find(" x ") == std::string::npos
               ? size.label
               : fmt::format("{} = {}", size.label, *size.value);
  };
  analysis::Finding& finding =
      error(fmt::format("{} does not divide {}", with_value(divisor), with_value(total)),
            std::move(advice));
  finding.details.emplace_back(why);
  finding.evidence = {{"divisor", *divisor.value}, {"total", *total.value}};
  return false;
}

void Findings::unsettled(const std::string& subject, const Names& needs) {
  for (const std::string& need : needs) open[need].insert(subject);
}

}  // namespace rankscope::check
