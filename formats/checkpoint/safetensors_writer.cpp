#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

#include "formats/checkpoint/output_file.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/stored_dtype.h"

namespace rankscope::checkpoint {
namespace {

std::string json_string(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      out += fmt::format("\\u{:04x}", static_cast<unsigned char>(c));
    } else {
      out += c;
    }
  }
  return out + '"';
}

// The bytes of a tensor that are still to be written, counted from the end of the header.
struct Remainder {
  const StoredDtype* dtype = nullptr;
  int64_t next = 0;
  int64_t end = 0;
};

}  // namespace

struct SafetensorsWriter::State {
  explicit State(const std::filesystem::path& path) : file(path) {}

  Remainder& remainder_of(std::string_view name) {
    const auto found = remainders.find(name);
    if (found == remainders.end()) {
      throw std::invalid_argument(fmt::format("tensor {} was not listed", name));
    }
    return found->second;
  }

  OutputFile file;
  int64_t data_start = 0;
  std::map<std::string, Remainder, std::less<>> remainders;
  std::string buffer;
};

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::vector<TensorSpec>& tensors,
                                     const std::map<std::string, std::string>& metadata)
    : state_(std::make_unique<State>(path)) {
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
      if (!state_->remainders.emplace(spec.name, Remainder{dtype, offset, offset + bytes}).second) {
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
  state_->file.write(0, header);
  state_->data_start = std::ssize(header);
}

SafetensorsWriter::SafetensorsWriter(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter& SafetensorsWriter::operator=(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter::~SafetensorsWriter() = default;

void SafetensorsWriter::append(std::string_view name, std::span<const float> values) {
  auto& [dtype, next, end] = state_->remainder_of(name);
  if (dtype->narrow == nullptr) {
    throw std::invalid_argument(fmt::format("cannot round {} to {}", name, dtype->name));
  }
  if (std::ssize(values) * dtype->bytes > end - next) {
    throw std::invalid_argument(fmt::format("tensor {} gets too many values", name));
  }
  constexpr size_t block_values = size_t{1} << 18;
  std::string& buffer = state_->buffer;
  while (!values.empty()) {
    const auto block = values.first(std::min(values.size(), block_values));
    buffer.resize(block.size() * dtype->bytes);
    dtype->narrow(block, buffer.data());
    state_->file.write(state_->data_start + next, buffer);
    next += std::ssize(buffer);
    values = values.subspan(block.size());
  }
}

void SafetensorsWriter::append_stored(std::string_view name, std::string_view bytes) {
  Remainder& remainder = state_->remainder_of(name);
  if (std::ssize(bytes) > remainder.end - remainder.next) {
    throw std::invalid_argument(fmt::format("tensor {} gets too many bytes", name));
  }
  state_->file.write(state_->data_start + remainder.next, bytes);
  remainder.next += std::ssize(bytes);
}

void SafetensorsWriter::finish() {
  for (const auto& [name, remainder] : state_->remainders) {
    if (remainder.next == remainder.end) continue;
    throw std::logic_error(fmt::format("tensor {} lacks its last {} values", name,
                                       (remainder.end - remainder.next) / remainder.dtype->bytes));
  }
  state_->file.finish();
}

}  // namespace rankscope::checkpoint
