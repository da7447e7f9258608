#include <utility>

#include "formats/trace/record_head.h"
#include "viewer/gui/data/tables/tables.h"
#include "viewer/model/run.h"

namespace rankscope::tables {

void scan(const Source& source, const Effort& effort, int kind, std::optional<int64_t> step,
          const std::function<void(int64_t rank, const trace::Record&)>& visit) {
  const auto body = static_cast<trace::Record::BodyCase>(kind);
  const auto may_hold = [&](const trace::ChunkSummary& chunk) {
    return (chunk.kinds() & trace::kind_bit(body)) != 0 &&
           (!step || *step < 0 || (chunk.first_step() <= *step && *step <= chunk.last_step()));
  };
  const analysis::Run run(*source.reader, source.attempt);
  size_t done = 0;
  trace::Record record;
  for (const size_t index : run.processes()) {
    effort.report(done++, run.processes().size());
    const trace::Process& process = run.process(index);
    std::vector<size_t> chunks;
    for (size_t i = 0; i < process.chunks.size(); ++i) {
      if (may_hold(process.chunks[i])) chunks.push_back(i);
    }
    source.reader->read_encoded(index, chunks, [&](trace::ByteSpan bytes, uint32_t /*stream*/) {
      const trace::RecordHead head(bytes);
      if (std::cmp_not_equal(head.kind, kind) || (step && head.step != *step))
        return !head.malformed;
      if (!record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return false;
      visit(process.header.rank(), record);
      return true;
    });
  }
}

}  // namespace rankscope::tables
