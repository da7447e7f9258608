#include "viewer/resume/carried.h"

#include <algorithm>
#include <map>

#include "formats/base/parallel.h"
#include "viewer/model/step_parts.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

// The pieces of each tensor, by site and name.
using Carried = std::map<std::pair<std::string, std::string>, std::vector<Record>>;

bool outlives_step(const Record& record) {
  return record.tensor().role() == trace::TENSOR_ROLE_PARAMETER ||
         record.tensor().role() == trace::TENSOR_ROLE_BUFFER;
}

// With `only_constants`, what this step updates is dropped, since it is stale by the next.
void take_latest(const RankStep& rank_step, bool only_constants, Carried& carried) {
  for (const Record& record : rank_step.tensors()) {
    if (!outlives_step(record)) continue;
    std::vector<Record>& pieces = carried[{record.site(), record.tensor().name()}];
    if (!pieces.empty() && (pieces.front().step() != record.step() ||
                            TensorKey::of(pieces.front()) != TensorKey::of(record)))
      pieces.clear();
    pieces.push_back(record);
  }
  std::erase_if(carried, [&](const auto& entry) {
    return only_constants && entry.second.front().phase() == trace::PHASE_OPTIMIZER;
  });
}

// A RankStep does not give them back.
std::vector<Record> read_values(const Run& run, size_t process, const RankStep& rank_step,
                                int64_t step) {
  std::vector<Record> values;
  if (!rank_step.has_values()) return values;
  const auto holds_step = [step](const trace::ChunkSummary& chunk) {
    return chunk.first_step() <= step && step <= chunk.last_step();
  };
  run.reader().read(process, holds_step, [&](Record& record, uint32_t /*stream*/) {
    if (record.has_values() && rank_step.find(record.id()) != nullptr)
      values.push_back(std::move(record));
  });
  return values;
}

}  // namespace

std::unique_ptr<StepView> with_carried_weights(const StepView& view) {
  const Run& run = view.run;
  const int64_t number = view.step.number;
  std::vector<Carried> carried(run.processes().size());
  for (const int64_t earlier : std::set{run.steps().front(), number - 1}) {
    const Step step = load_step(run, StepParts({&run}, earlier), StepParts::training);
    parallel_for(carried.size(), [&](size_t i) {
      take_latest(step.rank_steps[i], earlier != number - 1, carried[i]);
    });
  }
  Step step{number};
  for (size_t i = 0; i < carried.size(); ++i) {
    const RankStep& own = view.step.rank_steps[i];
    for (const Record& record : own.tensors()) {
      if (record.phase() == trace::PHASE_NONE)
        carried[i].erase({record.site(), record.tensor().name()});
    }
    std::vector<Record> records = own.records();
    for (auto& [name, pieces] : carried[i]) {
      for (Record& record : pieces) {
        record.set_step(number);
        record.set_phase(trace::PHASE_NONE);
        record.set_call(0);
        record.set_scope(0);
        records.push_back(std::move(record));
      }
    }
    step.rank_steps.emplace_back(own.process(), number, std::move(records),
                                 read_values(run, run.processes()[i], own, number));
  }
  return std::make_unique<StepView>(run, std::move(step));
}

}  // namespace rankscope::resume
