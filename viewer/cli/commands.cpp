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
#include "viewer/analysis/words.h"
#include "viewer/cli/output_file.h"
#include "viewer/report/html.h"
#include "viewer/report/json.h"
#include "viewer/report/junit.h"
#include "viewer/report/profile_text.h"

namespace rankscope::cli {
namespace {

using analysis::shell_word;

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

std::vector<report::MappedRank> map_ranks(const trace::Reader& reader) {
  const analysis::Run run = analysis::Run::attempts(reader).back();
  std::vector<report::MappedRank> ranks;
  for (int64_t rank = 0; rank < run.world_size(); ++rank) {
    const trace::Header* header = run.header_of(rank);
    ranks.push_back({rank, run.describe_rank(rank),
                     header ? analysis::find_integer(header->coordinates(), "pp").value_or(0) : 0,
                     header != nullptr});
  }
  return ranks;
}

template <typename Result>
void write_html(const Result& result, const std::string& command, const trace::Reader& judged,
                const Output& output) {
  if (output.html.empty()) return;
  write_output(output.html, report::to_html(result, {"rankscope " + command, map_ranks(judged)}));
}

analysis::Report diff_runs(const trace::Reader& a, const trace::Reader& b,
                           const DiffArguments& arguments) {
  std::optional<trace::Reader> noise;
  analysis::DiffOptions options{.exact = arguments.exact};
  if (!arguments.noise.empty()) options.noise = &noise.emplace(arguments.noise);
  if (!arguments.tolerances.empty()) options.overrides = analysis::Overrides(arguments.tolerances);
  return analysis::diff(a, b, options);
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
  check_output(output.html, {});
  const trace::Reader reader(folder);
  const analysis::Report result = analysis::explain(reader);
  write_html(result, "explain " + shell_word(folder), reader, output);
  print(result, output);
  return analysis::exit_code(result.verdict);
}

int run_diff(const DiffArguments& arguments, const Output& output) {
  if (arguments.b.empty() == arguments.ranks.empty()) {
    throw InputError("diff needs two traces, or one trace and --ranks I,J");
  }
  check_output(output.html, {arguments.tolerances, output.junit});
  check_output(output.junit, {arguments.tolerances});
  const std::string pair =
      shell_word(arguments.a) + " " +
      (arguments.ranks.empty()
           ? shell_word(arguments.b)
           : fmt::format("--ranks {},{}", arguments.ranks[0], arguments.ranks[1]));
  const auto write_junit = [&](const analysis::Report& result) {
    if (!output.junit.empty()) write_output(output.junit, report::to_junit(result, pair));
  };
  analysis::Report result;
  try {
    const trace::Reader a(arguments.a);
    std::optional<trace::Reader> b;
    if (arguments.ranks.empty()) b.emplace(arguments.b);
    result = b ? diff_runs(a, *b, arguments)
               : analysis::diff_ranks(a, arguments.ranks[0], arguments.ranks[1]);
    write_html(result, "diff " + pair, b ? *b : a, output);
  } catch (const std::exception& error) {
    // CI must not find an earlier run's success in the file.
    write_junit({.summary = error.what()});
    throw;
  }
  write_junit(result);
  print(result, output);
  return analysis::exit_code(result.verdict);
}

int run_profile(const std::string& folder, const std::string& other, const Output& output) {
  check_output(output.html, {});
  const trace::Reader a(folder);
  std::optional<trace::Reader> b;
  if (!other.empty()) b.emplace(other);
  profile::Result result = profile::profile(a);
  if (b) result = profile::compare(std::move(result), profile::profile(*b));
  write_html(result, "profile " + shell_word(folder) + (b ? " " + shell_word(other) : ""),
             b ? *b : a, output);
  print(result, output);
  return analysis::exit_code(result.report.verdict);
}

}  // namespace rankscope::cli
