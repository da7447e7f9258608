#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "formats/base/terminal.h"
#include "formats/checkpoint/safetensors.h"

namespace rankscope::checkpoint {
namespace {

namespace fs = std::filesystem;
namespace dom = simdjson::dom;
using text::refuse;

// Room for about 250,000 tensors in one file.
constexpr uint64_t max_header_bytes = uint64_t{32} << 20;
constexpr size_t max_axes = 16;

struct Entry {
  TensorSpec spec;
  int64_t begin = 0;  // in the data that follows the header
  int64_t end = 0;
};

std::string_view find_header(const fs::path& path, std::string_view file) {
  uint64_t size = 0;
  if (file.size() <= sizeof size) {
    refuse(path, fmt::format("truncated: it has only {} bytes", file.size()));
  }
  std::memcpy(&size, file.data(), sizeof size);
  if (file[sizeof size] != '{') {
    const auto format = text::recognise_binary_format(file);
    refuse(path, format.empty() ? fmt::format("not a safetensors file: it starts with `{}`",
                                              text::excerpt(file, 16))
                                : fmt::format("this is {}, not a safetensors file", format));
  }
  if (size > max_header_bytes) {
    refuse(path, fmt::format("it claims a header of {} bytes, and the limit is {}", size,
                             max_header_bytes));
  }
  if (size > file.size() - sizeof size) {
    refuse(path, fmt::format("truncated: its header takes {} bytes, but the file has {}", size,
                             file.size()));
  }
  return file.substr(sizeof size, size);
}

bool read_sizes(simdjson::simdjson_result<dom::element> value, std::vector<int64_t>& out) {
  dom::array array;
  if (value.get(array) != simdjson::SUCCESS || array.size() > max_axes) return false;
  for (const dom::element item : array) {
    if (item.get(out.emplace_back()) != simdjson::SUCCESS || out.back() < 0) return false;
  }
  return true;
}

Entry parse_entry(const fs::path& path, std::string_view name, dom::element value) {
  const auto fail = [&](std::string_view problem) {
    refuse(path, fmt::format("tensor {} {}", text::excerpt(name, 120), problem));
  };
  Entry entry{{std::string(name)}};
  std::string_view dtype_name;
  std::vector<int64_t> offsets;
  if (value["dtype"].get(dtype_name) != simdjson::SUCCESS ||
      !read_sizes(value["shape"], entry.spec.shape) ||
      !read_sizes(value["data_offsets"], offsets) || offsets.size() != 2) {
    fail(fmt::format("needs a dtype, a shape of up to {} sizes and two data_offsets, but has {}",
                     max_axes, text::excerpt(simdjson::minify(value), 120)));
  }
  entry.spec.dtype = dtype_name;
  entry.begin = offsets[0];
  entry.end = offsets[1];
  const StoredDtype* dtype = find_stored_dtype(dtype_name);
  if (dtype == nullptr) fail("has the unknown dtype " + text::excerpt(dtype_name));

  // Sizes of 0 are left out here, so that no product of the others can overflow later.
  int64_t bytes = dtype->bytes;
  bool overflow = false;
  for (const int64_t size : entry.spec.shape) {
    overflow = overflow || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
  }
  if (std::ranges::count(entry.spec.shape, 0) > 0) bytes = 0;
  if (overflow || bytes != entry.end - entry.begin) {
    fail(fmt::format("is {} [{}], which does not fit its data_offsets {} to {}", dtype_name,
                     fmt::join(entry.spec.shape, ", "), entry.begin, entry.end));
  }
  return entry;
}

std::map<std::string, std::string> parse_metadata(const fs::path& path, dom::element value) {
  std::map<std::string, std::string> metadata;
  if (value.is_null()) return metadata;
  dom::object object;
  if (value.get(object) != simdjson::SUCCESS) refuse(path, "its __metadata__ is not an object");
  for (const auto [key, item] : object) {
    std::string_view content;
    if (item.get(content) != simdjson::SUCCESS) {
      refuse(path, fmt::format("its metadata {} is not a string", text::excerpt(key)));
    }
    metadata.emplace(key, content);
  }
  return metadata;
}

// The format allows neither gaps nor overlaps.
void check_coverage(const fs::path& path, std::vector<Entry>& entries, int64_t data_bytes) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse(path, fmt::format("tensor {} starts at byte {}, but those before it end at {}",
                               text::excerpt(entry.spec.name, 120), entry.begin, covered));
    }
    covered = entry.end;
  }
  if (covered != data_bytes) {
    refuse(path, fmt::format("{}: its tensors take {} bytes, but {} follow the header",
                             covered > data_bytes ? "truncated" : "damaged", covered, data_bytes));
  }
}

}  // namespace

