#include "formats/dataset/indexed_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <string_view>

#include "formats/base/terminal.h"

namespace rankscope::dataset {
namespace {

using text::refuse;

static_assert(std::endian::native == std::endian::little, "the files are little-endian");

constexpr std::string_view magic{"MMIDIDX\0\0", 9};
constexpr size_t header_bytes = 34;
constexpr int64_t entries_between_releases = 1 << 20;

// Nothing in an index is aligned.
template <typename T>
T load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void widen(const char* from, std::span<int64_t> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 ids keep their sign.
    to[i] = static_cast<int64_t>(load<T>(from + i * sizeof(T)));
  }
}

// Lanes of a fixed number let the compiler vectorise this at -O2.
template <typename T>
IdRange range_of(const char* from, int64_t count) {
  constexpr int64_t lanes = 16 / sizeof(T);
  std::array<T, lanes> least;
  least.fill(load<T>(from));
  std::array<T, lanes> most = least;
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) {
    const auto block = load<std::array<T, lanes>>(from + at * sizeof(T));
    for (int64_t i = 0; i < lanes; ++i) {
      least[i] = block[i] < least[i] ? block[i] : least[i];
      most[i] = block[i] > most[i] ? block[i] : most[i];
    }
  }
  T low = std::ranges::min(least);
  T high = std::ranges::max(most);
  for (; at < count; ++at) {
    low = std::min(low, load<T>(from + at * sizeof(T)));
    high = std::max(high, load<T>(from + at * sizeof(T)));
  }
  return {static_cast<int64_t>(low), static_cast<int64_t>(high)};
}

}  // namespace

struct IndexedFile::ElementType {
  std::string_view name;
  int64_t bytes;
  bool floating;
  void (*widen)(const char* from, std::span<int64_t> to);
  IdRange (*range)(const char* from, int64_t count);
};

IndexedFile::IndexedFile(const std::filesystem::path& prefix)
    : index_path_(prefix.native() + ".idx"),
      data_path_(prefix.native() + ".bin"),
      index_(index_path_),
      data_(data_path_) {
  read_header();
  check_sequences();
  check_document_boundaries();
  if (type_->floating) check_whole_numbers();
}

void IndexedFile::read_header() {
  const std::string_view bytes = index_.bytes();
  if (bytes.starts_with("TNTIDX")) {
    refuse(index_path_,
           "this is the old `lazy` or `cached` index format; preprocess with --dataset-impl mmap");
  }
  if (!magic.starts_with(bytes.substr(0, magic.size()))) {
    const auto format = text::recognise_binary_format(bytes);
    refuse(index_path_,
           format.empty() ? fmt::format("not a Megatron index: bad magic \"{}\" instead of MMIDIDX",
                                        text::printable(bytes.substr(0, magic.size())))
                          : fmt::format("not a Megatron index: bad magic, that of {}", format));
  }
  if (bytes.size() < header_bytes) {
    refuse(index_path_, fmt::format("truncated: it has {} bytes, and the header alone takes {}",
                                    bytes.size(), header_bytes));
  }
  if (const auto version = load<uint64_t>(&bytes[9]); version != 1) {
    refuse(index_path_, fmt::format("index version {} is unknown; only 1 exists", version));
  }

  static constexpr ElementType types[] = {
      {"uint8", 1, false, widen<uint8_t>, range_of<uint8_t>},
      {"int8", 1, false, widen<int8_t>, range_of<int8_t>},
      {"int16", 2, false, widen<int16_t>, range_of<int16_t>},
      {"int32", 4, false, widen<int32_t>, range_of<int32_t>},
      {"int64", 8, false, widen<int64_t>, range_of<int64_t>},
      {"float64", 8, true, widen<double>, range_of<double>},
      {"float32", 4, true, widen<float>, range_of<float>},
      {"uint16", 2, false, widen<uint16_t>, range_of<uint16_t>}};
  const size_t code = load<uint8_t>(&bytes[17]);
  if (code < 1 || code > std::size(types)) {
    refuse(index_path_, fmt::format("dtype code {} is unknown; Megatron has 1 to 8", code));
  }
  type_ = &types[code - 1];

  const auto sequences = load<uint64_t>(&bytes[18]);
  const auto boundaries = load<uint64_t>(&bytes[26]);
  const std::string claim = fmt::format("its header claims {} sequences and {} document boundaries",
                                        sequences, boundaries);
  if (std::max(sequences, boundaries) > uint64_t{1} << 56) {
    refuse(index_path_, fmt::format("damaged: {}, in {} bytes", claim, bytes.size()));
  }
  const uint64_t needed = header_bytes + 12 * sequences + 8 * boundaries;
  if (bytes.size() < needed) {
    refuse(index_path_, fmt::format("truncated or damaged: {}, which take {} bytes, but it has {}",
                                    claim, needed, bytes.size()));
  }
  multimodal_ = bytes.size() > needed;
  if (multimodal_ && bytes.size() != needed + sequences) {
    refuse(index_path_, fmt::format("truncated or damaged: {}, which take {} bytes ({} with "
                                    "multimodal modes), but it has {}",
                                    claim, needed, needed + sequences, bytes.size()));
  }
  sequence_count_ = static_cast<int64_t>(sequences);
  boundary_count_ = static_cast<int64_t>(boundaries);
}

