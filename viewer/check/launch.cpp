#include "viewer/check/launch.h"

#include <absl/strings/match.h>
#include <fmt/core.h>

#include <algorithm>

#include "formats/base/terminal.h"
#include "viewer/check/shell/syntax.h"
#include "viewer/check/shell/utilities.h"

namespace rankscope::check {
namespace {

using shell::Command;

std::string base_name(const std::string& word) { return word.substr(word.rfind('/') + 1); }

bool is_training_flag(const std::string& word) {
  static const Names names = {"tensor-model-parallel-size", "pipeline-model-parallel-size",
                              "expert-model-parallel-size", "context-parallel-size",
                              "micro-batch-size",           "global-batch-size",
                              "num-attention-heads"};
  const auto is_one = [](const std::string& flag) {
    return shell::is_flag(flag) && names.contains(flag_name(flag));
  };
  return is_one(word) || std::ranges::any_of(shell::unknown_in(word).flags, is_one);
}

// These take the same flags, but the rules of training do not hold for them.
bool does_not_train(const std::string& program) {
  constexpr std::string_view parts[] = {"infer",      "eval", "generat", "convert", "export",
                                        "preprocess", "hf2",  "2hf",     "server"};
  return !absl::StrContains(program, "train") &&
         std::ranges::any_of(parts, [&](auto part) { return absl::StrContains(program, part); });
}

// Sets the program and its arguments, and returns the launchers' words.
Words split_command(const Words& words, Launch& launch) {
  const auto first_flag = std::ranges::find_if(words, is_training_flag);
  auto program = std::find_if(words.begin(), first_flag, [](const std::string& word) {
    return (word.ends_with(".py") && !word.starts_with('-')) || base_name(word) == "megatron" ||
           base_name(word) == "rankscope";
  });
  for (auto word = words.begin(); word < program && word + 1 < program; ++word) {
    if (*word == "-m" && !word[1].starts_with("torch.") && word[1].find('.') != std::string::npos)
      program = word + 1;
  }
  if (program == first_flag) {
    // The program's name is unknown. The launcher's flags are harmless among its own.
    launch.program = shell::readable(base_name(words[0]));
    launch.arguments = {words.begin() + 1, words.end()};
    return {words.begin(), first_flag};
  }
  launch.program = shell::readable(base_name(*program));
  auto arguments = program + 1;
  if (launch.program.find('.') == std::string::npos && arguments != words.end())
    launch.program += " " + *arguments++;
  launch.arguments = {arguments, words.end()};
  return {words.begin(), program};
}

class WorldFinder {
 public:
  WorldFinder(const Words& launcher, const shell::Script& script, Launch& launch)
      : words_(launcher), script_(script), launch_(launch) {
    // As in `env NAME=VALUE ...` and `docker run -e NAME=VALUE`.
    for (const std::string& word : words_) {
      if (const size_t sign = shell::assignment_sign(word))
        launch.variables[word.substr(0, sign)] = word.substr(sign + 1);
    }
  }

  Size find() {
    const Size one{1};
    if (const Size workers = option({"--worker-num", "--num-processes"}); !workers.absent())
      return workers;
    if (const Size each = option({"--nproc-per-node"});
        !each.absent() || uses({"torchrun", "torch.distributed.run", "torch.distributed.launch"})) {
      if (each.absent() && !hidden().empty()) return {{}, "", hidden()};
      return on_each_node(each.absent() ? Size{1, "torchrun's one process"} : each,
                          first_of({option({"--nnodes"}),
                                    {hidden().empty() ? one.value : std::nullopt, "", hidden()}}));
    }
    if (uses({"deepspeed"})) {
      if (!option({"--hostfile", "-H", "--include", "-i"}).absent())
        return {{}, "", {"DeepSpeed's hosts"}};
      return on_each_node(first_of({option({"--num-gpus"}), devices()}),
                          first_of({option({"--num-nodes"}), one}));
    }
    if (const Size each = variable("NPROC_PER_NODE");
        !each.absent() &&
        (launch_.program.starts_with("megatron ") || !uses({"srun", "mpirun", "mpiexec"}))) {
      return on_each_node(each, first_of({variable("NNODES"), one}));
    }
    if (uses({"mpirun", "mpiexec"})) return option({"-np", "--np", "-n"});
    if (uses({"srun"})) {
      const shell::Environment slurm = shell::slurm_variables(words_, script_.slurm);
      const auto tasks = slurm.find("SLURM_NTASKS");
      return tasks == slurm.end() ? Size{} : count("Slurm's tasks,", tasks->second);
    }
    if (!hidden().empty()) return {{}, "", hidden()};
    if (launch_.program.starts_with("megatron "))
      return devices() * first_of({variable("NNODES"), one});
    return variable("WORLD_SIZE");
  }

 private:
  static Size first_of(std::initializer_list<Size> sizes) {
    const Size* found = std::ranges::find_if_not(sizes, &Size::absent);
    return found == sizes.end() ? Size{} : *found;
  }

  static Size count(const std::string& name, const std::string& text) {
    if (!shell::is_known(text)) return {{}, name, shell::unknown_in(text).names};
    // An elastic job, MIN:MAX, is checked at its largest.
    const auto value = shell::to_integer(text.substr(text.rfind(':') + 1));
    const std::string label = name + " " + text::excerpt(text);
    if (value > 0) return {value, label};
    return {{}, name, {"a number for " + label}};
  }

  [[nodiscard]] bool uses(std::initializer_list<std::string_view> launchers) const {
    return std::ranges::any_of(words_, [&](const std::string& word) {
      return std::ranges::find(launchers, base_name(word)) != launchers.end();
    });
  }

