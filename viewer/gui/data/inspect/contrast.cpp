#include "viewer/gui/data/inspect/contrast.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "viewer/diff/describe/resumption.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/slices.h"
#include "viewer/model/launches.h"

namespace rankscope::inspect {
namespace {

using trace::Record;

// In the order shown. Another layout changes most launches, and the launcher's variables.
enum Section { configuration, backend, layout, coordinate, library, launch, environment, hardware };
constexpr std::string_view sections[] = {"configuration", "back end", "layout",      "coordinate",
                                         "library",       "launch",   "environment", "hardware"};

struct RowValues {
  std::set<std::string> sides[2];
  ContrastRow row;
};

using RowsByName = std::map<std::pair<Section, std::string>, RowValues>;

void add_header(RowsByName& rows, const trace::Header& header, int side, bool of_rank) {
  const auto add = [&](Section section, const analysis::Attributes& attributes) {
    for (const trace::Attribute& attribute : attributes) {
      RowValues& seen = rows[{section, attribute.key()}];
      const std::string text = analysis::text_of(analysis::value_of(attribute));
      seen.sides[side].insert(text.empty() ? "\"\"" : text);
      seen.row.significant = section == configuration;
    }
  };
  add(configuration, header.config());
  add(layout, header.layout());
  add(library, header.libraries());
  add(environment, header.environment());
  add(hardware, header.hardware());
  if (of_rank) add(coordinate, header.coordinates());
  if (!header.host().empty()) rows[{hardware, "host"}].sides[side].insert(header.host());
}

std::string launch_text(const trace::Launch& call) {
  std::string text =
      fmt::format("grid {}, block {}", extent_text({call.grid().begin(), call.grid().end()}),
                  extent_text({call.block().begin(), call.block().end()}));
  if (const uint64_t shared = call.static_shared_bytes() + call.dynamic_shared_bytes()) {
    text += fmt::format(", {} shared", analysis::bytes_text(static_cast<double>(shared)));
  }
  // The capital sorts it before the launches that were accepted.
  return call.error().empty() ? text : fmt::format("Refused: {}: {}", text, call.error());
}

void add_action(RowsByName& rows, const analysis::Event& event, int side) {
  const Record& record = *event.record;
  const std::string family = analysis::site_family(record.site());
  const std::string at = family.empty() ? "" : " at " + family;
  const bool refused = !record.launch().error().empty();
  RowValues* seen = nullptr;
  if (record.has_decision()) {
    const std::string& chosen = record.decision().chosen();
    seen = &rows[{backend, record.decision().subject() + at}];
    seen->sides[side].insert(chosen.empty() ? "none usable" : chosen);
  } else {
    seen = &rows[{launch, record.launch().kernel() + at}];
    seen->sides[side].insert(launch_text(record.launch()));
  }
  if (side == 1 && (!seen->row.rank || (refused && !seen->row.significant))) {
    seen->row.place = analysis::place_of(record);
    seen->row.rank = event.rank();
    seen->row.record = record.id();
  }
  seen->row.significant |= refused || record.has_decision();
}

// What only this side has comes first, so that a difference is never cut off.
std::string side_text(const std::set<std::string>& own, const std::set<std::string>& other) {
  std::vector<std::string> parts(own.begin(), own.end());
  std::ranges::stable_partition(parts,
                                [&](const std::string& one) { return !other.contains(one); });
  constexpr size_t shown = 3;
  if (parts.size() > shown + 1) {
    parts[shown] = fmt::format("{} more", parts.size() - shown);
    parts.resize(shown + 1);
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

std::optional<int64_t> nearest_shared_step(const Pair& pair, int64_t step) {
  const analysis::Run a(*pair.a.reader, pair.a.attempt);
  const analysis::Run b(*pair.b.reader, pair.b.attempt);
  std::vector<int64_t> shared;
  std::ranges::set_intersection(analysis::shifted(a.steps(), -pair.shift), b.steps(),
                                std::back_inserter(shared));
  if (step < 0 || shared.empty()) return std::nullopt;
  return std::ranges::min(shared, {}, [&](int64_t one) { return std::abs(one - step); });
}

}  // namespace

std::string extent_text(std::vector<int64_t> sizes) {
  while (sizes.size() > 1 && sizes.back() == 1) sizes.pop_back();
  return fmt::to_string(fmt::join(sizes, "×"));
}

Contrast contrast(const Pair& pair, int64_t step, const Effort& effort) {
  const Slice actions{
      .keep =
          [](const Record& record) {
            return analysis::is_job_launch(record) || record.has_decision();
          },
      .kinds = trace::kind_bit(Record::kLaunch) | trace::kind_bit(Record::kDecision)};
  Contrast result;
  RowsByName rows;
  // Against a step that one run never reached, every launch would differ.
  if (const auto shared = nearest_shared_step(pair, step); shared && *shared != step) {
    result.note = fmt::format("Only one run has step {}, so launches and back ends are step {}'s. ",
                              step, *shared);
    step = *shared;
  }
  for (const int side : {0, 1}) {
    const Source& source = side == 0 ? pair.a : pair.b;
    const analysis::Run run(*source.reader, source.attempt);
    const int64_t own_step = side == 0 ? step + pair.shift : step;
    const trace::Header* header = &run.header();
    std::vector<size_t> processes;
    if (pair.ranks) {
      const int64_t rank = side == 0 ? pair.ranks->first : pair.ranks->second;
      header = run.header_of(rank);
      processes = processes_of(run, {&rank, 1});
    } else {
      processes = affordable_processes(run, own_step, std::nullopt, effort.bytes / 2);
      if (processes.size() < run.processes().size()) {
        result.note += fmt::format("{}'s launches and back ends are from {} of its {} ranks. ",
                                   side == 0 ? "A" : "B", processes.size(), run.processes().size());
      }
    }
    if (header != nullptr) add_header(rows, *header, side, pair.ranks.has_value());
    for (const size_t& process : processes) {
      const analysis::Step slice = load_slice(run, {&process, 1}, own_step, actions, effort);
      for (const analysis::RankStep& rank_step : slice.rank_steps) {
        for (const Record& record : rank_step.records())
          add_action(rows, {&rank_step, &record}, side);
      }
    }
  }
  for (auto& [key, seen] : rows) {
    ContrastRow& row = result.rows.emplace_back(std::move(seen.row));
    row.section = sections[key.first];
    row.name = key.second;
    row.a = side_text(seen.sides[0], seen.sides[1]);
    row.b = side_text(seen.sides[1], seen.sides[0]);
  }
  std::ranges::stable_partition(
      result.rows, [](const ContrastRow& row) { return row.significant && row.differs(); });
  return result;
}

}  // namespace rankscope::inspect
