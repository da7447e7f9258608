#include "runtime/program.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <filesystem>
#include <string>
#include <vector>

#include "runtime/launch/launcher.h"
#include "runtime/messages.h"
#include "runtime/train/plan.h"

namespace rankscope::runtime {
namespace {

// Returns if the run needs no GPU, or that program is missing. The ranks report bad flags.
void pass_to_cuda_program(const std::vector<std::string>& arguments, char** argv) {
  try {
    if (parse_options(arguments).device != "cuda") return;
  } catch (const std::exception&) {
    return;
  }
  execv((std::filesystem::read_symlink("/proc/self/exe").string() + "-cuda").c_str(), argv);
}

int run(char** argv, const std::vector<std::string>& arguments, const GpuBackend* gpu) {
  if (gpu == nullptr && std::ranges::any_of(arguments, [](const std::string& word) {
        return word.ends_with("cuda");
      }))
    pass_to_cuda_program(arguments, argv);
  if (!World::under_launcher()) {
    const Options options = parse_options(arguments);
    const int ranks =
        options.text_to_print.empty() ? Layout::resolve(options.layout, {}).world_size() : 1;
    if (ranks > 1) {
      if (options.device == "cuda") require_gpu(gpu);
      // The ranks check again, but starting them takes seconds.
      check_outputs(make_plan(options, {}, 0));
      return launch_ranks(ranks, arguments, options.trace.folder);
    }
  }
  listen_for_stop_requests();
  const World world;
  return run_rank(world, arguments, gpu);
}

}  // namespace

int run_program(int argc, char** argv, const GpuBackend* gpu) {
  // A reader that stops reading the progress must not end the training.
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return run(argv, {argv + 1, argv + argc}, gpu);
  } catch (const std::exception& error) {
    // Once training has begun, a rank reports its own failures.
    print_error(error.what());
    return exit_bad_input;
  }
}

}  // namespace rankscope::runtime
