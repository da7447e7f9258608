// A pass over all records of one kind, which holds none of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "viewer/findings/report.h"

namespace rankscope::trace {
class Reader;
class Record;
}  // namespace rankscope::trace

namespace rankscope::tables {

struct Source {
  const trace::Reader& reader;
  uint32_t attempt = 0;
  // Hears the share that is done. If it returns false, the pass stops with what it has.
  std::function<bool(double)> progress;
};

// One record that stands for a group of like ones.
struct Example {
  int64_t rank = 0;
  uint64_t record = 0;
  analysis::Place place;
};

// Rank by rank. `kind` is a `Record::BodyCase`.
void scan(const Source& source, int kind, std::optional<int64_t> step,
          const std::function<void(int64_t rank, const trace::Record&)>& visit);

}  // namespace rankscope::tables
