// The bodies of the made-up job's records.
#pragma once

#include "bench/viewer/made_up_job.h"
#include "formats/trace/wire.h"

namespace rankscope::bench {

// Repeatable noise.
constexpr uint64_t scramble(uint64_t a, uint64_t b) {
  uint64_t x = (a ^ (a >> 31)) * 0xd6e8feb86659fd93 + b + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline constexpr int64_t sequence_length = 4096;
inline constexpr int64_t hidden_size = 8192;

// A whole tensor, or one term of it. The terms' sketches add up to that of the whole.
struct MadeUpTensor {
  std::string_view name;
  uint32_t role = 0;
  uint64_t content = 0;  // equal for all pieces of one tensor
  int64_t sample = -1;   // without one, it is a weight's shard
  int shard = 0;
  std::string_view group;
  int term = -1;  // of `terms` in the group; without one, it is replicated over the group
  int terms = 1;
  bool reduced = false;
  bool bad = false;
};

void write_tensor(trace::Encoder& out, const MadeUpTensor& piece);
void write_header(trace::Encoder& out, const Shape& shape, int stage, int replica, int member);

}  // namespace rankscope::bench
