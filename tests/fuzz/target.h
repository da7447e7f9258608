// What a fuzz target is. libFuzzer drives one under ./dev fuzz, and the test suite replays all.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  const char* name;
  // Makes files of the input in an empty folder, and reads them as the product does. May throw
  // InputError and nothing else.
  void (*read)(std::string_view input, const std::filesystem::path& folder);
  // Valid inputs, beside those in seeds/NAME. May be null.
  Inputs (*make_seeds)(const std::filesystem::path& folder);
};

extern const Target checkpoint_target, container_target, dataset_target, logs_target, pickle_target,
    ring_target, script_target;

Inputs seeds_of(const Target& target);

// The message with which the input is refused; empty if it is read.
std::string refusal_of(const Target& target, std::string_view input);

// An input holds several files with this between them.
inline constexpr std::string_view next_file = "\n--8<--\n";
Inputs split_files(std::string_view input);

// Aborts unless a reader has kept its promise.
void require(bool kept, const char* promise);

}  // namespace rankscope::fuzz
