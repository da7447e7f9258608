// Draws results for a terminal. Text from a trace cannot act on the terminal.
#pragma once

#include <string>

#include "viewer/findings/report.h"
#include "viewer/model/summary.h"
#include "viewer/profile/profile.h"

namespace rankscope::report {

struct TextStyle {
  bool colour = false;
  size_t width = 100;
  // Every finding in full, and every tensor of a diff's last step.
  bool verbose = false;
};

std::string to_text(const analysis::Report& report, const TextStyle& style);
std::string to_text(const analysis::Summary& summary, const TextStyle& style);
std::string to_text(const profile::Result& result, const TextStyle& style);

// "Cause" for the first finding if it is an error; otherwise "Also", "Warning" or "Note".
std::string_view label_of(const analysis::Finding& finding, bool first);
// "ranks 0-3, step 2, forward"; empty if it names neither ranks nor a place.
std::string where_text(const analysis::Finding& finding);
// "hang, likely".
std::string kind_text(const analysis::Finding& finding);

// "label  text", with the text made printable and wrapped beside the label.
std::string field(std::string_view label, std::string_view text, const TextStyle& style);

}  // namespace rankscope::report
