// Writes one rank of a made-up job straight in the wire format, cutting chunks as the recorder
// does.
#pragma once

#include <stdexcept>
#include <string_view>

#include "formats/trace/fields.h"
#include "formats/trace/segment_writer.h"

namespace rankscope::bench {

struct Where {
  int64_t step = -1;
  int32_t microbatch = -1;
  uint32_t phase = 0;
  std::string_view site;
  uint64_t scope = 0;
};

class RankWriter {
 public:
  // `clock` is its monotonic clock when the job starts. `header(Encoder&)` writes the rest of it.
  template <typename Header>
  RankWriter(const std::filesystem::path& folder, uint32_t rank, uint64_t clock,
             const Header& header)
      : segments_(folder, {process_id(rank), rank}, trace::default_segment_bytes), clock_(clock) {
    const trace::ByteSpan record =
        encode(0, 0, {}, 0, trace::field::record::header, [&](trace::Encoder& out) {
          out.fixed64(trace::field::header::process_id, process_id(rank));
          out.number(trace::field::header::rank, rank);
          out.number(trace::field::header::start_time_ns, clock);
          header(out);
        });
    segments_.write_header({record.begin(), record.end()});
  }

  uint64_t next_id() { return ++id_; }
  [[nodiscard]] uint64_t records() const { return records_; }

  // `time` counts from the job's start.
  template <typename Body>
  void add(int64_t time, uint64_t id, const Where& where, uint32_t anomalies, uint32_t kind,
           const Body& body) {
    constexpr int64_t drain_period = 1'000'000'000;
    const trace::ByteSpan record = encode(time, id, where, anomalies, kind, body);
    const bool due = (clock_ + time) / drain_period != (clock_ + last_time_) / drain_period;
    if (due || !chunk_.try_add(record)) {
      cut();
      chunk_.add(record);
    }
    last_time_ = time;
    ++records_;
  }

  void close(int32_t exit_code) {
    namespace f = trace::field;
    cut();
    chunk_.add(encode(last_time_, 0, {}, 0, f::record::close, [&](trace::Encoder& out) {
      out.signed_number(f::close::exit_code, exit_code);
      out.nested(f::close::streams, [&] {
        out.number(f::stream_end::stream, 1);
        out.number(f::stream_end::position, position_);
      });
    }));
    segments_.write_own(chunk_);
  }

 private:
  static uint64_t process_id(uint32_t rank) { return (rank + uint64_t{1}) * 0x9e3779b97f4a7c15; }

  template <typename Body>
  trace::ByteSpan encode(int64_t time, uint64_t id, const Where& where, uint32_t anomalies,
                         uint32_t kind, const Body& body) {
    namespace f = trace::field::record;
    trace::Encoder out(buffer_);
    out.number(f::time_ns, clock_ + time);
    out.number(f::id, id);
    out.number(f::scope, where.scope);
    out.signed_number(f::step, where.step);
    out.signed_number(f::microbatch, where.microbatch);
    out.number(f::phase, where.phase);
    out.text(f::site, where.site);
    out.number(f::anomalies, anomalies);
    out.nested(kind, [&] { body(out); });
    if (out.overflowed()) throw std::length_error("a generated record is too long");
    return {buffer_.data(), out.size()};
  }

  void cut() {
    if (chunk_.record_count() == 0) return;
    const uint64_t end = position_ + chunk_.payload().size();
    segments_.write(chunk_, 1, position_, end);
    position_ = end;
    chunk_.clear();
  }

  trace::SegmentWriter segments_;
  trace::ChunkBuilder chunk_;
  trace::Bytes buffer_ = trace::Bytes(size_t{64} << 10);
  uint64_t clock_;
  uint64_t id_ = 0;
  uint64_t position_ = 0;
  uint64_t records_ = 0;
  int64_t last_time_ = 0;
};

}  // namespace rankscope::bench
