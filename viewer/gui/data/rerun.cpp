#include "viewer/gui/data/rerun.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstring>
#include <nlohmann/json.hpp>

#include "formats/base/input_error.h"

namespace rankscope::gui {
namespace {

constexpr const char* program = "rankscope-replay";
constexpr size_t most_output = 1 << 20;

struct Finished {
  int status = 0;
  std::string output;  // both streams
};

// Returns 0 or an error number.
int spawn(std::vector<std::string> words, int output, pid_t& child) {
  std::error_code ignored;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / program;
  words.insert(words.begin(), std::filesystem::exists(beside, ignored) ? beside.c_str() : program);
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  const int error = posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

Finished run(const std::vector<std::string>& words, const Job& job) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw InputError(fmt::format("cannot start {}: {}", program, std::strerror(errno)));
  pid_t child = 0;
  const int error = spawn(words, ends[1], child);
  close(ends[1]);
  Finished finished;
  std::array<char, 4096> buffer{};
  while (error == 0) {
    if (job.cancelled || finished.output.size() > most_output) {
      kill(child, SIGKILL);
      break;
    }
    pollfd waiting{.fd = ends[0], .events = POLLIN};
    if (poll(&waiting, 1, 100) <= 0) continue;
    const ssize_t count = read(ends[0], buffer.data(), buffer.size());
    if (count <= 0) break;
    finished.output.append(buffer.data(), count);
  }
  close(ends[0]);
  if (error != 0) {
    throw InputError(fmt::format("cannot start {}, which should be beside this program: {}",
                                 program, std::strerror(error)));
  }
  waitpid(child, &finished.status, 0);
  return finished;
}

Cell error_cell(const nlohmann::json& output, const char* key, std::string_view suffix = "") {
  if (!output.contains(key)) return {"not recorded", Tone::faint};
  if (output[key].is_null()) return {"not finite", Tone::error, NAN};
  const double value = output[key];
  return {fmt::format("{:.1e}{}", value, suffix), Tone::plain, value};
}

}  // namespace

bool can_rerun(const Selection& selection) {
  return !selection.place.site.empty() && selection.place.step;
}

std::vector<std::string> rerun_arguments(const std::filesystem::path& trace,
                                         const Selection& selection) {
  const analysis::Place& place = selection.place;
  std::vector<std::string> words{std::filesystem::absolute(trace).string(), "--site=" + place.site,
                                 fmt::format("--step={}", place.step.value_or(0))};
  if (selection.rank) words.push_back(fmt::format("--rank={}", *selection.rank));
  if (place.phase == analysis::Phase::forward || place.phase == analysis::Phase::backward)
    words.push_back(fmt::format("--phase={}", name_of(place.phase)));
  return words;
}

Rerun rerun(const std::vector<std::string>& arguments, const Job& job) {
  std::vector<std::string> words = arguments;
  words.emplace_back("--json");
  auto [status, output] = run(words, job);
  if (WIFSIGNALED(status))
    throw InputError(fmt::format("the replay died of a signal: {}", strsignal(WTERMSIG(status))));
  // Libraries may have printed warnings first.
  const auto json = nlohmann::json::parse(
      output.substr(std::min(output.find("{\n"), output.size())), nullptr, false);
  if (WEXITSTATUS(status) > 1 || !json.is_object()) {
    constexpr std::string_view prefix = "rankscope replay: ";
    if (output.starts_with(prefix)) output.erase(0, prefix.size());
    if (output.ends_with('\n')) output.pop_back();
    throw InputError(output.empty() ? "the replay gave no answer" : output);
  }
  Rerun result{.at_fault = json.value("at_fault", ""),
               .operation = fmt::format("{} at {}, on rank {} in step {}, microbatch {}, {}",
                                        json.value("operation", ""), json.value("site", ""),
                                        json.value("rank", 0), json.value("step", int64_t{0}),
                                        json.value("microbatch", 0), json.value("phase", "")),
               .message = json.value("message", ""),
               .errors = {{{"Output", true}, {"Recorded error"}, {"Replayed error"}, {"Allowed"}}}};
  for (const auto& each : json.at("outputs")) {
    result.errors.rows.push_back({{each.value("tensor", "")},
                                  each.contains("recorded_norm_error")
                                      ? error_cell(each, "recorded_norm_error", " (of its norm)")
                                      : error_cell(each, "recorded_error"),
                                  error_cell(each, "kernel_error"),
                                  error_cell(each, "allowed_error")});
  }
  return result;
}

}  // namespace rankscope::gui
