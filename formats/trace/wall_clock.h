#pragma once

#include <cstdint>

#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// A record's time by its host's wall clock, on which hosts agree only roughly.
inline uint64_t unix_ns_of(const Header& header, uint64_t time_ns) {
  return header.start_unix_ns() + (time_ns - header.start_time_ns());
}

}  // namespace rankscope::trace
