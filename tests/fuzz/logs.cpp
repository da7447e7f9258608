// A job's logs, through to the report.
#include "tests/fuzz/target.h"
#include "tests/support/files.h"
#include "viewer/logs/explain_logs.h"
#include "viewer/logs/rules.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;

void read(std::string_view input, const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const std::string& log : split_files(input)) {
    paths.push_back(
        test::write_file(folder / ("rank" + std::to_string(paths.size()) + ".log"), log));
  }
  require(!logs::explain_logs(paths).summary.empty(), "a report has a summary");
}

// libFuzzer cannot see inside RE2, and would never find the rules' words.
Inputs make_seeds(const fs::path& /*folder*/) {
  Inputs seeds = {
      std::string("\xff\xfe"
                  "E\0r\0r\0o\0r\0\r\0\x3d\xd8\0\xde",
                  18)};
  for (const auto rules : {logs::model_rules(), logs::cluster_rules(), logs::fact_rules()}) {
    for (const logs::Rule& rule : rules) {
      seeds.push_back(std::string("[rank1]: RuntimeError: ").append(rule.anchors).append(" 1\n"));
    }
  }
  return seeds;
}

}  // namespace

const Target logs_target{"logs", read, make_seeds};

}  // namespace rankscope::fuzz
