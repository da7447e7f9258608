// libFuzzer's entry points, for the target that TARGET names.
#include <csignal>
#include <string>

#include "tests/fuzz/target.h"
#include "tests/support/files.h"

using namespace rankscope;

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.

// Puts the seeds into the corpus, if the first argument is such a folder.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  // ./dev fuzz sets a limit on CPU time. libFuzzer takes SIGUSR1 as a request to finish.
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
  if (*count < 2 || !std::filesystem::is_directory((*arguments)[1])) return 0;
  int number = 0;
  for (const std::string& seed : fuzz::seeds_of(fuzz::TARGET)) {
    test::write_file((*arguments)[1] + ("/seed-" + std::to_string(number++)), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  fuzz::refusal_of(fuzz::TARGET, {data, size});
  return 0;
}

// NOLINTEND(readability-identifier-naming)
