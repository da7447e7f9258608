#include <algorithm>
#include <unordered_map>

#include "viewer/gui/data/tables/tables.h"
#include "viewer/model/records.h"
#include "viewer/model/run.h"

namespace rankscope::tables {

std::vector<Decisions> decisions_in(const Source& source, const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  std::vector<Decisions> groups;
  std::unordered_map<std::string, size_t> known;
  const auto add = [&](int64_t rank, const trace::Record& record) {
    const trace::Decision& decision = record.decision();
    const std::string sites = analysis::site_family(record.site());
    std::string key =
        decision.subject() + "\n" + sites + "\n" + decision.requested() + "\n" + decision.chosen();
    for (const trace::Candidate& candidate : decision.candidates())
      key += "\n" + candidate.name() + " " + std::to_string(candidate.refusals_size());
    const auto [at, added] = known.try_emplace(key, groups.size());
    if (added) {
      groups.push_back({.subject = decision.subject(),
                        .sites = sites,
                        .requested = decision.requested(),
                        .chosen = decision.chosen(),
                        .fell_back = analysis::fell_back(decision),
                        .first = {rank, record.id(), analysis::place_of(record)},
                        .facts = analysis::evidence_of(decision.attributes()),
                        .libraries = analysis::evidence_of(run.header_of(rank)->libraries())});
      for (const trace::Candidate& candidate : decision.candidates()) {
        groups.back().candidates.push_back(
            {candidate.name(), {candidate.refusals().begin(), candidate.refusals().end()}});
      }
    }
    ++groups[at->second].count;
    analysis::add_rank(groups[at->second].ranks, rank);
  };
  scan(source, effort, trace::Record::kDecision, {}, add);
  std::ranges::stable_sort(groups, {}, [](const Decisions& each) {
    return std::pair(!each.chosen.empty(), !each.fell_back);
  });
  return groups;
}

}  // namespace rankscope::tables
