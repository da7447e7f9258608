// Draws results as JSON, in the schema that docs/commands.md specifies.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "viewer/findings/report.h"
#include "viewer/model/summary.h"
#include "viewer/profile/profile.h"

namespace rankscope::report {

using Json = nlohmann::ordered_json;

Json json_of(const analysis::Report& report);
// JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf".
Json json_of(double number);
// Null for empty text, or for no number.
Json or_null(std::string_view text);
Json or_null(std::optional<int64_t> number);

// ASCII only, so that it is safe on a terminal too. Invalid UTF-8 is replaced.
std::string to_string(const Json& json);

std::string to_json(const analysis::Report& report);
std::string to_json(const analysis::Summary& summary);
std::string to_json(const profile::Result& result);

}  // namespace rankscope::report
