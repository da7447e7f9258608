#include "viewer/import/torch_names.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "formats/base/input_error.h"
#include "formats/trace/chunk.h"
#include "formats/trace/origin.h"

namespace rankscope::imports {
namespace {

constexpr std::string_view digits = "0123456789";

std::optional<uint32_t> rank_at(std::string_view text) {
  uint32_t rank = 0;
  const bool read = std::from_chars(text.begin(), text.end(), rank).ec == std::errc();
  return read && rank < trace::max_world_size ? std::optional(rank) : std::nullopt;
}

}  // namespace

std::string cut_name(std::string_view text, size_t most_bytes) {
  std::string name(text.substr(0, most_bytes));
  trace::repair_utf8({reinterpret_cast<uint8_t*>(name.data()), name.size()});
  return name;
}

trace::DType dtype_named(std::string_view name) {
  using namespace trace;
  static constexpr std::pair<std::string_view, DType> dtypes[] = {{"float", DTYPE_F32},
                                                                  {"bfloat16", DTYPE_BF16},
                                                                  {"half", DTYPE_F16},
                                                                  {"double", DTYPE_F64},
                                                                  {"char", DTYPE_I8},
                                                                  {"signed char", DTYPE_I8},
                                                                  {"byte", DTYPE_U8},
                                                                  {"unsigned char", DTYPE_U8},
                                                                  {"short", DTYPE_I16},
                                                                  {"short int", DTYPE_I16},
                                                                  {"uint16", DTYPE_U16},
                                                                  {"int", DTYPE_I32},
                                                                  {"uint32", DTYPE_U32},
                                                                  {"long", DTYPE_I64},
                                                                  {"long int", DTYPE_I64},
                                                                  {"bool", DTYPE_BOOL},
                                                                  {"float8_e5m2", DTYPE_F8_E5M2},
                                                                  {"float8_e4m3fn", DTYPE_F8_E4M3}};
  absl::ConsumePrefix(&name, "c10::");
  const std::string lower = absl::AsciiStrToLower(name);
  for (const auto& [spelling, dtype] : dtypes) {
    if (spelling == lower) return dtype;
  }
  return DTYPE_UNKNOWN;
}

std::string group_label(std::string_view name, std::string_view description) {
  if (description == "default_pg") return std::string(description);
  return fmt::format("{}#{}", description == "undefined" ? "" : cut_name(description),
                     cut_name(name));
}

std::vector<uint32_t> parse_ranks(std::string_view text) {
  if (text.find_first_not_of("0123456789[], ") != text.npos) return {};
  std::vector<uint32_t> ranks;
  for (const std::string_view word :
       absl::StrSplit(text, absl::ByAnyChar("[], "), absl::SkipEmpty())) {
    const auto rank = rank_at(word);
    if (!rank) return {};
    ranks.push_back(*rank);
  }
  return ranks;
}

void MemberCount::add(size_t members) {
  // At three bytes each, they fit the record of a header.
  constexpr size_t most_members = size_t{1} << 22;
  total_ += members;
  if (total_ > most_members)
    throw InputError("the process groups have more than the limit of 4,194,304 members in all");
}

std::optional<uint32_t> rank_in_name(const std::filesystem::path& file, bool any_number) {
  const std::string name = absl::AsciiStrToLower(file.filename().string());
  if (const size_t word = name.rfind("rank"); word != name.npos) {
    const size_t at = std::min(name.find_first_not_of("-_", word + 4), name.size());
    if (const auto rank = rank_at(std::string_view(name).substr(at))) return rank;
  }
  const size_t last = name.find_last_of(digits);
  if (!any_number || last == name.npos) return std::nullopt;
  return rank_at(std::string_view(name).substr(name.find_last_not_of(digits, last) + 1));
}

std::string without_digits(const std::filesystem::path& file) {
  std::string name = file.filename();
  std::erase_if(name, [](char c) { return absl::ascii_isdigit(c); });
  return name;
}

trace::Header converted_header(std::string_view origin, uint32_t rank, uint32_t world_size,
                               uint64_t start_unix_ns) {
  trace::Header header;
  header.set_writer_version(RANKSCOPE_VERSION);
  header.set_rank(rank);
  header.set_world_size(world_size);
  header.set_start_time_ns(start_unix_ns);
  header.set_start_unix_ns(start_unix_ns);
  header.set_recorded_by(trace::RECORDED_BY_PROGRAM);
  header.set_level(trace::LEVEL_EVENTS);
  trace::add_text(*header.mutable_libraries(), trace::origin_key, origin);
  return header;
}

}  // namespace rankscope::imports
