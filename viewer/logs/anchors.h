// Finds a few hundred literals in one pass, so that patterns run only where they may match.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace rankscope::logs {

// Each literal is known by two overlapping groups of four bytes, so every other position is enough
// to look up. The cost does not grow with the number of literals.
class Anchors {
 public:
  static constexpr size_t shortest = 5;
  static constexpr size_t longest = 64;

  explicit Anchors(std::vector<std::string_view> literals);

  // Calls found(index, start) for each occurrence. `longest` bytes on both sides must be readable.
  // Returns where to go on, which is up to 15 bytes past `end`.
  template <typename Found>
  const char* scan(const char* at, const char* end, const Found& found) const {
    const uint8_t* const table = first_.data();
    for (; at < end; at += 16) {
      uint64_t entries = 0;
#pragma GCC unroll 8
      for (size_t i = 0; i < 8; ++i) entries |= uint64_t{table[slot(at + 2 * i)]} << i;
      for (; entries != 0; entries &= entries - 1) {
        const char* const group = at + 2 * __builtin_ctzll(entries);
        for (size_t next = chain_[slot(group)]; next != 0; next = entries_[next].next) {
          const Entry& entry = entries_[next];
          const std::string_view literal = literals_[entry.literal];
          const char* const start = group - entry.offset;
          if (start[literal.size() - 1] == literal.back() &&
              std::memcmp(start, literal.data(), literal.size()) == 0)
            found(entry.literal, start);
        }
      }
    }
    return at;
  }

 private:
  struct Entry {
    uint16_t literal = 0;
    uint16_t offset = 0;
    uint16_t next = 0;
  };

  static uint32_t slot(const char* at) {
    uint32_t group = 0;
    std::memcpy(&group, at, sizeof group);
    return (group * 0x9e3779b1U) >> 16;
  }

  std::vector<std::string_view> literals_;
  std::vector<uint8_t> first_;  // whether a slot has a chain; half the size of `chain_`
  std::vector<uint16_t> chain_;
  std::vector<Entry> entries_;
};

}  // namespace rankscope::logs
