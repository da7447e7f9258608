#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "formats/trace/wire.h"
#include "recorder/storage/abi.h"
#include "recorder/storage/settings.h"

namespace rankscope::recorder {

// The Header record, as the job has described itself so far. Changes that make no sense throw
// Failure and leave it as it was.
class RunHeader {
 public:
  explicit RunHeader(const Settings& settings);

  void describe(int32_t section, GivenArray<RankscopeAttribute> attributes);
  void declare_group(const char* name, std::span<const int32_t> ranks);
  void omit(const char* what, const char* why);

  // Encodes the next revision, with the libraries that are loaded by now.
  trace::Bytes next_revision();

 private:
  // Encoded fields of Header, in the order in which their keys first came.
  using Entries = std::vector<std::pair<std::string, trace::Bytes>>;

  void check_room(size_t more) const;

  const Settings& settings_;
  uint32_t revision_ = 0;
  std::string host_;
  uint32_t pid_;
  uint64_t start_time_ns_;
  uint64_t start_unix_ns_;
  std::array<Entries, RANKSCOPE_SECTION_HARDWARE + 1> sections_;
  Entries groups_;
  Entries omissions_;
  Entries environment_;
};

}  // namespace rankscope::recorder
