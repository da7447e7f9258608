// Segments, and the bundles that hold them. An input's first byte says how to take the rest.
#include <algorithm>
#include <cstring>

#include "formats/base/input_error.h"
#include "formats/base/input_stream.h"
#include "formats/trace/archive.h"
#include "formats/trace/folder.h"
#include "formats/trace/segment_scanner.h"
#include "formats/trace/shrink.h"
#include "formats/trace/writer.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/traces.h"
#include "tests/support/files.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;
using trace::ChunkFrame;

enum Mode : uint8_t { as_it_is, with_checksums, with_sizes, restarted, bundle, modes };

trace::ByteSpan as_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

// Lets mutations get past the checksums and, if `sizes`, also those that add or remove bytes.
void repair(std::string& segment, bool sizes) {
  const std::string marker = test::bytes_of(trace::chunk_marker);
  for (size_t at = segment.find(marker), next = 0; at != std::string::npos; at = next) {
    ChunkFrame frame;
    if (segment.size() - at < sizeof frame) return;
    std::memcpy(static_cast<void*>(&frame), &segment[at], sizeof frame);
    const size_t start = at + sizeof frame;
    next = segment.find(marker, start);
    const std::string_view body = std::string_view(segment).substr(start, next - start);
    if (frame.summary_bytes > std::min(body.size(), trace::max_summary_bytes)) continue;
    const std::string_view stored = body.substr(frame.summary_bytes);
    if (sizes) frame.stored_bytes = stored.size();
    if (sizes && frame.codec == trace::Codec::none) frame.payload_bytes = stored.size();
    frame.payload_hash = trace::hash_bytes(as_bytes(stored.substr(0, frame.stored_bytes)));
    frame.frame_hash = trace::hash_frame(frame, as_bytes(body.substr(0, frame.summary_bytes)));
    std::memcpy(&segment[at], &frame, sizeof frame);
  }
}

// As the recorder does with an earlier attempt's files, when it has a size limit.
void shrink(const fs::path& folder) try {
  constexpr uint64_t limit = 1024;
  trace::shrink_process(trace::list_trace_files(folder),
                        {sample_header().process_id(), sample_header().rank()}, limit);
} catch (const std::runtime_error& error) {
  throw InputError(error.what());
}

void read(std::string_view input, const fs::path& folder) {
  if (input.empty()) return;
  const int mode = static_cast<uint8_t>(input[0]) % modes;
  input.remove_prefix(1);
  if (mode == bundle) {
    trace::unpack_archive(test::write_file(folder / "bundle", input), folder);
  } else {
    int number = 0;
    for (std::string& segment : split_files(input)) {
      if (mode != as_it_is) repair(segment, mode != with_checksums);
      test::write_file(folder / ("rank." + std::to_string(number++) + ".rseg"), segment);
    }
  }
  if (mode == restarted) shrink(folder);
  read_trace(folder);
}

// Mutating compressed bytes would only exercise zstd.
std::string uncompressed(const fs::path& segment) {
  std::string plain;
  trace::SegmentScanner scanner(segment);
  while (auto chunk = scanner.next()) {
    const auto stored = trace::read_stored(scanner.file(), chunk->offset, chunk->frame).value();
    const trace::Bytes payload = trace::decompress(chunk->frame, stored).value();
    chunk->frame.codec = trace::Codec::none;
    plain += test::bytes_of(chunk->frame);
    plain.append(chunk->summary.begin(), chunk->summary.end());
    plain.append(payload.begin(), payload.end());
  }
  return plain;
}

Inputs make_seeds(const fs::path& folder) {
  trace::Writer writer(folder, sample_header());
  for (const trace::Record& record : sample_records()) {
    writer.add(record, record.has_death() ? 2 : 1);
  }
  writer.close();
  const fs::path segment = trace::list_trace_files(folder).segments.at(0);
  const std::string plain = uncompressed(segment);
  trace::pack_archive(folder, folder / "bundle");
  const auto in = [](Mode mode, std::string_view bytes) {
    return test::bytes_of(mode).append(bytes);
  };
  // A bundle that is not compressed is read too.
  return {in(as_it_is, test::read_file(segment)),
          in(with_checksums, test::read_file(segment)),
          in(with_sizes, plain),
          in(with_sizes, plain).append(next_file).append(plain),
          in(restarted, plain).append(next_file).append(plain),
          in(bundle, test::read_file(folder / "bundle")),
          in(bundle, InputStream(folder / "bundle").read())};
}

}  // namespace

const Target container_target{"container", read, make_seeds};

}  // namespace rankscope::fuzz
