#include "viewer/gui/data/timeline/store.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>

#include "formats/base/parallel.h"

namespace rankscope::timeline {
namespace {

// Of decoded slices. Most spans come from two records.
constexpr double bytes_a_record = 64;

// Older requests are dropped: a view that still needs a slice asks again after each change.
constexpr auto request_life = std::chrono::seconds(1);

constexpr uint64_t large_page_records = 100'000;
constexpr auto sweep_pause = std::chrono::milliseconds(200);

size_t count_bins(const Outline& outline, size_t page, size_t budget) {
  const size_t affordable =
      budget / (2 * sizeof(RankBin) * outline.ranks.size() * outline.pages.size());
  const size_t useful = outline.pages[page].records / std::max<size_t>(outline.recorded_ranks, 1);
  return std::bit_floor(std::clamp<size_t>(std::min(affordable, useful), 1, 1 << 16));
}

void add_steps(const Outline::Page& outlined, const Snapshot::Page& page,
               std::vector<StepTime>& steps) {
  if (page.survey) {
    steps.insert(steps.end(), page.survey->steps.begin(), page.survey->steps.end());
    return;
  }
  const Time length = page.time.length() / std::max<Time>(std::ssize(outlined.steps), 1);
  Time begin = page.time.begin;
  for (const int64_t step : outlined.steps) {
    steps.push_back({step, {begin, begin + length}});
    begin += length;
  }
}

}  // namespace

Store::Store(std::shared_ptr<const trace::Reader> reader, Options options, Store* earlier)
    : options_(std::move(options)),
      outline_(std::move(reader), options_.attempt,
               earlier != nullptr ? &earlier->outline_ : nullptr),
      labels_(earlier != nullptr ? earlier->labels_ : std::make_shared<Labels>()),
      reading_(outline_.pages.size()),
      unread_(outline_.pages.size()) {
  for (const Outline::Page& page : outline_.pages)
    pages_.push_back({page.time.value_or(Interval{})});
  if (earlier != nullptr) inherit(*earlier);
  worker_ = std::thread([this] { work(); });
}

Store::~Store() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void Store::inherit(Store& earlier) {
  const std::scoped_lock lock(earlier.mutex_);
  for (size_t page = 0; page < pages_.size(); ++page) {
    if (!outline_.shares_page(earlier.outline_, page) || !earlier.pages_[page].survey) continue;
    pages_[page] = earlier.pages_[page];
    --unread_;
  }
  for (const auto& [key, entry] : earlier.cache_) {
    if (key.first >= pages_.size() || !pages_[key.first].survey) continue;
    cache_.emplace_hint(cache_.end(), key, entry);
    cached_bytes_ += entry.bytes;
  }
  uses_ = earlier.uses_;
  revision_ = earlier.revision_ + 1;
}

std::shared_ptr<const Snapshot> Store::snapshot() {
  const std::scoped_lock lock(mutex_);
  if (snapshot_) return snapshot_;
  auto made = std::make_shared<Snapshot>(Snapshot{.pages = pages_});
  std::optional<Interval> range;
  for (size_t page = 0; page < pages_.size(); ++page) {
    widen(range, pages_[page].time);
    add_steps(outline_.pages[page], pages_[page], made->steps);
  }
  for (size_t rank = 0; rank < outline_.ranks.size(); ++rank) {
    std::optional<Time>& death = made->deaths.emplace_back(outline_.ranks[rank].died);
    if (!death) continue;
    if (const auto& last = pages_[outline_.ranks[rank].last_page].survey)
      *death += last->ranks[rank].shift;
    widen(range, {*death, *death});
  }
  made->range = {range->begin, std::max(range->end, range->begin + 1)};
  return snapshot_ = std::move(made);
}

std::shared_ptr<const Survey> Store::survey(size_t page) {
  {
    const std::scoped_lock lock(mutex_);
    if (pages_[page].survey) return pages_[page].survey;
    ++waiting_callers_;
  }
  const absl::Cleanup leave = [this] {
    const std::scoped_lock lock(mutex_);
    --waiting_callers_;
    last_asked_ = Clock::now();
  };
  return read_page(page, true);
}

std::shared_ptr<const Survey> Store::read_page(size_t page, bool asked_for) {
  const std::scoped_lock one_reader(reading_[page]);
  size_t cached_bytes = 0;
  {
    const std::scoped_lock lock(mutex_);
    if (pages_[page].survey) return pages_[page].survey;
    cached_bytes = cached_bytes_;
  }
  // The background sweep evicts nothing, and a page larger than the cache would evict itself.
  const double share = cache_share(page, static_cast<int64_t>(outline_.recorded_ranks));
  const double used =
      static_cast<double>(cached_bytes) / static_cast<double>(options_.detail_bytes);
  const bool worth_keeping = share + (asked_for ? 0 : used) <= 0.5;
  auto survey = survey_page(outline_, *labels_, page,
                            {.bins = count_bins(outline_, page, options_.overview_bytes),
                             .hold_slices = share <= 1,
                             .cancelled = [this] { return closing_.load(); },
                             .offer =
                                 [&](int64_t rank, Slice&& slice) {
                                   if (worth_keeping) keep({page, rank}, std::move(slice));
                                 }});
  if (!survey) return nullptr;
  {
    const std::scoped_lock lock(mutex_);
    pages_[page] = {survey->time, survey};
    for (size_t next = std::max<size_t>(page, 1); next < std::min(page + 2, pages_.size());
         ++next) {
      if (pages_[next - 1].survey && pages_[next].survey)
        pages_[next].surge = find_surge(*pages_[next - 1].survey, *pages_[next].survey);
    }
    --unread_;
    snapshot_.reset();
  }
  ++revision_;
  notify();
  return survey;
}

SlicePointer Store::slice(size_t page, int64_t rank) {
  return read_slice(page, rank, *survey(page));
}

SlicePointer Store::read_slice(size_t page, int64_t rank, const Survey& survey) {
  {
    const std::scoped_lock lock(mutex_);
    if (SlicePointer known = find({page, rank})) return known;
  }
  Slice slice = decode_slice(outline_, *labels_, page, rank);
  survey.finish(slice, rank);
  return keep({page, rank}, std::move(slice));
}

SlicePointer Store::find(Key key) {
  static const auto nothing = std::make_shared<const Slice>();
  if (!outline_.ranks[key.second].process) return nothing;
  const auto known = cache_.find(key);
  if (known == cache_.end()) return nullptr;
  known->second.used = ++uses_;
  return known->second.slice;
}

SlicePointer Store::keep(Key key, Slice&& slice) {
  const size_t bytes = slice.bytes();
  auto kept = std::make_shared<const Slice>(std::move(slice));
  std::vector<SlicePointer> dropped;  // freed outside the lock
  const std::scoped_lock lock(mutex_);
  if (cache_.try_emplace(key, Entry{kept, bytes, ++uses_}).second) cached_bytes_ += bytes;
  if (cached_bytes_ <= options_.detail_bytes) return kept;
  std::vector<std::pair<uint64_t, Key>> by_age;
  for (const auto& [other, entry] : cache_) by_age.emplace_back(entry.used, other);
  std::ranges::sort(by_age);
  // The latest few stay whatever their size: a frame needs them together.
  constexpr size_t fewest = 4;
  for (size_t i = 0; i + fewest < by_age.size() && cached_bytes_ > options_.detail_bytes / 8 * 7;
       ++i) {
    auto entry = cache_.extract(by_age[i].second);
    cached_bytes_ -= entry.mapped().bytes;
    dropped.push_back(std::move(entry.mapped().slice));
  }
  return kept;
}

void Store::ask_for_survey(size_t page) {
  const std::scoped_lock lock(mutex_);
  if (pages_[page].survey) return;
  requests_[page].when = Clock::now();
  changed_.notify_all();
}

std::vector<SlicePointer> Store::peek(size_t page, int64_t first_rank, int64_t count) {
  std::vector<SlicePointer> slices;
  slices.reserve(count);
  const std::scoped_lock lock(mutex_);
  Request* request = nullptr;
  for (int64_t rank = first_rank; rank < first_rank + count; ++rank) {
    if (slices.emplace_back(find({page, rank}))) continue;
    if (request == nullptr) request = &requests_[page];
    request->ranks.insert(request->ranks.end(), rank);
  }
  if (request != nullptr) {
    request->when = Clock::now();
    changed_.notify_all();
  }
  return slices;
}

double Store::cache_share(size_t page, int64_t ranks) const {
  const auto recorded = static_cast<double>(std::max<size_t>(outline_.recorded_ranks, 1));
  const double bytes =
      512 + static_cast<double>(outline_.pages[page].records) * bytes_a_record / recorded;
  return bytes * std::min(static_cast<double>(ranks), recorded) /
         static_cast<double>(options_.detail_bytes);
}

Status Store::status() {
  const std::scoped_lock lock(mutex_);
  return {.read = 1 - static_cast<double>(unread_) / static_cast<double>(pages_.size()),
          .busy = error_.empty() && (working_ || unread_ > 0 || !requests_.empty()),
          .behind = serving_ || !requests_.empty(),
          .detail_bytes = cached_bytes_,
          .error = error_};
}

void Store::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(
      lock, [&] { return !error_.empty() || (!working_ && unread_ == 0 && requests_.empty()); });
}

