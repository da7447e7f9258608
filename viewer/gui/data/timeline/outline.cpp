#include "viewer/gui/data/timeline/outline.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "formats/trace/origin.h"
#include "formats/trace/wall_clock.h"
#include "viewer/model/run.h"

namespace rankscope::timeline {
namespace {

using analysis::Run;

// Nine years. Sums of times stay in range whatever a trace claims.
constexpr Time longest = Time{1} << 58;

Run choose_attempt(const trace::Reader& reader, std::optional<uint32_t> wanted) {
  std::vector<Run> attempts = Run::attempts(reader);
  const auto found = std::ranges::find(attempts, wanted, &Run::attempt);
  return std::move(found != attempts.end() ? *found : attempts.back());
}

std::optional<uint64_t> first_time_of(const trace::Process& process) {
  std::optional<uint64_t> first;
  for (const trace::ChunkSummary& chunk : process.chunks) {
    if (chunk.stream() != 0) first = std::min(first.value_or(UINT64_MAX), chunk.first_time_ns());
  }
  return first;
}

uint64_t find_origin(const Run& run) {
  std::optional<uint64_t> origin;
  for (const size_t index : run.processes()) {
    const trace::Process& process = run.process(index);
    const auto first = first_time_of(process);
    if (!process.has_header || !first) continue;
    const trace::Header& header = process.header;
    origin = std::min(origin.value_or(UINT64_MAX), trace::unix_ns_of(header, *first));
  }
  return origin.value_or(run.header().start_unix_ns());
}

// Short steps share a page, so that its fixed costs do not outweigh its records. A power of two, so
// that pages seldom change while a trace grows.
size_t count_steps_a_page(const Run& run) {
  constexpr double rank_records = 512;
  constexpr double most_pages = 2048;
  constexpr double most_records = 1 << 20;
  double records = 1;
  for (const size_t index : run.processes()) {
    for (const trace::ChunkSummary& chunk : run.process(index).chunks)
      records += static_cast<double>(chunk.record_count());
  }
  const auto steps = static_cast<double>(run.steps().size());
  const auto ranks = static_cast<double>(run.ranks().size());
  const double wanted = std::max(rank_records * ranks, records / most_pages);
  return std::bit_floor(static_cast<size_t>(
      std::clamp(std::min(2 * wanted, most_records) * steps / records, 1.0, double{1 << 24})));
}

// A chunk without steps goes with the latest step that began before it.
void assign_chunks(const Outline& outline, const trace::Process& process, Outline::Rank& rank) {
  std::vector<std::pair<uint64_t, uint32_t>> starts;
  rank.chunks.resize(process.chunks.size());
  for (size_t i = 0; i < process.chunks.size(); ++i) {
    const trace::ChunkSummary& chunk = process.chunks[i];
    if (chunk.stream() == 0 || chunk.last_step() < 0) continue;
    rank.chunks[i].last = outline.page_of(chunk.last_step());
    rank.chunks[i].first =
        std::min<size_t>(outline.page_of(chunk.first_step()), rank.chunks[i].last);
    starts.emplace_back(chunk.first_time_ns(), rank.chunks[i].last);
    rank.last_page = std::max<size_t>(rank.last_page, rank.chunks[i].last);
  }
  std::ranges::sort(starts);
  for (size_t i = 0; i < process.chunks.size(); ++i) {
    const trace::ChunkSummary& chunk = process.chunks[i];
    if (chunk.stream() == 0 || chunk.last_step() >= 0) continue;
    const auto next =
        std::ranges::upper_bound(starts, std::pair(chunk.first_time_ns(), UINT32_MAX));
    const uint32_t page = next == starts.begin() ? 0 : std::prev(next)->second;
    rank.chunks[i] = {page, page};
  }
}

void add_to_pages(Outline& outline, const trace::Process& process, const Outline::Rank& rank) {
  for (size_t i = 0; i < process.chunks.size(); ++i) {
    const trace::ChunkSummary& chunk = process.chunks[i];
    const auto [first, last] = rank.chunks[i];
    const Time begin = rank.time_of(chunk.first_time_ns());
    const Interval time{begin, std::max(begin, rank.time_of(chunk.last_time_ns()))};
    for (size_t at = first; at <= last; ++at) {
      Outline::Page& page = outline.pages[at];
      const Time share = time.length() / (last - first + 1);
      const Time start = begin + share * static_cast<Time>(at - first);
      widen(page.time, {start, at == last ? time.end : start + share});
      page.records += std::min<uint64_t>(chunk.record_count(), UINT32_MAX) / (last - first + 1);
      ++page.chunks;
      if (const uint8_t marks = marks_of(chunk.anomalies()))
        page.marks.push_back({process.header.rank(), {time, marks}});
    }
  }
}

void find_end(const trace::Process& process, Outline::Rank& rank) {
  rank.end = -longest;
  for (const trace::ChunkSummary& chunk : process.chunks) {
    const Time last = rank.time_of(chunk.last_time_ns());
    rank.end = std::max(rank.end, last);
    if ((chunk.kinds() & trace::kind_bit(trace::Record::kDeath)) != 0)
      rank.died = std::min(rank.died.value_or(last), last);
  }
  const trace::Header& header = process.header;
  if (process.heartbeat_unix_ns != 0 && process.has_header && !rank.died) {
    rank.end = std::max(rank.end, rank.time_of(process.heartbeat_unix_ns - header.start_unix_ns() +
                                               header.start_time_ns()));
  }
  rank.ended_well = analysis::ended_well(process);
  if (process.close && !rank.died) rank.died = rank.end;
  // A program may catch the signal and go on to a normal end.
  if (rank.ended_well) rank.died.reset();
}

// A process with no record of its end is dead if its heartbeat is old, or if another has died.
void mark_killed_ranks(Outline& outline) {
  const bool job_is_over =
      std::ranges::any_of(outline.ranks, [](const auto& rank) { return rank.died.has_value(); });
  const auto long_ago = std::chrono::nanoseconds(
      (std::chrono::system_clock::now() - std::chrono::seconds(5)).time_since_epoch());
  for (Outline::Rank& rank : outline.ranks) {
    if (!rank.process || rank.died) continue;
    const uint64_t heartbeat = outline.reader->processes()[*rank.process].heartbeat_unix_ns;
    if (heartbeat != 0 && (job_is_over || std::cmp_less(heartbeat, long_ago.count())))
      rank.died = rank.end;
  }
}

// A dump is taken from a job that is still alive, some time after the last call that it lists.
void leave_running(Outline& outline) {
  const Interval calls = outline.pages.back().time.value_or(Interval{});
  for (Outline::Rank& rank : outline.ranks) {
    rank.ended_well = false;
    rank.end = calls.end + calls.length() / 2 + 1'000'000;
  }
}

}  // namespace

uint8_t marks_of(uint32_t anomalies) {
  return ((anomalies & trace::ANOMALY_NON_FINITE) != 0 ? mark_non_finite : 0) |
         ((anomalies & trace::ANOMALY_FAILURE) != 0 ? mark_failure : 0) |
         ((anomalies & trace::ANOMALY_DEATH) != 0 ? mark_death : 0);
}

Time Outline::Rank::time_of(uint64_t time_ns) const {
  return std::clamp(static_cast<Time>(time_ns - clock), -longest, longest);
}

Outline::Outline(std::shared_ptr<const trace::Reader> source,
                 std::optional<uint32_t> wanted_attempt, const Outline* earlier)
    : reader(std::move(source)) {
  const Run run = choose_attempt(*reader, wanted_attempt);
  attempt = run.attempt();
  const bool follows =
      earlier != nullptr && earlier->attempt == attempt && earlier->pages.front().time &&
      earlier->reader->processes().front().header.run_id() == run.header().run_id();
  origin_unix_ns = follows ? earlier->origin_unix_ns : find_origin(run);

  const size_t steps_a_page = count_steps_a_page(run);
  pages.resize(std::max<size_t>((run.steps().size() + steps_a_page - 1) / steps_a_page, 1));
  for (size_t i = 0; i < run.steps().size(); ++i)
    pages[i / steps_a_page].steps.push_back(run.steps()[i]);

  ranks.resize(run.world_size());
  for (const size_t index : run.processes()) {
    const trace::Process& process = run.process(index);
    const trace::Header& header = process.header;
    Rank& rank = ranks[header.rank()];
    if (rank.process) continue;
    ++recorded_ranks;
    rank.process = index;
    rank.clock = process.has_header
                     ? origin_unix_ns - header.start_unix_ns() + header.start_time_ns()
                     : first_time_of(process).value_or(0);
    assign_chunks(*this, process, rank);
    add_to_pages(*this, process, rank);
    find_end(process, rank);
  }
  mark_killed_ranks(*this);
  if (trace::origin_of(run.header()) == trace::flight_recorder_origin) leave_running(*this);
}

size_t Outline::page_of(int64_t step) const {
  const auto next = std::partition_point(pages.begin() + 1, pages.end(),
                                         [&](const Page& page) { return page.steps[0] <= step; });
  return next - pages.begin() - 1;
}

std::vector<size_t> Outline::chunks_of(size_t page, int64_t rank) const {
  const std::vector<ChunkPages>& all = ranks[rank].chunks;
  std::vector<size_t> chunks;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].first <= page && page <= all[i].last) chunks.push_back(i);
  }
  return chunks;
}

bool Outline::shares_page(const Outline& earlier, size_t page) const {
  if (page >= earlier.pages.size() || origin_unix_ns != earlier.origin_unix_ns ||
      ranks.size() != earlier.ranks.size())
    return false;
  const Page& now = pages[page];
  const Page& then = earlier.pages[page];
  const auto has_moved_on = [&](const Rank& own, const Rank& before) {
    return own.clock == before.clock && (!own.process || before.last_page > page);
  };
  return now.steps == then.steps && now.records == then.records && now.chunks == then.chunks &&
         std::ranges::equal(ranks, earlier.ranks, has_moved_on);
}

}  // namespace rankscope::timeline
