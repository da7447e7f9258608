// The texts of a trace, each kept once.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/strings/match.h>

#include <deque>
#include <mutex>

#include "viewer/gui/data/timeline/moments.h"
#include "viewer/model/collectives/calls.h"

namespace rankscope::timeline {

// What all calls of one thing at one site share.
struct Label {
  ItemKind kind = ItemKind::region;
  analysis::Phase phase = analysis::Phase::none;
  std::string site;
  std::string name;
  // Of a collective.
  std::string group;
  trace::CollectiveKind collective = trace::COLLECTIVE_KIND_OTHER;

  // Whether the site or the name holds the text, in any case.
  [[nodiscard]] bool matches(std::string_view text) const {
    return absl::StrContainsIgnoreCase(site, text) || absl::StrContainsIgnoreCase(name, text);
  }
  // The site of an operation or a region, and otherwise the name; whichever is not empty.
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
    const bool overflows = labels_.size() >= most_labels && !by_hash_.contains(hash);
    const Label*& label = by_hash_[overflows ? static_cast<uint64_t>(kind) : hash];
    if (label == nullptr)
      label = &labels_.emplace_back(overflows ? Label{.kind = kind, .name = "(too many names)"}
                                              : make());
    return label;
  }

 private:
  std::mutex mutex_;
  absl::flat_hash_map<uint64_t, const Label*> by_hash_;
  std::deque<Label> labels_;
};

}  // namespace rankscope::timeline
