#include "viewer/cli/commands.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "formats/input_error.h"
#include "formats/text/terminal.h"
#include "viewer/analysis/diff/diff.h"
#include "viewer/analysis/explain/explain.h"
#include "viewer/analysis/run.h"
#include "viewer/report/json.h"
#include "viewer/report/text.h"

namespace rankscope::cli {
namespace {

report::TextStyle terminal_style(const Output& output) {
  report::TextStyle style{.verbose = output.verbose};
  if (isatty(STDOUT_FILENO) == 0) return style;
  const char* terminal = std::getenv("TERM");
  style.colour = std::getenv("NO_COLOR") == nullptr && terminal != nullptr &&
                 std::string_view(terminal) != "dumb";
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
    style.width = std::min<size_t>(size.ws_col, 120);
  return style;
}

template <typename Result>
void print(const Result& result, const Output& output) {
  fmt::print("{}", output.json ? report::to_json(result)
                               : report::to_text(result, terminal_style(output)));
}

int deliver(const analysis::Report& result, const Output& output) {
  print(result, output);
  return analysis::exit_code(result.verdict);
}

}  // namespace

int run_info(const std::string& folder, const Output& output) {
  const analysis::Summary summary = analysis::summarize(trace::Reader(folder));
  print(summary, output);
  return summary.gaps.empty() ? 0 : 2;
}

int run_dump(const std::string& folder, const report::DumpFilter& filter) {
  const trace::Reader reader(folder);
  report::dump(reader, filter, stdout);
  const std::vector<trace::Damage> damage = reader.damage();
  for (const trace::Damage& part : damage)
    fmt::print(stderr, "rankscope: {}\n", text::printable(part.message));
  return damage.empty() ? 0 : 2;
}

int run_explain(const std::string& folder, const Output& output) {
  return deliver(analysis::explain(trace::Reader(folder)), output);
}

int run_diff(const DiffArguments& arguments, const Output& output) {
  if (arguments.b.empty() == arguments.ranks.empty()) {
    throw InputError("diff needs two traces, or one trace and --ranks I,J");
  }
  const trace::Reader a(arguments.a);
  if (!arguments.ranks.empty())
    return deliver(analysis::diff_ranks(a, arguments.ranks[0], arguments.ranks[1]), output);

  const trace::Reader b(arguments.b);
  std::optional<trace::Reader> noise;
  analysis::DiffOptions options{.exact = arguments.exact};
  if (!arguments.noise.empty()) options.noise = &noise.emplace(arguments.noise);
  if (!arguments.tolerances.empty()) options.overrides = analysis::Overrides(arguments.tolerances);
  return deliver(analysis::diff(a, b, options), output);
}

}  // namespace rankscope::cli