  // Unknown words that may hold the launcher's options, being no option's value.
  [[nodiscard]] Names hidden() const {
    Names names;
    for (size_t i = 0; i < words_.size(); ++i) {
      shell::Unknown unknown = shell::unknown_in(words_[i]);
      const bool is_value =
          i > 0 && words_[i - 1].starts_with('-') && words_[i - 1].find('=') == std::string::npos;
      if (shell::is_only_marks(words_[i]) && (!is_value || !unknown.flags.empty()))
        names.merge(unknown.names);
    }
    return names;
  }

  [[nodiscard]] Size variable(const std::string& name) const {
    const auto found = launch_.variables.find(name);
    return found == launch_.variables.end() ? Size{} : count(name, found->second);
  }

  [[nodiscard]] Size devices() const {
    for (const char* name : {"CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"}) {
      const auto found = launch_.variables.find(name);
      if (found == launch_.variables.end()) continue;
      if (!shell::is_known(found->second)) return count(name, found->second);
      const int64_t listed_devices = std::ssize(shell::split(found->second, ", "));
      if (listed_devices > 0)
        return {listed_devices, fmt::format("the {} in {}", listed_devices, name)};
    }
    return first_of({variable("SLURM_GPUS_PER_NODE"), {{}, "", {"the world size (--world-size)"}}});
  }

  [[nodiscard]] Size option(std::initializer_list<std::string_view> names) const {
    for (size_t i = words_.size(); i-- > 0;) {
      const size_t sign = words_[i].find('=');
      const std::string written = words_[i].substr(0, sign);
      std::string name = written;
      std::ranges::replace(name, '_', '-');
      if (std::ranges::find(names, name) == names.end()) continue;
      const std::string value = sign != std::string::npos ? words_[i].substr(sign + 1)
                                : i + 1 < words_.size()   ? words_[i + 1]
                                                          : "";
      return value == "gpu" || value == "auto" ? devices() : count(written, value);
    }
    return {};
  }

  Size on_each_node(const Size& processes, const Size& nodes) {
    if (const Size visible = devices(); visible.value && processes.above(*visible.value)) {
      launch_.findings.error(fmt::format("{} starts more processes than there are devices: {}",
                                         processes.label, visible.label),
                             "Start one process for each device.");
    }
    if (const Size booked = variable("SLURM_NNODES"); booked.value && nodes.above(*booked.value)) {
      launch_.findings.error(fmt::format("{} waits for more nodes than #SBATCH asks for: {}",
                                         nodes.label, *booked.value),
                             "Take the number from $SLURM_NNODES.");
    }
    return nodes.value == 1 ? processes : processes * nodes;
  }

  const Words& words_;
  const shell::Script& script_;
  Launch& launch_;
};

bool starts_with_flag(const Command& command) { return shell::is_flag(command.words[0]); }

}  // namespace

Names watched_variables() {
  return {"NPROC_PER_NODE",
          "NNODES",
          "WORLD_SIZE",
          "CUDA_VISIBLE_DEVICES",
          "ASCEND_RT_VISIBLE_DEVICES",
          "SLURM_NNODES",
          "SLURM_GPUS_PER_NODE",
          "NPUS_PER_NODE",
          "CUDA_DEVICE_MAX_CONNECTIONS",
          "NVTE_FLASH_ATTN",
          "NVTE_FUSED_ATTN",
          "NVTE_UNFUSED_ATTN"};
}

std::vector<Launch> find_launches(const shell::Script& script) {
  const std::vector<Command>& commands = script.commands;
  if (!commands.empty() && std::ranges::all_of(commands, starts_with_flag)) {
    Launch flags_only{.place = commands[0].place};
    for (const Command& command : commands) {
      std::ranges::copy(command.words, std::back_inserter(flags_only.arguments));
    }
    return {flags_only};
  }
  std::vector<Launch> launches;
  for (size_t i = 0; i < commands.size(); ++i) {
    const Command& command = commands[i];
    if (starts_with_flag(command)) continue;
    Launch launch{
        .place = command.place, .variables = command.variables, .depends_on = command.depends_on};
    const Words launcher = split_command(command.words, launch);
    const bool is_cut = i + 1 < commands.size() && starts_with_flag(commands[i + 1]);
    const bool trains = std::ranges::any_of(command.words, is_training_flag) ||
                        (is_cut && std::ranges::any_of(commands[i + 1].words, is_training_flag)) ||
                        launch.program.starts_with("megatron ");
    if (!trains || does_not_train(launch.program)) continue;
    launch.world = WorldFinder(launcher, script, launch).find();
    if (!launch.arguments.empty() && !shell::is_flag(launch.arguments[0]) &&
        shell::is_known(launch.arguments[0])) {
      const std::string& file = launch.arguments[0];
      if (file.ends_with(".yaml") || file.ends_with(".yml") || file.ends_with(".json"))
        launch.findings.unsettled("the flags that it may hold", {"the settings in " + file});
    }
    if (is_cut) {
      launch.findings.error(
          fmt::format("the command ends before {}, so {} and the flags after it are lost",
                      commands[i + 1].place,
                      text::excerpt(shell::readable(commands[i + 1].words[0]))),
          "End the line before with a backslash, with no blank or comment after it.");
      for (size_t next = i + 1; next < commands.size() && starts_with_flag(commands[next]);
           ++next) {
        std::ranges::copy(commands[next].words, std::back_inserter(launch.arguments));
      }
    }
    if (!script.early_exit.empty() && i >= script.commands_before_exit) {
      if (!launches.empty()) break;
      launch.findings.unsettled("whether the job starts at all",
                                {"a way past the `exit` at " + script.early_exit});
    }
    launches.push_back(std::move(launch));
  }
  return launches;
}

}  // namespace rankscope::check
