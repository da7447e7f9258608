// usage: write-oversized-trace ranks|steps|tensor|chunk|ring FOLDER
// Writes a trace that claims too much of one thing, under sound checksums.
#include <cstring>

#include "formats/trace/folder.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/writer.h"
#include "tests/support/files.h"

namespace rankscope::trace {
namespace {

constexpr uint64_t hundred_gigabytes = 100'000'000'000;

// The most that a frame's fields can say.
void append_huge_chunk(const std::filesystem::path& segment) {
  ChunkFrame frame{.stored_bytes = UINT32_MAX, .payload_bytes = UINT32_MAX};
  frame.frame_hash = hash_frame(frame, {});
  test::write_file(segment, test::read_file(segment) + test::bytes_of(frame));
}

void write(std::string_view what, const std::filesystem::path& folder) {
  Header header;
  header.set_world_size(what == "ranks" ? 1'000'000'000 : 1);
  Writer writer(folder, header);
  Record record;
  record.set_id(1);
  record.set_site("embedding");
  Tensor& tensor = *record.mutable_tensor();
  tensor.set_name("output");
  tensor.set_dtype(DTYPE_U8);
  if (what == "tensor") {
    tensor.mutable_placement()->add_axes()->set_size(hundred_gigabytes);
    tensor.mutable_fingerprint()->set_count(hundred_gigabytes);
    tensor.set_value_bytes(hundred_gigabytes);
  }
  writer.add(record);
  if (what == "steps") record.set_step(1'000'000'000'000);
  record.mutable_values()->set_data("abc");
  writer.add(record);
  writer.close();

  if (what == "chunk") append_huge_chunk(list_trace_files(folder).segments.at(0));
  if (what == "ring") {
    RingHeader ring{.capacity = hundred_gigabytes, .stream = 1, .head = guard(hundred_gigabytes)};
    ring.hash = hash_ring_header(ring);
    test::write_file(folder / "huge.ring", test::bytes_of(ring));
  }
}

}  // namespace
}  // namespace rankscope::trace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  rankscope::trace::write(argv[1], argv[2]);
}
