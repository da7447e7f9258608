// Reads pages in the background, and keeps the slices that were used last.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <set>
#include <thread>

#include "viewer/gui/data/timeline/model.h"
#include "viewer/gui/data/timeline/survey.h"

namespace rankscope::timeline {

// Of the cache of decoded slices, the part that one picture may fill.
inline constexpr double most_cache_share = 1.0 / 3;

// What was known at one time.
struct Snapshot {
  struct Page {
    Interval time;
    std::shared_ptr<const Survey> survey;  // null until the page has been read
    std::optional<RankMark> surge;
  };

  std::vector<Page> pages;
  std::vector<StepTime> steps;
  std::vector<std::optional<Time>> deaths;  // by rank
  Interval range;
};

class Store {
 public:
  Store(std::shared_ptr<const trace::Reader> reader, Options options, Store* earlier);
  ~Store();

  [[nodiscard]] const Outline& outline() const { return outline_; }
  [[nodiscard]] std::shared_ptr<const Snapshot> snapshot();

  // These read what they lack before they return.
  std::shared_ptr<const Survey> survey(size_t page);
  SlicePointer slice(size_t page, int64_t rank);

  // These return at once, and have the background thread read what they lack.
  void ask_for_survey(size_t page);
  // Null for each slice that is not there yet.
  std::vector<SlicePointer> peek(size_t page, int64_t first_rank, int64_t count);

  // About how much of the cache that many slices of a page would fill. Those who peek must keep to
  // `most_cache_share`, or they would evict each other's slices.
  [[nodiscard]] double cache_share(size_t page, int64_t ranks) const;

  [[nodiscard]] uint64_t revision() const { return revision_; }
  [[nodiscard]] Status status();
  void wait();

 private:
  using Clock = std::chrono::steady_clock;
  using Key = std::pair<size_t, int64_t>;  // page and rank

  struct Entry {
    SlicePointer slice;
    size_t bytes = 0;
    uint64_t used = 0;
  };

  struct Request {
    std::set<int64_t> ranks;
    Clock::time_point when;
  };

  void inherit(Store& earlier);
  [[nodiscard]] bool sweep_must_wait(size_t page) const;  // under the lock
  void work();
  void serve(size_t page, const Request& request);
  std::shared_ptr<const Survey> read_page(size_t page, bool asked_for);
  SlicePointer read_slice(size_t page, int64_t rank, const Survey& survey);
  SlicePointer keep(Key key, Slice&& slice);
  SlicePointer find(Key key);  // under the lock
  void notify();

  const Options options_;
  const Outline outline_;
  std::shared_ptr<Labels> labels_;
  std::vector<std::mutex> reading_;  // by page

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Snapshot::Page> pages_;
  std::shared_ptr<const Snapshot> snapshot_;  // null when it is out of date
  std::map<Key, Entry> cache_;
  size_t cached_bytes_ = 0;
  uint64_t uses_ = 0;
  std::map<size_t, Request> requests_;
  size_t unread_ = 0;
  int waiting_callers_ = 0;
  Clock::time_point last_asked_ = Clock::now();
  bool working_ = false;
  bool serving_ = false;
  std::string error_;

  std::atomic<uint64_t> revision_ = 0;
  std::atomic<bool> closing_ = false;
  std::thread worker_;
};

}  // namespace rankscope::timeline
