#include "viewer/model/summary.h"
#include "viewer/model/job_exit.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "formats/trace/conventions.h"
#include "formats/trace/origin.h"
#include "viewer/model/global_loss.h"
#include "viewer/model/launches.h"
#include "viewer/model/run.h"
#include "viewer/model/start_up.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

std::string ending_of(const Run& run) {
  if (!trace::origin_of(run.header()).empty()) return "end unknown";
  if (job_exit_code(run).value_or(0) != 0) return "failed";
  bool open = false;
  bool interrupted = false;
  for (const trace::Process& process : run.members()) {
    if (process.close && !ended_well(process)) return "failed";
    open = open || !process.close;
    interrupted = interrupted || (process.close && process.close->interrupted());
  }
  return open ? "not closed" : interrupted ? "interrupted" : "completed";
}

// By rank.
using StepLosses = std::map<int64_t, double>;

double mean_of(const StepLosses& by_rank) {
  const auto losses = by_rank | std::views::values;
  return global_loss(std::vector(losses.begin(), losses.end()));
}

void count_records(const trace::Reader& trace, const std::vector<Run>& attempts, Summary& summary) {
  std::map<uint32_t, trace::StepSpans> trimmed;
  std::map<uint32_t, int64_t> first_steps;
  for (const Run& run : attempts) {
    trimmed[run.attempt()] = trimmed_steps(run);
    first_steps[run.attempt()] = stated_first_step(run);
  }
  // Of the first and the last step, by attempt and step: a restart may count from 0 again.
  std::map<std::pair<uint32_t, int64_t>, StepLosses> losses;
  std::set<int64_t> steps;
  std::set<uint32_t> ranks;
  for (size_t index = 0; index < trace.processes().size(); ++index) {
    const trace::Process& process = trace.processes()[index];
    ranks.insert(process.header.rank());
    for (const trace::LostRecords& lost : process.lost)
      summary.lost_records += static_cast<int64_t>(lost.count());
    const trace::StepSpans& partial = trimmed.at(process.header.attempt());
    const int64_t first_step = first_steps.at(process.header.attempt());
    uint64_t last_time = process.header.start_time_ns();
    trace.read(index, {}, [&](const Record& record, uint32_t stream) {
      if (stream == 0 || record.has_values()) return;
      ++summary.events;
      summary.tensors += record.has_tensor() ? 1 : 0;
      summary.launches += is_job_launch(record) ? 1 : 0;
      summary.collectives += record.has_collective() ? 1 : 0;
      summary.decisions += record.has_decision() ? 1 : 0;
      last_time = std::max<uint64_t>(last_time, record.time_ns());
      if (record.step() >= first_step && !partial.contains(record.step()))
        steps.insert(steps.end(), record.step());
      if (record.metric().name() != trace::metric_names::loss) return;
      losses[{process.header.attempt(), record.step()}][process.header.rank()] =
          record.metric().value();
      if (losses.size() > 2) losses.erase(std::next(losses.begin()));
    });
    if (process.has_header) {
      summary.seconds = std::max(
          summary.seconds, static_cast<double>(last_time - process.header.start_time_ns()) * 1e-9);
    }
  }
  summary.ranks = std::ssize(ranks);
  summary.steps = std::ssize(steps);
  if (losses.empty()) return;
  summary.first_loss = mean_of(losses.begin()->second);
  summary.last_loss = mean_of(losses.rbegin()->second);
  summary.last_loss_by_rank = losses.rbegin()->second;
}

}  // namespace

Summary summarize(const trace::Reader& trace) {
  const std::vector<Run> attempts = Run::attempts(trace);
  const Run& run = attempts.back();
  const trace::Header& header = run.header();
  Summary summary{.world_size = run.world_size(),
                  .attempts = std::ssize(attempts),
                  .bytes = static_cast<int64_t>(trace.bytes_on_disk()),
                  .run_id = header.run_id(),
                  .writer_version = header.writer_version(),
                  .level = std::string(name_of(header.level())),
                  .layout_text = run.describe_layout(),
                  .ending = ending_of(run),
                  .config = evidence_of(header.config()),
                  .layout = evidence_of(header.layout()),
                  .libraries = evidence_of(header.libraries())};
  const trace::Filters& filters = header.filters();
  for (const auto& [name, filter] : {std::pair{"steps", &filters.steps()},
                                     {"sites", &filters.sites()},
                                     {"ranks", &filters.ranks()}}) {
    if (!filter->empty()) summary.filters.emplace_back(name, *filter);
  }
  for (const size_t index : run.processes()) {
    for (const trace::Omission& omission : run.process(index).header.omissions())
      summary.omissions.emplace(omission.what(), omission.why());
  }
  count_records(trace, attempts, summary);
  summary.gaps = find_gaps(run);
  if (auto deleted = note_trimming(run)) {
    // A summary judges no step, so it only states which are gone.
    summary.gaps.push_back(config_note(deleted->message));
    summary.gaps.back().evidence = deleted->evidence;
  }
  return summary;
}

}  // namespace rankscope::analysis
