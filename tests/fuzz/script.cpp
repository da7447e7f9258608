// A launch script, through to the report of `rankscope check`. It may name the input's other files.
#include "tests/fuzz/target.h"
#include "tests/support/files.h"
#include "viewer/check/check.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;

// A script's paths are opened. Those that would lead out of the folder are spoilt, so that a
// finding does not depend on the machine.
std::string confined(std::string script) {
  static const Inputs ways_out = [] {
    Inputs all = {"../"};
    for (const auto& entry : fs::directory_iterator("/")) all.push_back(entry.path());
    return all;
  }();
  for (const std::string& way : ways_out) {
    for (size_t at = 0; (at = script.find(way, at)) != std::string::npos; ++at)
      script[at + 1] = '_';
  }
  return script;
}

void read(std::string_view input, const fs::path& folder) {
  const Inputs files = split_files(input);
  constexpr const char* names[] = {"train.sh", "common.sh", "config.json", "data.jsonl"};
  for (size_t i = 0; i < files.size(); ++i) test::write_file(folder / names[i], confined(files[i]));
  const check::Result result = check::check(
      {.script = folder / names[0], .script_arguments = {"8"}, .environment = {{"HERE", folder}}});
  require(!result.report.summary.empty(), "a report has a summary");
}

}  // namespace

const Target script_target{"script", read, nullptr};

}  // namespace rankscope::fuzz
