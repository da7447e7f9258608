#include "viewer/gui/data/inspect/catalog.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "formats/trace/origin.h"
#include "formats/trace/wall_clock.h"
#include "viewer/gui/data/inspect/batch.h"
#include "viewer/gui/data/inspect/slices.h"
#include "viewer/model/trimming.h"

namespace rankscope::inspect {
namespace {

std::string explain_absence(const analysis::Run& run, int64_t step) {
  const trace::Header& header = run.header();
  if (!trace::origin_of(header).empty()) {
    return "Profiler traces and Flight Recorder dumps hold no tensors. To see them, run the job "
           "under rankscope record.";
  }
  if (header.level() == trace::LEVEL_EVENTS) {
    return "This trace was recorded at the events level, which holds no tensors. Record it again "
           "with --level fingerprint.";
  }
  if (step < 0) return "No tensor was recorded outside the steps.";
  if (analysis::trimmed_steps(run).contains(step))
    return fmt::format("The size limit deleted step {}.", step);
  const std::string& filter = header.filters().steps();
  return fmt::format(
      "No tensor was recorded in step {}.{}", step,
      filter.empty() ? "" : fmt::format(" The trace keeps only the steps \"{}\".", filter));
}

// Lower is closer, and `unrelated` is no match.
constexpr int unrelated = 100;

int distance_to(const Entry& entry, const analysis::Place& place, std::optional<int64_t> rank,
                uint64_t record) {
  const TensorName& tensor = entry.tensor;
  const auto holds = [&](uint64_t Holder::* id) {
    return record != 0 && std::ranges::any_of(entry.holders, [&](const Holder& holder) {
             return holder.rank == rank && holder.*id == record;
           });
  };
  const bool in_phase = place.phase == analysis::Phase::none || place.phase == tensor.phase;
  const bool named = !place.tensor.empty() && tensor.name == place.tensor;
  if (named && holds(&Holder::record)) return 0;
  if ((tensor.site == place.site && in_phase && named) || tensor.is_at(place)) return 1;
  if (holds(&Holder::record) || (named && entry.is_batch)) return 2;
  if (holds(&Holder::scope)) return 3;
  if (place.site.empty()) return named ? 6 : unrelated;
  if (tensor.site == place.site && in_phase) return 4;
  if (tensor.site.starts_with(place.site + ".") && in_phase) return 5;
  return unrelated;
}

}  // namespace

const Holder& Entry::holder(std::optional<int64_t> rank, std::optional<int64_t> microbatch) const {
  return *std::ranges::min_element(holders, {}, [&](const Holder& one) {
    return std::tuple(one.rank != rank, one.microbatch != microbatch, !one.non_finite);
  });
}

std::optional<size_t> Catalog::find(const analysis::Place& place, std::optional<int64_t> rank,
                                    uint64_t record) const {
  if (entries.empty()) return std::nullopt;
  const auto best = std::ranges::min_element(entries, {}, [&](const Entry& entry) {
    const Holder& holder = entry.holder(rank, place.microbatch);
    // Of an operation's tensors, its result says more than the batch that it was given.
    return std::tuple(distance_to(entry, place, rank, record), holder.rank != rank,
                      !holder.non_finite, entry.is_batch);
  });
  if (distance_to(*best, place, rank, record) != unrelated) return best - entries.begin();

  std::optional<size_t> latest;
  uint64_t latest_id = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const Holder& holder : entries[i].holders) {
      // A rank that stopped at a site has no tensor there, and its last is the one to look at.
      const bool before = record == 0 ? !place.site.empty() : holder.record < record;
      if (holder.rank != rank || !before || holder.record <= latest_id) continue;
      latest = i;
      latest_id = holder.record;
    }
  }
  if (latest) return latest;
  const auto wrong = std::ranges::find_if(entries, &Entry::non_finite);
  return wrong == entries.end() ? 0 : wrong - entries.begin();
}

Catalog list_tensors(const Source& source, int64_t step, std::optional<int64_t> rank,
                     const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  const std::vector<size_t> processes = affordable_processes(run, step, rank, effort.bytes);
  Catalog catalog{.step = step, .every_rank = processes.size() == run.processes().size()};

  // Clocks only arrange the list, in which pipeline stages then follow each other.
  std::map<analysis::TensorKey, std::pair<uint64_t, Entry>> found;
  const Slice tensors{.keep = [](const trace::Record& record) { return record.has_tensor(); }};
  const Effort quiet{.cancelled = effort.cancelled};
  for (const size_t& process : processes) {
    effort.report(catalog.ranks.size(), processes.size());
    const trace::Header& header = run.process(process).header;
    analysis::add_rank(catalog.ranks, header.rank());
    const analysis::Step slice = load_slice(run, {&process, 1}, step, tensors, quiet);
    if (slice.rank_steps.empty()) continue;
    for (const trace::Record& record : slice.rank_steps.front().records()) {
      if (!record.has_tensor()) continue;
      const uint64_t time = trace::unix_ns_of(header, record.time_ns());
      auto& [first, entry] =
          found.try_emplace(analysis::TensorKey::of(record), time, Entry()).first->second;
      const bool wrong = analysis::count_non_finite(record.tensor()) > 0;
      const bool wrong_padding = record.tensor().fingerprint().padding_non_finite_count() > 0;
      first = std::min(first, time);
      entry.non_finite |= wrong;
      entry.padding_non_finite |= wrong_padding;
      entry.has_nan |= record.tensor().fingerprint().nan_count() > 0 || wrong_padding;
      entry.holders.push_back({header.rank(), record.microbatch(), record.id(), record.scope(),
                               wrong || wrong_padding});
    }
  }
  std::multimap<std::pair<analysis::Phase, uint64_t>, Entry*> order;
  for (auto& [key, timed] : found) {
    timed.second.tensor = name_of(key);
    timed.second.is_batch = describes_batch(key.name);
    order.emplace(std::pair(key.phase, timed.first), &timed.second);
  }
  for (const auto& [time, entry] : order) catalog.entries.push_back(std::move(*entry));
  if (catalog.entries.empty()) catalog.why_empty = explain_absence(run, step);
  return catalog;
}

}  // namespace rankscope::inspect
