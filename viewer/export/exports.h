// Writes a run in other tools' formats. docs/exchange.md specifies them.
#pragma once

#include <absl/strings/str_replace.h>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/base/terminal.h"
#include "viewer/export/selection.h"

namespace rankscope::exports {

// All of these throw InputError, and return sentences on what they wrote and what they left out.
using Notes = std::vector<std::string>;

// Empty for a tensor that is not reduced.
inline std::string_view reduction_name(trace::Reduction reduction) {
  return reduction == trace::REDUCTION_BEFORE  ? "before"
         : reduction == trace::REDUCTION_AFTER ? "after"
                                               : "";
}

// A JSON string. Control characters and invalid UTF-8 show as the escapes of a terminal report.
inline std::string json_text(std::string_view text) {
  return '"' + absl::StrReplaceAll(text::printable(text), {{"\"", "\\\""}, {"\\", "\\\\"}}) + '"';
}

// Chrome's trace event JSON, which Perfetto opens.
Notes write_perfetto(const analysis::Run& run, const Selection& selection,
                     const std::filesystem::path& file);

// One file a tensor, and index.jsonl.
Notes write_npy(const analysis::Run& run, const Selection& selection,
                const std::filesystem::path& folder);

Notes write_safetensors(const analysis::Run& run, const Selection& selection,
                        const std::filesystem::path& file);

// Every table into the folder `path`; or, if one is named, that one into the file `path`.
Notes write_csv(const analysis::Run& run, const Selection& selection, const std::string& table,
                const std::filesystem::path& path);

// The whole trace without token ids, values, paths or host names, as a .tar.gz file.
Notes write_bundle(const trace::Reader& trace, const std::filesystem::path& file);

}  // namespace rankscope::exports
