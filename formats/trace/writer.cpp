#include "formats/trace/writer.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "formats/trace/ring_format.h"

namespace rankscope::trace {
namespace {

Header completed(Header header) {
  if (header.process_id() == 0) header.set_process_id(random_process_id());
  header.set_format_minor(format_minor);
  // They were positions in another writer's streams.
  if (header.has_discarded()) header.mutable_discarded()->clear_streams();
  return header;
}

Record own_record(uint64_t time_ns) {
  Record record;
  record.set_time_ns(time_ns);
  record.set_step(-1);
  record.set_microbatch(-1);
  return record;
}

Bytes serialize(const Record& record) {
  const std::string bytes = record.SerializeAsString();
  return {bytes.begin(), bytes.end()};
}

}  // namespace

Writer::Writer(const std::filesystem::path& folder, Header header, uint64_t segment_bytes)
    : folder_(folder),
      header_(completed(std::move(header))),
      segments_(folder, {header_.process_id(), header_.rank(), header_.attempt()}, segment_bytes),
      last_time_ns_(header_.start_time_ns()) {
  std::filesystem::create_directories(folder);
  Record record = own_record(last_time_ns_);
  *record.mutable_header() = header_;
  segments_.write_header(serialize(record));
}

void Writer::add(const Record& record, uint32_t stream) {
  if (stream == own_stream) throw std::invalid_argument("stream 0 is the writer's own");
  last_time_ns_ = std::max<uint64_t>(last_time_ns_, record.time_ns());
  const Bytes bytes = serialize(record);
  Stream& open = streams_[stream];
  if (open.chunk.try_add(bytes)) return;
  cut(stream, open);
  open.chunk.add(bytes);
}

void Writer::cut(uint32_t number, Stream& stream) {
  if (stream.chunk.record_count() == 0) return;
  const uint64_t end = stream.position + stream.chunk.payload().size();
  segments_.write(stream.chunk, number, stream.position, end);
  stream.position = end;
  stream.chunk.clear();
}

void Writer::flush() {
  for (auto& [number, stream] : streams_) cut(number, stream);
}

void Writer::lose(const LostRecords& lost) {
  Record record = own_record(last_time_ns_);
  record.set_anomalies(ANOMALY_LOST_RECORDS);
  *record.mutable_lost_records() = lost;
  ChunkBuilder chunk;
  chunk.add(serialize(record));
  segments_.write_own(chunk);
}

void Writer::abandon(uint64_t heartbeat_unix_ns) {
  flush();
  RingHeader ring{.data_offset = sizeof(RingHeader),
                  .capacity = commit_bytes,
                  .process_id = header_.process_id(),
                  .rank = header_.rank(),
                  .stream = process_stream,
                  .heartbeat_unix_us = guard(heartbeat_unix_ns / 1000),
                  .own_position = guard(segments_.own_position())};
  ring.hash = hash_ring_header(ring);
  ring.lost.fill(guard(0));
  const ProcessIdentity identity{header_.process_id(), header_.rank(), header_.attempt()};
  const File file = File::create(folder_ / identity.ring_name(process_stream));
  file.allocate(ring.data_offset + ring.capacity);
  file.write(0, {reinterpret_cast<const uint8_t*>(&ring), sizeof ring});
}

void Writer::close(int32_t exit_code, bool interrupted) {
  flush();
  Record record = own_record(last_time_ns_);
  Close& close = *record.mutable_close();
  close.set_exit_code(exit_code);
  close.set_interrupted(interrupted);
  for (const auto& [number, stream] : streams_) {
    StreamEnd& end = *close.add_streams();
    end.set_stream(number);
    end.set_position(stream.position);
  }
  ChunkBuilder chunk;
  chunk.add(serialize(record));
  segments_.write_own(chunk);
}

}  // namespace rankscope::trace
