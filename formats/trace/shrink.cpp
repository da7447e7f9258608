#include "formats/trace/shrink.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "formats/trace/record_head.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/ring_reader.h"
#include "formats/trace/segment_scanner.h"

namespace rankscope::trace {
namespace {

namespace fs = std::filesystem;

Bytes latest_header(const std::vector<fs::path>& segments) {
  for (const fs::path& segment : std::views::reverse(segments)) {
    Bytes latest;
    SegmentScanner scanner(segment);
    while (const auto chunk = scanner.next()) {
      if (Bytes record = read_header_record(scanner.file(), *chunk); !record.empty())
        latest = std::move(record);
    }
    if (!latest.empty()) return latest;
  }
  throw std::runtime_error("no copy of its header is readable");
}

}  // namespace

Bytes read_header_record(const File& file, const FoundChunk& chunk) {
  if (find_field(chunk.summary, field::chunk_summary::stream).value != own_stream) return {};
  const auto stored = read_stored(file, chunk.offset, chunk.frame);
  const auto payload = stored ? decompress(chunk.frame, *stored) : std::nullopt;
  if (!payload) return {};
  const ByteSpan record = find_field(*payload, field::chunk::records).bytes;
  return header_in(record).empty() ? Bytes() : Bytes(record.begin(), record.end());
}

void shrink_process(const TraceFiles& files, const ProcessIdentity& identity, uint64_t limit) {
  Bytes header = latest_header(files.segments);
  Retention retention(
      limit, Extent::of_discarded(find_field(header_in(header), field::header::discarded).bytes));
  std::map<uint32_t, uint64_t> ends;
  // The segments from the last record on hold the losses and the Close.
  size_t ending = 0;
  for (const fs::path& segment : files.segments) {
    retention.start_segment(segment);
    ++ending;
    SegmentScanner scanner(segment);
    while (const auto chunk = scanner.next()) {
      retention.add_chunk(chunk->summary,
                          sizeof(ChunkFrame) + chunk->summary.size() + chunk->frame.stored_bytes);
      const Extent::Range range = Extent::of_chunk(chunk->summary).ranges.front();
      ends[range.stream] = std::max(ends[range.stream], range.end);
      if (range.stream != own_stream) ending = 1;
    }
  }
  retention.keep_latest(ending);
  std::vector<RingSnapshot> rings;
  for (const fs::path& path : files.rings) {
    auto ring = snapshot_ring(path);
    if (ring && ring->stream != process_stream) {
      retention.charge(sizeof(RingHeader));
      rings.push_back(std::move(*ring));
    } else {
      retention.charge(fs::file_size(path));
    }
  }

  const fs::path& last = files.segments.back();
  SegmentWriter writer(last.parent_path(), identity, default_segment_bytes);
  writer.resume(std::stoull(last.stem().extension().string().substr(1)) + 1, ends[own_stream]);
  writer.limit(std::move(retention));
  writer.make_durable();
  writer.write_header(std::move(header));
  // A ring is mostly free room. Its header stays, since a missing ring is damage.
  for (const RingSnapshot& ring : rings) {
    for (const RecoveredRun& run : ring.recover(ends[ring.stream]))
      writer.write(run.chunk, ring.stream, run.begin, run.end);
    writer.sync();
    fs::resize_file(ring.path, sizeof(RingHeader));
  }
}

}  // namespace rankscope::trace
