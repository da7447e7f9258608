// Chunks, the unit of a segment. docs/trace-format.md specifies their bytes.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "formats/trace/wire.h"

struct ZSTD_CCtx_s;

namespace rankscope::trace {

inline constexpr uint16_t format_major = 1;
inline constexpr uint32_t format_minor = 1;

// Readers refuse anything larger, before they allocate for it.
inline constexpr size_t max_summary_bytes = 4096;
inline constexpr size_t max_record_bytes = size_t{16} << 20;
inline constexpr size_t max_payload_bytes = size_t{32} << 20;
inline constexpr uint32_t max_world_size = uint32_t{1} << 20;

// Holds the writer's own records: Header, LostRecords and Close.
inline constexpr uint32_t own_stream = 0;

inline constexpr std::array<uint8_t, 8> chunk_marker = {0x89, 'R', 'S', 'C', 'K', '\r', '\n', 0x1a};

enum class Codec : uint16_t { none = 0, zstd = 1 };

// Followed by the summary and the payload. Every major version keeps `marker`, `major`,
// `summary_bytes` and `frame_hash`, so that a newer version can be told from damage.
struct ChunkFrame {
  std::array<uint8_t, 8> marker = chunk_marker;
  uint16_t major = format_major;
  Codec codec = Codec::zstd;
  uint32_t summary_bytes = 0;
  uint32_t stored_bytes = 0;
  uint32_t payload_bytes = 0;  // once decompressed
  uint64_t payload_hash = 0;   // of the stored bytes
  uint64_t frame_hash = 0;     // of the fields above and the summary
};
static_assert(sizeof(ChunkFrame) == 40);

uint64_t hash_bytes(ByteSpan bytes);

// `summary` must not exceed max_summary_bytes.
uint64_t hash_frame(const ChunkFrame& frame, ByteSpan summary);

// Empty if the stored bytes do not decode to the size that the frame states.
std::optional<Bytes> decompress(const ChunkFrame& frame, ByteSpan stored);

// A run of one stream of one process.
struct ChunkPlace {
  uint64_t process_id = 0;
  uint32_t rank = 0;
  uint32_t stream = 0;
  uint64_t begin = 0;
  uint64_t end = 0;
};

// Gathers encoded records into a `Chunk` message, and keeps their summary.
class ChunkBuilder {
 public:
  void add(ByteSpan record);
  // Adds the record, unless it should open the next chunk: this one is full, or it has some size
  // and the record belongs to another step.
  bool try_add(ByteSpan record);
  void clear();

  [[nodiscard]] uint64_t record_count() const { return totals_.records; }
  [[nodiscard]] ByteSpan payload() const { return payload_; }
  // An encoded `ChunkSummary`.
  [[nodiscard]] Bytes summary(const ChunkPlace& place) const;

 private:
  struct Facts;
  struct Totals {
    uint64_t records = 0;
    int64_t first_step = -1;
    int64_t last_step = -1;
    uint64_t first_time_ns = 0;
    uint64_t last_time_ns = 0;
    uint64_t kinds = 0;
    uint64_t anomalies = 0;
  };

  void add(ByteSpan record, const Facts& facts);

  Bytes payload_;
  Totals totals_;
};

// Compresses and frames chunks, reusing its memory.
class ChunkEncoder {
 public:
  ChunkEncoder();

  // The result is valid until the next call.
  ByteSpan encode(const ChunkBuilder& chunk, const ChunkPlace& place);

 private:
  std::unique_ptr<ZSTD_CCtx_s, size_t (*)(ZSTD_CCtx_s*)> context_;
  Bytes buffer_;
};

}  // namespace rankscope::trace
