#include "viewer/check/shell/utilities.h"

#include <algorithm>

namespace rankscope::check::shell {
namespace {

namespace fs = std::filesystem;
using Output = std::optional<std::string>;

Output print_formatted(const Words& arguments) {
  const std::string& format = arguments[0];
  std::string out;
  size_t next = 1;
  for (bool again = true; again; again = next > 1 && next < arguments.size()) {
    for (size_t at = 0; at < format.size(); ++at) {
      const std::string pair = format.substr(at, 2);
      if (pair == "%s" || pair == "%d") {
        if (next < arguments.size()) out += arguments[next++];
      } else if (pair == "\\n") {
        out += '\n';
      } else if (pair[0] == '%' || pair[0] == '\\') {
        return {};
      } else {
        out += format[at--];
      }
      ++at;
    }
  }
  return out;
}

Output sequence(const Words& arguments) {
  constexpr int64_t largest = 10'000;
  std::vector<int64_t> numbers;
  for (const std::string& argument : arguments) {
    const auto number = to_integer(argument);
    if (!number || *number < 0 || *number > largest) return {};
    numbers.push_back(*number);
  }
  const int64_t step = numbers.size() == 3 ? numbers[1] : 1;
  if (step == 0) return {};
  std::string out;
  for (int64_t i = numbers.size() > 1 ? numbers[0] : 1; i <= numbers.back(); i += step) {
    out += std::to_string(i) + "\n";
  }
  return out;
}

Output path_output(const std::string& name, const Words& arguments, const std::string& folder) {
  std::string path = arguments.back();
  if (name == "realpath" || name == "readlink")
    return (fs::path(folder) / path).lexically_normal().string() + "\n";
  if (arguments.size() > 1 && arguments[0] != "--") return {};
  if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  if (name == "basename") return fs::path(path).filename().string() + "\n";
  return (fs::path(path).has_parent_path() ? fs::path(path).parent_path().string() : ".") + "\n";
}

Output filter(const std::string& name, const Words& arguments, std::string input) {
  const std::string options = join(arguments);
  if (name == "wc" && options == "-l")
    return std::to_string(std::ranges::count(input, '\n')) + "\n";
  if (name == "wc" && options == "-w") return std::to_string(split(input).size()) + "\n";
  if (name == "awk" && options.starts_with("-F") && options.ends_with("{print NF}") &&
      options.find(',') != std::string::npos) {
    return std::to_string(split(input, ",").size()) + "\n";
  }
  if (name != "tr" || arguments.size() != 2 || arguments[0].size() != 1) return {};
  if (arguments[1] != "\\n" && arguments[1].size() != 1) return {};
  std::ranges::replace(input, arguments[0][0], arguments[1] == "\\n" ? '\n' : arguments[1][0]);
  return input;
}

}  // namespace

Output output_of(const Words& words, const Output& input, const std::string& folder,
                 Expander& expander) {
  const std::string& name = words[0];
  Words arguments(words.begin() + 1, words.end());
  const std::string all = join(arguments);
  if (name == "echo") {
    const bool has_option = all.starts_with("-n ") || all.starts_with("-e ");
    return all.substr(has_option ? 3 : 0) + (all.starts_with("-n ") ? "" : "\n");
  }
  if (name == "pwd") return folder + "\n";
  if (name == "cat" && arguments.empty()) return input;
  if (name == "expr" && arguments.size() > 2) return expander.arithmetic(all) + "\n";
  // bc raises to a power with ^, and keeps fractions when asked to.
  if (name == "bc" && arguments.empty() && input &&
      input->find_first_of("^.=") == std::string::npos) {
    return expander.arithmetic(*input) + "\n";
  }
  if (arguments.empty()) return {};
  if (name == "printf") {
    expander.charge(arguments[0].size() * arguments.size());
    return print_formatted(arguments);
  }
  if (!is_known(all + input.value_or(""))) return {};
  if (name == "seq") return sequence(arguments);
  if (name == "dirname" || name == "basename" || name == "realpath" || name == "readlink") {
    return path_output(name, arguments, folder);
  }
  return input ? filter(name, arguments, *input) : Output{};
}

Environment slurm_variables(const Words& options, Environment outer) {
  constexpr std::pair<std::string_view, const char*> names[] = {
      {"--nodes", "SLURM_NNODES"},
      {"-N", "SLURM_NNODES"},
      {"--ntasks", "SLURM_NTASKS"},
      {"-n", "SLURM_NTASKS"},
      {"--ntasks-per-node", "SLURM_NTASKS_PER_NODE"},
      {"--tasks-per-node", "SLURM_NTASKS_PER_NODE"},
      {"--gpus-per-node", "SLURM_GPUS_PER_NODE"},
      {"--gres", "SLURM_GPUS_PER_NODE"}};
  Environment own;
  for (size_t i = 0; i < options.size(); ++i) {
    const std::string& option = options[i];
    const size_t end = is_flag(option) ? std::min(option.find('='), option.size()) : 2;
    const auto* entry =
        std::ranges::find_if(names, [&](auto& one) { return one.first == option.substr(0, end); });
    if (entry == std::end(names)) continue;
    std::string value = option.substr(end < option.size() && is_flag(option) ? end + 1 : end);
    if (value.empty() && i + 1 < options.size()) value = options[++i];
    if (entry->first == "--gres" && !value.starts_with("gpu")) continue;
    own[entry->second] = value.substr(value.rfind(':') + 1);
  }
  const bool counts_tasks = own.contains("SLURM_NTASKS");
  const bool reshapes = own.contains("SLURM_NNODES") || own.contains("SLURM_NTASKS_PER_NODE");
  own.merge(outer);
  if (!counts_tasks && reshapes && own.contains("SLURM_NTASKS_PER_NODE")) {
    const auto nodes = own.find("SLURM_NNODES");
    const std::string product = (nodes == own.end() ? mark({{"$SLURM_NNODES"}}) : nodes->second) +
                                "*" + own["SLURM_NTASKS_PER_NODE"];
    own["SLURM_NTASKS"] = calculate(
        product, {[](const std::string& name) { return mark({{name}}); }, [](auto&, auto&) {}});
  }
  for (const auto& [name, alias] : {std::pair{"SLURM_NNODES", "SLURM_JOB_NUM_NODES"},
                                    {"SLURM_NTASKS", "SLURM_NPROCS"},
                                    {"SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"}}) {
    if (own.contains(name)) own[alias] = own[name];
  }
  return own;
}

Words sbatch_options(std::string_view script) {
  constexpr std::string_view directive = "#SBATCH";
  Words options;
  for (std::string line : split(script, "\n")) {
    if (!line.starts_with(directive)) continue;
    std::erase_if(line, [](char c) { return c == '"' || c == '\''; });
    line = line.substr(directive.size());
    std::ranges::move(split(line.substr(0, line.find('#'))), std::back_inserter(options));
  }
  return options;
}

}  // namespace rankscope::check::shell
