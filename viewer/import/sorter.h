// Sorts more items than fit in memory.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <queue>
#include <vector>

#include "formats/trace/file.h"

namespace rankscope::imports {

template <typename Item, typename Less>
class Sorter {
  static_assert(std::is_trivially_copyable_v<Item>);

 public:
  // The file is made only if needed, and has no name once it is open.
  explicit Sorter(std::filesystem::path spill) : path_(std::move(spill)) {}

  void add(const Item& item) {
    if (items_.size() == run_items) spill();
    items_.push_back(item);
  }

  template <typename Visit>
  void drain(const Visit& visit) && {
    if (!file_) {
      std::ranges::sort(items_, Less());
      for (const Item& item : items_) visit(item);
    } else {
      spill();
      items_ = std::vector<Item>();
      merge(visit);
    }
    items_ = std::vector<Item>();
    file_.reset();
  }

 private:
  static constexpr size_t run_items = size_t{1} << 17;
  static constexpr size_t block_items = 256;

  struct Run {
    uint64_t next = 0;
    uint64_t end = 0;
    std::vector<Item> block;  // the next item last
  };

  static std::span<uint8_t> bytes_of(std::vector<Item>& items) {
    return {reinterpret_cast<uint8_t*>(items.data()), items.size() * sizeof(Item)};
  }

  void spill() {
    if (!file_) {
      file_ = trace::File::create(path_);
      std::filesystem::remove(path_);
    }
    std::ranges::sort(items_, Less());
    const uint64_t start = runs_.empty() ? 0 : runs_.back().end;
    file_->write(start * sizeof(Item), bytes_of(items_));
    runs_.push_back({start, start + items_.size()});
    items_.clear();
  }

  bool refill(Run& run) {
    if (!run.block.empty()) return true;
    run.block.resize(std::min<uint64_t>(block_items, run.end - run.next));
    run.block.resize(file_->read(run.next * sizeof(Item), bytes_of(run.block)) / sizeof(Item));
    run.next += run.block.size();
    std::ranges::reverse(run.block);
    return !run.block.empty();
  }

  template <typename Visit>
  void merge(const Visit& visit) {
    const auto later = [](const Run* a, const Run* b) {
      return Less()(b->block.back(), a->block.back());
    };
    std::priority_queue<Run*, std::vector<Run*>, decltype(later)> heads;
    for (Run& run : runs_) {
      if (refill(run)) heads.push(&run);
    }
    while (!heads.empty()) {
      Run& run = *heads.top();
      heads.pop();
      visit(run.block.back());
      run.block.pop_back();
      if (refill(run)) heads.push(&run);
    }
  }

  std::filesystem::path path_;
  std::optional<trace::File> file_;
  std::vector<Item> items_;
  std::vector<Run> runs_;
};

}  // namespace rankscope::imports
