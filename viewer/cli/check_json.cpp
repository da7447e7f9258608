#include <nlohmann/json.hpp>

#include "viewer/cli/check_report.h"
#include "viewer/report/json.h"

namespace rankscope::cli {
namespace {

using report::Json;
using report::or_null;

Json json_of(const check::Layout& layout, bool sequence_parallel) {
  Json json = {{"world_size", layout.world}};
  Json groups = Json::object();
  for (const check::Axis& axis : layout.axes) {
    json[axis.name] = axis.size;
    if (axis.size > 1) groups[axis.name] = axis.groups(layout.world);
  }
  json["sequence_parallel"] = sequence_parallel;
  json["virtual_stages"] = layout.virtual_stages;
  json["microbatches"] = layout.microbatches ? Json(*layout.microbatches) : Json();
  json["groups"] = std::move(groups);
  return json;
}

Json json_of(const check::Attention& attention) {
  Json candidates = Json::array();
  for (const backends::Candidate& candidate : attention.selection.candidates) {
    candidates.push_back({{"name", candidate.name},
                          {"reasons", candidate.reason_texts()},
                          {"conditions", candidate.conditions}});
  }
  return {{"problem", attention.problem}, {"candidates", candidates}};
}

}  // namespace

std::string to_json(const check::Result& result) {
  Json json = report::json_of(result.report);
  json["framework"] = or_null(result.framework);
  json["program"] = or_null(result.program);
  json["place"] = or_null(result.place);
  json["unknown"] = result.unknown;
  json["taken_as_unset"] = result.taken_as_unset;
  json["from_environment"] = result.from_environment;
  json["layout"] = result.layout ? json_of(*result.layout, result.sequence_parallel) : Json();
  json["attention"] = result.attention ? json_of(*result.attention) : Json();
  Json& all = json["data"] = Json::array();
  for (const check::DataSummary& data : result.data) {
    all.push_back({{"path", data.path},
                   {"format", data.format},
                   {"sequences", data.sequences},
                   {"tokens", data.tokens},
                   {"largest_id", data.largest_id}});
  }
  json["train_command"] = result.small_run ? Json(result.small_run->command) : Json();
  return report::to_string(json);
}

}  // namespace rankscope::cli
