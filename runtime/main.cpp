#include <csignal>
#include <exception>
#include <string>
#include <vector>

#include "runtime/launch/launcher.h"
#include "runtime/launch/stop_request.h"
#include "runtime/messages.h"
#include "runtime/train/job.h"
#include "runtime/train/plan.h"

namespace rankscope::runtime {
namespace {

int run(const std::vector<std::string>& arguments) {
  if (!World::under_launcher()) {
    const Options options = parse_options(arguments);
    const int ranks =
        options.text_to_print.empty() ? Layout::resolve(options.layout, {}).world_size() : 1;
    if (ranks > 1) {
      // The ranks check again, but starting them takes seconds.
      check_outputs(make_plan(options, {}, 0));
      return launch_ranks(ranks, arguments, options.trace.folder);
    }
  }
  listen_for_stop_requests();
  const World world;
  return run_rank(world, arguments);
}

}  // namespace
}  // namespace rankscope::runtime

int main(int argc, char** argv) {
  namespace runtime = rankscope::runtime;
  // A reader that stops reading the progress must not end the training.
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return runtime::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    // Once training has begun, a rank reports its own failures.
    runtime::print_error(error.what());
    return runtime::exit_bad_input;
  }
}
