#include "viewer/report/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace rankscope::report {
namespace {

using namespace analysis;

constexpr int schema = 1;

Json value_json(const Value& value) {
  if (const auto* number = std::get_if<double>(&value)) return json_of(*number);
  if (const auto* numbers = std::get_if<std::vector<double>>(&value)) {
    Json list = Json::array();
    for (const double number : *numbers) list.push_back(json_of(number));
    return list;
  }
  return std::visit([](const auto& held) { return Json(held); }, value);
}

Json object_of(const Evidence& evidence) {
  Json object = Json::object();
  for (const auto& [key, value] : evidence) object[key] = value_json(value);
  return object;
}

Json or_null(const std::optional<int64_t>& number) { return number ? Json(*number) : Json(); }
Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

Json findings_json(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    list.push_back({{"kind", name_of(finding.kind)},
                    {"severity", name_of(finding.severity)},
                    {"confidence", name_of(finding.confidence)},
                    {"ranks", finding.ranks},
                    {"victims", finding.victims},
                    {"step", or_null(finding.place.step)},
                    {"microbatch", or_null(finding.place.microbatch)},
                    {"phase", or_null(name_of(finding.place.phase))},
                    {"site", or_null(finding.place.site)},
                    {"tensor", or_null(finding.place.tensor)},
                    {"message", finding.message},
                    {"details", finding.details},
                    {"evidence", object_of(finding.evidence)},
                    {"advice", finding.advice}});
  }
  return list;
}

}  // namespace

Json json_of(double number) {
  if (std::isfinite(number)) return number;
  return std::isnan(number) ? "nan" : number > 0 ? "inf" : "-inf";
}

Json json_of(const Report& report) {
  Json json = {{"schema", schema},
               {"verdict", name_of(report.verdict)},
               {"summary", report.summary},
               {"findings", findings_json(report.findings)}};
  if (!report.agreement) return json;
  const Agreement& agreement = *report.agreement;
  json["compared"] = agreement.compared;
  json["unmatched"] = agreement.unmatched;
  json["exact"] = agreement.exact;
  json["blind_from_step"] = or_null(agreement.blind_from_step);
  json["steps"] = Json::array();
  for (const StepAgreement& step : agreement.steps) {
    json["steps"].push_back({{"step", step.step},
                             {"worst_error", json_of(step.worst_error)},
                             {"worst_tensor", or_null(step.worst_tensor)},
                             {"detectable_error", json_of(step.detectable_error)}});
  }
  return json;
}

std::string to_string(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

std::string to_json(const Report& report) { return to_string(json_of(report)); }

std::string to_json(const Summary& summary) {
  return to_string({{"schema", schema},
                    {"ranks", summary.ranks},
                    {"steps", summary.steps},
                    {"events", summary.events},
                    {"tensors", summary.tensors},
                    {"launches", summary.launches},
                    {"collectives", summary.collectives},
                    {"decisions", summary.decisions},
                    {"lost_records", summary.lost_records},
                    {"world_size", summary.world_size},
                    {"attempts", summary.attempts},
                    {"bytes", summary.bytes},
                    {"seconds", summary.seconds},
                    {"run_id", summary.run_id},
                    {"writer_version", summary.writer_version},
                    {"level", summary.level},
                    {"ending", summary.ending},
                    {"first_loss", summary.first_loss ? json_of(*summary.first_loss) : Json()},
                    {"last_loss", summary.last_loss ? json_of(*summary.last_loss) : Json()},
                    {"filters", object_of(summary.filters)},
                    {"config", object_of(summary.config)},
                    {"layout", object_of(summary.layout)},
                    {"libraries", object_of(summary.libraries)},
                    {"findings", findings_json(summary.gaps)}});
}

}  // namespace rankscope::report
