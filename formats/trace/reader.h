// Reads a trace folder. Damage is reported and stepped over; it never yields wrong records.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// Something that should be in the trace and cannot be read.
struct Damage {
  std::optional<uint32_t> rank;
  std::string message;  // one line that names the file or stream, and what is lost
};

// One recording process.
struct Process {
  // The latest revision. If none survived, `has_header` is false and only rank and id are set.
  Header header;
  bool has_header = false;
  // Absent if the process was killed, or is still running.
  std::optional<Close> close;
  // When a process without `close` was last known to be alive; 0 if unknown.
  uint64_t heartbeat_unix_ns = 0;
  // The final totals, one for each cause and stream that lost any.
  std::vector<LostRecords> lost;
  // In stream order, then by position. Records recovered from a ring appear as one more chunk.
  std::vector<ChunkSummary> chunks;
};

using ChunkFilter = std::function<bool(const ChunkSummary&)>;

// The record may be moved from. `stream` is that of its chunk.
using RecordVisitor = std::function<void(Record& record, uint32_t stream)>;

// Gets an encoded `Record`, which is valid only during the call. Returns false if it is malformed.
using EncodedVisitor = std::function<bool(std::span<const uint8_t> record, uint32_t stream)>;

class Reader {
 public:
  // Reads the summaries and the recorder's own records, and recovers rings. Throws InputError if
  // the folder is missing, is not a trace, mixes two runs, or has a newer major format version.
  explicit Reader(const std::filesystem::path& folder);
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  [[nodiscard]] const std::filesystem::path& folder() const;

  // Ordered by attempt, rank and start time.
  [[nodiscard]] std::span<const Process> processes() const;

  // Visits the records of those chunks of `processes()[process]` that pass the filter, in the order
  // of `chunks`. An empty filter passes all. Safe to call from several threads.
  void read(size_t process, const ChunkFilter& filter, const RecordVisitor& visit) const;

  // The same for those who need few of the records or of their fields. `chunks` are indices into
  // the process's.
  void read_encoded(size_t process, std::span<const size_t> chunks,
                    const EncodedVisitor& visit) const;

  // What was found on opening, and by `read` so far: payloads are verified only when read.
  [[nodiscard]] std::vector<Damage> damage() const;
  [[nodiscard]] bool has_damage() const;

  // Checks every payload's checksum without decoding it, so that `damage` is complete. It stops
  // early once `go_on`, which may be called from any thread, returns false.
  void verify(const std::function<bool()>& go_on = {}) const;

  [[nodiscard]] uint64_t bytes_on_disk() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The bit of `ChunkSummary.kinds` for one kind of record.
constexpr uint64_t kind_bit(Record::BodyCase kind) { return uint64_t{1} << kind; }

}  // namespace rankscope::trace