void Store::notify() {
  changed_.notify_all();
  if (options_.on_change) options_.on_change();
}

void Store::serve(size_t page, const Request& request) {
  if (Clock::now() - request.when > request_life) return;
  const auto surveyed = survey(page);
  const std::vector<int64_t> ranks(request.ranks.begin(), request.ranks.end());
  parallel_for(ranks.size(), [&](size_t i) {
    if (surveyed && !closing_) read_slice(page, ranks[i], *surveyed);
  });
}

// Sweeping a large page would take the cores from callers that wait, or will soon ask again.
bool Store::sweep_must_wait(size_t page) const {
  return outline_.pages[page].records > large_page_records && !pages_[page].survey &&
         (waiting_callers_ > 0 || Clock::now() - last_asked_ < sweep_pause);
}

// What was asked for comes first. The rest is swept from the end, where runs fail.
void Store::work() {
  std::unique_lock lock(mutex_);
  for (size_t swept = pages_.size(); error_.empty();) {
    changed_.wait(lock, [&] { return closing_ || swept > 0 || !requests_.empty(); });
    if (closing_) return;
    if (requests_.empty() && sweep_must_wait(swept - 1)) {
      changed_.wait_for(lock, sweep_pause / 2);
      continue;
    }
    const auto newest =
        std::ranges::max_element(requests_, {}, [](const auto& one) { return one.second.when; });
    const auto request =
        requests_.empty() ? decltype(requests_)::node_type() : requests_.extract(newest);
    working_ = true;
    serving_ = !request.empty();
    lock.unlock();
    std::string error;
    try {
      if (request) {
        serve(request.key(), request.mapped());
      } else {
        read_page(--swept, false);
      }
    } catch (const std::exception& failure) {
      error = failure.what();
    }
    // Raised before the store counts as idle, so that no caller takes a stale picture as final.
    ++revision_;
    lock.lock();
    error_ = std::move(error);
    working_ = serving_ = false;
    lock.unlock();
    notify();
    lock.lock();
  }
}

}  // namespace rankscope::timeline
