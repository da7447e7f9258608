// The least that any reader of a whole trace must do: read its chunks and decompress them, on all
// cores. It verifies no checksum and looks at no record.
#include <zstd.h>

#include <atomic>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "formats/base/parallel.h"
#include "formats/trace/chunk.h"
#include "formats/trace/file.h"
#include "formats/trace/folder.h"

namespace {

namespace trace = rankscope::trace;

uint64_t decompress_segment(const std::filesystem::path& path) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                   ZSTD_freeDCtx);
  const trace::File file = trace::File::open(path);
  trace::ChunkFrame frame;
  trace::Bytes stored;
  trace::Bytes payload;
  uint64_t bytes = 0;
  uint64_t offset = 0;
  while (file.read(offset, {reinterpret_cast<uint8_t*>(&frame), sizeof frame}) == sizeof frame) {
    if (frame.marker != trace::chunk_marker)
      throw std::runtime_error(path.string() + " is damaged");
    stored.resize(std::max<size_t>(stored.size(), frame.stored_bytes));
    payload.resize(std::max<size_t>(payload.size(), frame.payload_bytes));
    offset += sizeof frame + frame.summary_bytes;
    offset += file.read(offset, std::span(stored).first(frame.stored_bytes));
    if (frame.codec == trace::Codec::zstd &&
        ZSTD_decompressDCtx(context.get(), payload.data(), payload.size(), stored.data(),
                            frame.stored_bytes) != frame.payload_bytes)
      throw std::runtime_error(path.string() + " does not decompress");
    bytes += frame.payload_bytes;
  }
  return bytes;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::filesystem::path> segments;
  for (const char* folder : std::span(argv, argc).subspan(1)) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().extension() == trace::segment_extension) segments.push_back(entry.path());
    }
  }
  if (segments.empty()) throw std::runtime_error("usage: decompress_trace TRACE...");
  std::atomic<uint64_t> bytes = 0;
  rankscope::parallel_for(segments.size(),
                          [&](size_t i) { bytes += decompress_segment(segments[i]); });
  std::printf("{\"bytes\": %ju}\n", static_cast<uintmax_t>(bytes));
} catch (const std::exception& error) {
  std::fprintf(stderr, "decompress_trace: %s\n", error.what());
  return 2;
}
