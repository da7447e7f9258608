// A hash table from 64-bit keys to small numbers. It makes no allocation for each key, which is
// what std::unordered_map would spend most of a pass over the trace on.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace rankscope::timeline {

// Joins a number to a hash.
constexpr uint64_t mix(uint64_t hash, uint64_t number) {
  hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93 + number;
  return (hash ^ (hash >> 29)) * 0x9e3779b97f4a7c15;
}

class NumberTable {
 public:
  [[nodiscard]] std::optional<uint32_t> find(uint64_t key) const {
    const Slot& slot = slots_[place_of(key)];
    return slot.used ? std::optional(slot.number) : std::nullopt;
  }

  void set(uint64_t key, size_t number) {
    if (2 * ++insertions_ > slots_.size()) {
      for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(4 * slots_.size()))) {
        if (slot.used) slots_[place_of(slot.key)] = slot;
      }
    }
    slots_[place_of(key)] = {key, static_cast<uint32_t>(number), true};
  }

 private:
  struct Slot {
    uint64_t key = 0;
    uint32_t number = 0;
    bool used = false;
  };

  [[nodiscard]] size_t place_of(uint64_t key) const {
    const size_t mask = slots_.size() - 1;
    size_t place = (mix(0, key) >> 32) & mask;
    while (slots_[place].used && slots_[place].key != key) place = (place + 1) & mask;
    return place;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(128);
  size_t insertions_ = 0;
};

}  // namespace rankscope::timeline
