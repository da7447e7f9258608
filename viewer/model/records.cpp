#include "viewer/model/records.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "formats/base/codes.h"
#include "formats/base/floats.h"
#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

// A newer writer may use values that this reader does not know.
std::string_view name_in(std::span<const std::string_view> names, int value) {
  return value >= 0 && value < std::ssize(names) ? names[value] : names[0];
}

}  // namespace

TensorKey TensorKey::of(const Record& record) {
  return {phase_of(record), record.site(),           record.tensor().name(),
          record.call(),    record.recompute_pass(), record.tensor().reduction()};
}

Value value_of(const trace::Attribute& attribute) {
  if (attribute.has_integer()) return int64_t{attribute.integer()};
  if (attribute.has_real()) return attribute.real();
  return attribute.text();
}

Evidence evidence_of(const Attributes& attributes) {
  Evidence evidence;
  for (const auto& attribute : attributes) {
    evidence.emplace_back(attribute.key(), value_of(attribute));
  }
  return evidence;
}

std::optional<Value> find_value(const Attributes& attributes, std::string_view key) {
  for (const auto& attribute : attributes) {
    if (attribute.key() == key) return value_of(attribute);
  }
  return std::nullopt;
}

std::optional<int64_t> find_integer(const Attributes& attributes, std::string_view key) {
  for (const auto& attribute : attributes) {
    if (attribute.key() == key && attribute.has_integer()) return attribute.integer();
  }
  return std::nullopt;
}

Phase phase_of(const Record& record) {
  return trace::Phase_IsValid(record.phase()) ? static_cast<Phase>(record.phase()) : Phase::none;
}

Place place_of(const Record& record) {
  Place place{.phase = phase_of(record), .site = record.site()};
  if (record.step() >= 0) place.step = record.step();
  if (record.microbatch() >= 0) place.microbatch = record.microbatch();
  if (record.has_tensor()) place.tensor = record.tensor().name();
  if (record.has_failed_check()) place.tensor = record.failed_check().tensor();
  return place;
}

const google::protobuf::RepeatedField<uint64_t>& inputs_of(const Record& record) {
  return record.has_collective() ? record.collective().inputs() : record.scope_begin().inputs();
}

bool is_operation(const Record& record) {
  return record.has_collective() || record.scope_begin().kind() == trace::SCOPE_KIND_OPERATION;
}

bool is_capture(const Record& record) {
  return record.tensor().role() == trace::TENSOR_ROLE_LOCAL &&
         record.tensor().name().starts_with(trace::tensor_names::captured);
}

bool fell_back(const trace::Decision& decision) {
  if (!decision.requested().empty()) return decision.chosen() != decision.requested();
  return !decision.candidates().empty() && decision.candidates(0).name() != decision.chosen() &&
         !decision.candidates(0).refusals().empty();
}

// Elements in (0, 1] sum to their count only if each is 1.
bool is_binary(const trace::Fingerprint& print) {
  const auto ones = static_cast<double>(print.count() - print.zero_count());
  return print.count() == 0 ||
         (print.min() >= 0 && print.max() <= 1 && std::abs(print.sum() - ones) <= 1e-7 * ones);
}

uint64_t count_non_finite(const trace::Tensor& tensor) {
  const trace::Fingerprint& print = tensor.fingerprint();
  return print.nan_count() +
         (tensor.infinity_allowed() ? 0 : print.positive_inf_count() + print.negative_inf_count());
}

double peak_of(const trace::Fingerprint& fingerprint) {
  if (fingerprint.min() > fingerprint.max()) return 0;
  return std::max(std::abs(fingerprint.min()), std::abs(fingerprint.max()));
}

std::string_view name_of(trace::DType dtype) { return dtype_traits(dtype).name; }

std::string_view name_of(trace::CollectiveKind kind) {
  static constexpr std::string_view names[] = {
      "collective", "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast",
      "reduce",     "gather",     "scatter",    "barrier",        "send",       "receive"};
  return name_in(names, kind);
}

std::string_view name_of(trace::Level level) {
  static constexpr std::string_view names[] = {"unknown", "events", "fingerprint", "full"};
  return name_in(names, level);
}

namespace {

FloatFormat format_of(trace::DType dtype) {
  switch (dtype) {
    case trace::DTYPE_F64:
      return f64_format;
    case trace::DTYPE_F32:
      return f32_format;
    case trace::DTYPE_F16:
      return f16_format;
    case trace::DTYPE_BF16:
      return bf16_format;
    case trace::DTYPE_F8_E4M3:
      return f8_e4m3_format;
    case trace::DTYPE_F8_E5M2:
      return f8_e5m2_format;
    default:
      return {0, f64_format.largest};
  }
}

}  // namespace

double epsilon_of(trace::DType dtype) { return format_of(dtype).epsilon; }
double largest_of(trace::DType dtype) { return format_of(dtype).largest; }

std::string describe(const trace::Collective& collective) {
  const auto kind = collective.kind();
  const bool receives = kind == trace::COLLECTIVE_KIND_RECEIVE;
  std::string text =
      fmt::format("{} {} of group {}", name_of(kind), collective.sequence(), collective.group());
  if (receives || kind == trace::COLLECTIVE_KIND_SEND) {
    text += fmt::format(" {} rank {}", receives ? "from" : "to", collective.peer());
  }
  if (kind == trace::COLLECTIVE_KIND_BARRIER) return text;
  const auto count =
      static_cast<int64_t>(receives ? collective.receive_count() : collective.send_count());
  return fmt::format("{} ({})", text,
                     counted(count, fmt::format("{} element", name_of(collective.dtype()))));
}

std::string site_family(std::string_view site) {
  std::vector<std::string_view> parts = absl::StrSplit(site, '.');
  for (std::string_view& part : parts) {
    if (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)) part = "*";
  }
  return absl::StrJoin(parts, ".");
}

}  // namespace rankscope::analysis
