// A tensor's statistics over the steps.
#include <algorithm>
#include <limits>
#include <set>

#include "viewer/gui/data/inspect/measures.h"

namespace rankscope::inspect {
namespace {

// With fewer steps than this, one rank's longer history says more.
constexpr uint64_t fewest_steps = 48;
// Times the processes; bounds the records that are held at once.
constexpr size_t steps_at_once = 1024;

uint64_t cost_of_a_step(const analysis::Run& run, std::span<const size_t> processes) {
  uint64_t bytes = 0;
  for (const size_t process : processes) {
    bytes += cost_of(run.process(process), tensor_kind, 0, std::numeric_limits<int64_t>::max());
  }
  return bytes / run.steps().size() + 1;
}

std::vector<int64_t> sample_steps(const analysis::Run& run, std::span<const size_t> processes,
                                  int64_t centre, size_t most) {
  const std::vector<int64_t>& all = run.steps();
  if (all.size() <= most) return all;
  std::set<int64_t> anomalous;
  for (const size_t process : processes) {
    for (const trace::ChunkSummary& chunk : run.process(process).chunks) {
      if ((chunk.anomalies() & trace::ANOMALY_NON_FINITE) == 0 || chunk.first_step() < 0) continue;
      anomalous.insert({chunk.first_step(), chunk.last_step()});
    }
  }
  std::set<int64_t> chosen{all.front(), all.back()};
  for (const int64_t step : anomalous) {
    const bool edge = !anomalous.contains(step - 1) || !anomalous.contains(step + 1);
    if (edge && chosen.size() < most / 4 + 2) chosen.insert(step);
  }
  // What led up to a step matters more than what followed.
  const size_t at = std::ranges::lower_bound(all, centre) - all.begin();
  for (size_t i = at - std::min(at, most / 4); i <= at + most / 16 && i < all.size(); ++i) {
    chosen.insert(all[i]);
  }
  const size_t spread = most - std::min(most, chosen.size());
  for (size_t i = 0; i < spread; ++i) chosen.insert(all[i * all.size() / spread]);
  return {chosen.begin(), chosen.end()};
}

}  // namespace

History follow_tensor(const Source& source, const Query& query, const analysis::Ranks& ranks,
                      bool every_step, const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  History history;
  if (run.steps().empty() || ranks.empty()) return history;
  std::vector<size_t> processes = processes_of(run, ranks);
  const uint64_t wanted = std::min<uint64_t>(fewest_steps, run.steps().size());
  if (ranks.size() > 1 && effort.bytes / cost_of_a_step(run, processes) < wanted) {
    const int64_t rank =
        query.rank && analysis::has_rank(ranks, *query.rank) ? *query.rank : ranks.front();
    history.only_rank = rank;
    processes = processes_of(run, {&rank, 1});
  }
  const uint64_t most = std::max<uint64_t>(effort.bytes / cost_of_a_step(run, processes), 8);
  history.steps_read = every_step ? run.steps() : sample_steps(run, processes, query.step, most);
  history.every_step = history.steps_read.size() == run.steps().size();

  const std::span<const int64_t> steps = history.steps_read;
  const size_t batch = std::clamp<size_t>(steps_at_once / (processes.size() + 1), 1, 64);
  const Slice slice = slice_of(query.tensor, false);
  for (size_t first = 0; first < steps.size(); first += batch) {
    effort.report(first, steps.size());
    const auto some = steps.subspan(first, std::min(batch, steps.size() - first));
    for (const analysis::Step& step :
         load_slices(run, processes, some, slice, {.cancelled = effort.cancelled})) {
      const analysis::WholeTensor tensor = only_tensor(step);
      if (tensor.shards.empty() || tensor.pending) continue;
      history.points.push_back({step.number, statistics_of(tensor, query.rank)});
    }
  }
  return history;
}

}  // namespace rankscope::inspect