void IndexedFile::check_sequences() {
  const uint64_t available = data_.bytes().size();
  uint64_t needed = 0;
  uint64_t total = 0;
  int64_t first_outside = -1;
  for (int64_t sequence = 0; sequence < sequence_count_; ++sequence) {
    if (sequence % entries_between_releases == 0) release_pages();
    const int64_t elements = length(sequence);
    const int64_t offset = byte_offset(sequence);
    if (elements < 0) {
      refuse(index_path_, fmt::format("damaged: sequence {} has length {}", sequence, elements));
    }
    if (offset < 0 || offset % type_->bytes != 0) {
      refuse(index_path_,
             fmt::format("damaged: sequence {} has byte offset {}, where no {} element starts",
                         sequence, offset, type_->name));
    }
    const auto bytes = static_cast<uint64_t>(elements * type_->bytes);
    const uint64_t end = static_cast<uint64_t>(offset) + bytes;
    if (end > available && first_outside < 0) first_outside = sequence;
    needed = std::max(needed, end);
    total += bytes;
  }
  if (first_outside < 0) {
    unused_bytes_ = available - needed;
    return;
  }
  // An index whose sequences add up to its extent agrees with itself, so the fault is the data's.
  if (total == needed) {
    refuse(data_path_, fmt::format("truncated, or not the file that {} describes: it has {} bytes "
                                   "of {}, and ends at sequence {} of {}",
                                   index_path_.filename().string(), available, needed,
                                   first_outside, sequence_count_));
  }
  refuse(index_path_,
         fmt::format("sequence {} is out of range: it has length {} ({}) and byte offset {}, but "
                     "{} has {} bytes",
                     first_outside, length(first_outside), type_->name, byte_offset(first_outside),
                     data_path_.filename().string(), available));
}

void IndexedFile::check_document_boundaries() const {
  const char* table = index_.bytes().data() + header_bytes + 12 * sequence_count_;
  int64_t previous = 0;
  for (int64_t i = 0; i < boundary_count_; ++i) {
    if (i % entries_between_releases == 0) release_pages();
    const auto boundary = load<int64_t>(table + 8 * i);
    const int64_t highest = i == 0 ? 0 : sequence_count_;
    if (boundary < previous || boundary > highest) {
      refuse(index_path_, fmt::format("damaged: document boundary {} is {}, outside {} to {}", i,
                                      boundary, previous, highest));
    }
    previous = boundary;
  }
  if (previous != sequence_count_) {
    refuse(index_path_, fmt::format("damaged: its documents end at sequence {}, but it has {}",
                                    previous, sequence_count_));
  }
}

void IndexedFile::check_whole_numbers() const {
  for (int64_t sequence = 0; sequence < sequence_count_; ++sequence) {
    const char* start = data_.bytes().data() + byte_offset(sequence);
    for (int64_t i = 0, count = length(sequence); i < count; ++i) {
      const double value =
          type_->bytes == 8 ? load<double>(start + 8 * i) : load<float>(start + 4 * i);
      if (std::abs(value) < 0x1p63 && value == std::trunc(value)) continue;
      refuse(data_path_, fmt::format("sequence {} holds {} at offset {}, which is no token id",
                                     sequence, value, i));
    }
  }
}

std::string IndexedFile::describe() const {
  std::string description(type_->name);
  if (multimodal_) description += ", with multimodal modes";
  if (unused_bytes_ > 0) description += fmt::format(", last {} bytes unused", unused_bytes_);
  return description;
}

int64_t IndexedFile::length(int64_t sequence) const {
  return load<int32_t>(index_.bytes().data() + header_bytes + 4 * sequence);
}

int64_t IndexedFile::byte_offset(int64_t sequence) const {
  return load<int64_t>(index_.bytes().data() + header_bytes + 4 * sequence_count_ + 8 * sequence);
}

void IndexedFile::read(int64_t sequence, int64_t offset, std::span<int64_t> out) const {
  type_->widen(data_.bytes().data() + byte_offset(sequence) + offset * type_->bytes, out);
}

IdRange IndexedFile::range(int64_t sequence, int64_t offset, int64_t count) const {
  return type_->range(data_.bytes().data() + byte_offset(sequence) + offset * type_->bytes, count);
}

void IndexedFile::release_pages() const {
  index_.release_pages();
  data_.release_pages();
}

std::vector<int64_t> IndexedFile::read_all(int64_t sequence) const {
  std::vector<int64_t> values(length(sequence));
  read(sequence, 0, values);
  return values;
}

}  // namespace rankscope::dataset
