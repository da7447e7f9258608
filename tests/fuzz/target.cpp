#include "tests/fuzz/target.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "formats/base/input_error.h"
#include "tests/support/files.h"
#include "tests/support/temp_folder.h"

namespace rankscope::fuzz {

namespace fs = std::filesystem;

Inputs seeds_of(const Target& target) {
  Inputs seeds;
  if (target.make_seeds != nullptr) seeds = target.make_seeds(test::TempFolder().path());
  std::error_code has_none;
  for (const auto& entry : fs::directory_iterator(fs::path(SEEDS) / target.name, has_none)) {
    seeds.push_back(test::read_file(entry.path()));
  }
  return seeds;
}

std::string refusal_of(const Target& target, std::string_view input) {
  try {
    target.read(input, test::TempFolder().path());
  } catch (const InputError& error) {
    require(*error.what() != '\0', "a refusal gives its reason");
    return error.what();
  }
  return {};
}

Inputs split_files(std::string_view input) {
  constexpr size_t most_files = 4;
  Inputs files;
  for (size_t at = 0; at <= input.size() && files.size() < most_files;) {
    const size_t end = std::min(input.find(next_file, at), input.size());
    files.emplace_back(input.substr(at, end - at));
    at = end + next_file.size();
  }
  return files;
}

void require(bool kept, const char* promise) {
  if (kept) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace rankscope::fuzz
