// The rings that a killed process leaves. The bits of an input's first byte say what is repaired,
// so that mutations get past the checksums.
#include <algorithm>
#include <cstring>

#include "formats/trace/ring_format.h"
#include "formats/trace/writer.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/traces.h"
#include "tests/support/files.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;
using trace::guard;
using trace::RingHeader;

enum Option : uint8_t { header_hash = 1, guarded_words = 2, commit_words = 4, beside_segment = 8 };

void repair_frames(const RingHeader& header, std::string& ring) {
  if (header.data_offset >= ring.size() || header.capacity == 0 ||
      header.capacity > ring.size() - header.data_offset) {
    return;
  }
  const auto data = std::span(ring).subspan(header.data_offset, header.capacity);
  const uint64_t tail = trace::unguard(header.tail).value_or(0);
  trace::Bytes stream(data.size());
  for (size_t i = 0; i < data.size(); ++i) stream[i] = data[(tail + i) % data.size()];
  for (size_t at = 0; at < stream.size();) {
    const trace::ByteSpan record = trace::claimed_record(trace::ByteSpan(stream).subspan(at));
    if (!record.empty()) {
      const std::string word = test::bytes_of(trace::commit_word(tail + at, record));
      for (size_t i = 0; i < word.size(); ++i) data[(tail + at + i) % data.size()] = word[i];
    }
    at += trace::frame_bytes(record.size());
  }
}

void repair(std::string& ring, int options) {
  RingHeader header;
  if (ring.size() < sizeof header) return;
  std::memcpy(static_cast<void*>(&header), ring.data(), sizeof header);
  if ((options & header_hash) != 0) header.hash = trace::hash_ring_header(header);
  if ((options & guarded_words) != 0) {
    for (uint64_t* word : {&header.head, &header.tail, &header.heartbeat_unix_us,
                           &header.own_position, &header.thread_rings}) {
      *word = guard(*word);
    }
    std::ranges::transform(header.lost, header.lost.begin(), guard);
  }
  std::memcpy(ring.data(), &header, sizeof header);
  if ((options & commit_words) != 0) repair_frames(header, ring);
}

void read(std::string_view input, const fs::path& folder) {
  if (input.empty()) return;
  const int options = static_cast<uint8_t>(input[0]);
  if ((options & beside_segment) != 0) {
    trace::Writer writer(folder, sample_header());
    writer.add({});
    writer.flush();
  }
  int number = 0;
  for (std::string& ring : split_files(input.substr(1))) {
    repair(ring, options);
    test::write_file(folder / (std::to_string(number++) + ".ring"), ring);
  }
  read_trace(folder);
}

std::string sample_ring(uint32_t stream, uint64_t tail) {
  std::string data;
  for (const trace::Record& record : sample_records()) {
    const std::string bytes = record.SerializeAsString();
    const size_t end = data.size() + trace::frame_bytes(bytes.size());
    data += test::bytes_of(uint64_t{bytes.size()}) + bytes;
    data.resize(end);
  }
  RingHeader header{.data_offset = sizeof header,
                    .capacity = data.size() + 2 * trace::commit_bytes,
                    .process_id = sample_header().process_id(),
                    .rank = sample_header().rank(),
                    .stream = stream,
                    .head = tail + data.size(),
                    .tail = tail};
  data.resize(header.capacity);
  std::ranges::rotate(data, data.end() - static_cast<ptrdiff_t>(tail % data.size()));
  std::string ring = test::bytes_of(header) + data;
  repair(ring, header_hash | guarded_words | commit_words);
  return ring;
}

Inputs make_seeds(const fs::path& /*folder*/) {
  constexpr char all = header_hash | guarded_words | commit_words;
  return {'\0' + sample_ring(1, 0), all + sample_ring(1, 4000),
          (char{all | beside_segment} + sample_ring(1, 8))
              .append(next_file)
              .append(sample_ring(trace::process_stream, 0))};
}

}  // namespace

const Target ring_target{"ring", read, make_seeds};

}  // namespace rankscope::fuzz
