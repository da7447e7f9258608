// The tensors of one step, and which of them a selection means.
#pragma once

#include <vector>

#include "viewer/gui/data/inspect/source.h"

namespace rankscope::inspect {

struct Holder {
  int64_t rank = 0;
  int64_t microbatch = -1;
  uint64_t record = 0;
  uint64_t scope = 0;
  bool non_finite = false;  // in padding too
};

struct Entry {
  TensorName tensor;
  bool non_finite = false;
  bool padding_non_finite = false;
  bool has_nan = false;   // or may have, in padding
  bool is_batch = false;  // it describes the batch: tokens, masks, boundaries
  std::vector<Holder> holders;

  // That of the rank and the microbatch, or the nearest; one that is not finite before the others.
  [[nodiscard]] const Holder& holder(std::optional<int64_t> rank,
                                     std::optional<int64_t> microbatch) const;
};

struct Catalog {
  int64_t step = 0;
  std::vector<Entry> entries;  // by phase, then as first recorded
  analysis::Ranks ranks;       // that were read
  bool every_rank = true;
  std::string why_empty;

  // The tensor with the record's id or inside it; or else that of the place; or else the last that
  // the rank recorded before the record; or else the first that is not finite.
  [[nodiscard]] std::optional<size_t> find(const analysis::Place& place,
                                           std::optional<int64_t> rank, uint64_t record) const;
};

Catalog list_tensors(const Source& source, int64_t step, std::optional<int64_t> rank,
                     const Effort& effort);

}  // namespace rankscope::inspect
