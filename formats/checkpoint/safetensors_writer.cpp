#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <stdexcept>

#include "formats/checkpoint/safetensors.h"

namespace rankscope::checkpoint {
namespace {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

SafetensorsWriter::Remainder& SafetensorsWriter::remainder_of(std::string_view name) {
  const auto found = remainders_.find(name);
  if (found == remainders_.end()) {
    throw std::invalid_argument(fmt::format("tensor {} was not listed", name));
  }
  return found->second;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::vector<TensorSpec>& tensors,
                                     const std::map<std::string, std::string>& metadata)
    : file_(path) {
  std::string header = R"({"__metadata__":{)";
  for (const auto& [key, value] : metadata) {
    header += fmt::format("{}{}:{}", header.back() == '{' ? "" : ",", json_string(key),
                          json_string(value));
  }
  header += '}';
  // Wide elements go first, which keeps every tensor aligned.
  int64_t offset = 0;
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const TensorSpec& spec : tensors) {
      const StoredDtype* dtype = find_stored_dtype(spec.dtype);
      if (dtype == nullptr) {
        throw std::invalid_argument(fmt::format("cannot write {} as {}", spec.name, spec.dtype));
      }
      if (dtype->bytes != width) continue;
      int64_t bytes = width;
      for (const int64_t size : spec.shape) bytes *= size;
      if (!remainders_.emplace(spec.name, Remainder{dtype, offset, offset + bytes}).second) {
        throw std::invalid_argument(fmt::format("tensor {} is listed twice", spec.name));
      }
      header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                            json_string(spec.name), spec.dtype, fmt::join(spec.shape, ","), offset,
                            offset + bytes);
      offset += bytes;
    }
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t size = header.size();
  header.insert(0, reinterpret_cast<const char*>(&size), sizeof size);
  file_.write(0, header);
  data_start_ = std::ssize(header);
}

void SafetensorsWriter::append(std::string_view name, std::span<const float> values) {
  const auto [dtype, next, end] = remainder_of(name);
  if (dtype->narrow == nullptr) {
    throw std::invalid_argument(fmt::format("cannot round {} to {}", name, dtype->name));
  }
  if (std::ssize(values) * dtype->bytes > end - next) {
    throw std::invalid_argument(fmt::format("tensor {} gets too many values", name));
  }
  constexpr size_t block_values = size_t{1} << 18;
  std::string buffer;
  while (!values.empty()) {
    const auto block = values.first(std::min(values.size(), block_values));
    buffer.resize(block.size() * dtype->bytes);
    dtype->narrow(block, buffer.data());
    append_stored(name, buffer);
    values = values.subspan(block.size());
  }
}

void SafetensorsWriter::append_stored(std::string_view name, std::string_view bytes) {
  Remainder& remainder = remainder_of(name);
  if (std::ssize(bytes) > remainder.end - remainder.next) {
    throw std::invalid_argument(fmt::format("tensor {} gets too many bytes", name));
  }
  file_.write(data_start_ + remainder.next, bytes);
  remainder.next += std::ssize(bytes);
}

void SafetensorsWriter::finish() {
  for (const auto& [name, remainder] : remainders_) {
    if (remainder.next == remainder.end) continue;
    throw std::logic_error(fmt::format("tensor {} lacks its last {} values", name,
                                       (remainder.end - remainder.next) / remainder.dtype->bytes));
  }
  file_.finish();
}

}  // namespace rankscope::checkpoint
