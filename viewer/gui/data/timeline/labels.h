// The texts of a trace, each kept once.
#pragma once

#include <deque>
#include <mutex>

#include "viewer/gui/data/timeline/moments.h"
#include "viewer/gui/data/timeline/number_table.h"

namespace rankscope::timeline {

// What all calls of one thing at one site share.
struct Label {
  ItemKind kind = ItemKind::region;
  analysis::Phase phase = analysis::Phase::none;
  std::string site;
  std::string name;
  std::string group;  // of a collective

  // Whether the site or the name holds the text, in any case.
  [[nodiscard]] bool matches(std::string_view text) const;
  // The one text that tells most about it.
  [[nodiscard]] const std::string& caption() const {
    const bool by_site = kind == ItemKind::operation || kind == ItemKind::region;
    return (by_site && !site.empty()) || name.empty() ? site : name;
  }
};

// Safe for several threads. A label stays where it is for as long as the table lives.
class Labels {
 public:
  // `hash` stands for the whole label, so that one is made only when it is new.
  template <typename Make>
  const Label* intern(uint64_t hash, ItemKind kind, const Make& make) {
    // A program that numbers its names would otherwise fill the memory.
    constexpr size_t most_labels = size_t{1} << 19;
    const std::scoped_lock lock(mutex_);
    if (const auto known = numbers_.find(hash)) return &labels_[*known];
    const bool full = labels_.size() >= most_labels;
    if (full) hash = static_cast<uint64_t>(kind);
    if (const auto known = numbers_.find(hash)) return &labels_[*known];
    numbers_.set(hash, labels_.size());
    return &labels_.emplace_back(full ? Label{.kind = kind, .name = "(too many names)"} : make());
  }

 private:
  std::mutex mutex_;
  NumberTable numbers_;
  std::deque<Label> labels_;
};

}  // namespace rankscope::timeline