Slice resolve(Slice slice, int64_t rows, int64_t columns) {
  if (slice.rows < 0) slice.rows = rows - slice.first_row;
  if (slice.columns < 0) slice.columns = columns - slice.first_column;
  if (std::min({slice.first_row, slice.first_column, slice.rows, slice.columns}) < 0 ||
      slice.rows > rows - slice.first_row || slice.columns > columns - slice.first_column) {
    throw std::out_of_range(fmt::format("{} x {} elements at ({}, {}) lie outside {} x {}",
                                        slice.rows, slice.columns, slice.first_row,
                                        slice.first_column, rows, columns));
  }
  return slice;
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : path_(path), file_(path) {
  const std::string_view file = file_.bytes();
  const std::string_view header = find_header(path, file);
  const std::string_view data = file.substr(sizeof(uint64_t) + header.size());
  dom::parser parser;
  dom::object object;
  if (const auto error = parser.parse(header.data(), header.size()).get(object)) {
    refuse(path, fmt::format("its header is invalid JSON: {}", simdjson::error_message(error)));
  }
  std::vector<Entry> entries;
  for (const auto [name, value] : object) {
    if (name == "__metadata__") {
      metadata_ = parse_metadata(path, value);
    } else {
      entries.push_back(parse_entry(path, name, value));
    }
  }
  check_coverage(path, entries, std::ssize(data));

  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::tie(entry.spec.name); });
  for (Entry& entry : entries) {
    if (!tensors().empty() && tensors().back().name == entry.spec.name) {
      refuse(path, fmt::format("tensor {} appears twice", text::excerpt(entry.spec.name, 120)));
    }
    data_.push_back(data.data() + entry.begin);
    tensors_.push_back(std::move(entry.spec));
  }
}

const TensorSpec* SafetensorsReader::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors(), name, {}, &TensorSpec::name);
  return found != tensors().end() && found->name == name ? &*found : nullptr;
}

void SafetensorsReader::read(std::string_view name, const Slice& slice,
                             std::span<float> out) const {
  const TensorSpec* spec = find(name);
  if (spec == nullptr) refuse(path(), fmt::format("it has no tensor {}", name));
  const StoredDtype& dtype = *find_stored_dtype(spec->dtype);
  if (dtype.widen == nullptr) {
    refuse(path(), fmt::format("tensor {} is {}, not F32, BF16, F16 or F64", name, dtype.name));
  }
  const int64_t columns = spec->shape.empty() ? 1 : spec->shape.back();
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < spec->shape.size(); ++axis) rows *= spec->shape[axis];
  const Slice part = resolve(slice, rows, columns);
  if (std::ssize(out) != part.rows * part.columns) {
    throw std::invalid_argument(fmt::format("{} x {} elements of {} cannot fill a buffer of {}",
                                            part.rows, part.columns, name, out.size()));
  }
  if (out.empty()) return;
  const char* data = data_[spec - tensors().data()];
  for (int64_t row = 0; row < part.rows; ++row) {
    dtype.widen(data + ((part.first_row + row) * columns + part.first_column) * dtype.bytes,
                out.subspan(row * part.columns, part.columns));
  }
}

}  // namespace rankscope::checkpoint
