// Writes one process's trace from Protobuf messages, for importers and tests. A running job uses
// librankscope instead.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>

#include "formats/trace/segment_writer.h"
#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// Failures throw std::system_error. Without `close`, the trace reads as one whose end is missing.
class Writer {
 public:
  // Creates the folder if needed. A header without a process id gets a random one.
  Writer(const std::filesystem::path& folder, Header header,
         uint64_t segment_bytes = default_segment_bytes);

  // Streams count from 1. Mind that a record outside any step needs `step` set to -1.
  void add(const Record& record, uint32_t stream = 1);
  // Ends the open chunk of each stream.
  void flush();
  // Notes records that should have been written. `lost.count` is a running total.
  void lose(const LostRecords& lost);
  void close(int32_t exit_code = 0, bool interrupted = false);
  // In place of `close`: ends the trace as that of a process killed after this sign of life.
  void abandon(uint64_t heartbeat_unix_ns);

 private:
  struct Stream {
    ChunkBuilder chunk;
    uint64_t position = 0;
  };

  void cut(uint32_t number, Stream& stream);

  std::filesystem::path folder_;
  Header header_;
  SegmentWriter segments_;
  std::map<uint32_t, Stream> streams_;
  uint64_t last_time_ns_ = 0;
};

}  // namespace rankscope::trace
