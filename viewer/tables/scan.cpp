#include "viewer/tables/scan.h"

#include "viewer/analysis/run.h"

namespace rankscope::tables {

void scan(const Source& source, int kind, std::optional<int64_t> step,
          const std::function<void(int64_t rank, const trace::Record&)>& visit) {
  const auto body = static_cast<trace::Record::BodyCase>(kind);
  const auto may_hold = [&](const trace::ChunkSummary& chunk) {
    return (chunk.kinds() & trace::kind_bit(body)) != 0 &&
           (!step || *step < 0 || (chunk.first_step() <= *step && *step <= chunk.last_step()));
  };
  const analysis::Run run(source.reader, source.attempt);
  double done = 0;
  for (const size_t index : run.processes()) {
    if (source.progress && !source.progress(done++ / run.processes().size())) return;
    const int64_t rank = run.process(index).header.rank();
    source.reader.read(index, may_hold, [&](const trace::Record& record, uint32_t /*stream*/) {
      if (record.body_case() == body && (!step || record.step() == *step)) visit(rank, record);
    });
  }
}

}  // namespace rankscope::tables
