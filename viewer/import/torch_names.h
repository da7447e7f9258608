// PyTorch's spellings, which its profiler and its Flight Recorder share.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/trace/trace.pb.h"
#include "viewer/model/collectives/calls.h"

namespace rankscope::imports {

// The start of a name, as valid UTF-8: Protobuf refuses a whole record for one bad byte.
std::string cut_name(std::string_view text, size_t most_bytes = 200);

// From `BFloat16`, `c10::BFloat16` or `long int`.
trace::DType dtype_named(std::string_view name);

using analysis::collective_named;
using analysis::is_point_to_point;

// `TENSOR_GROUP#41`, or `default_pg`: PyTorch numbers its groups, and describes some.
std::string group_label(std::string_view name, std::string_view description);

// From "[0, 1, 2]". None if it is anything else, such as a list that was shortened with "...".
std::vector<uint32_t> parse_ranks(std::string_view text);

// A few bytes can stand for every rank of the job, so the members of its groups have a limit.
class MemberCount {
 public:
  // Throws InputError.
  void add(size_t members);

 private:
  size_t total_ = 0;
};

// The number after "rank" in a file's name; or else, if `any_number`, the last one in it.
std::optional<uint32_t> rank_in_name(const std::filesystem::path& file, bool any_number);

std::string without_digits(const std::filesystem::path& file);

// Record times are then Unix times.
trace::Header converted_header(std::string_view origin, uint32_t rank, uint32_t world_size,
                               uint64_t start_unix_ns);

}  // namespace rankscope::imports
