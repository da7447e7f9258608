// Reads a few records of a few steps, so that memory follows the question and not the trace.
#pragma once

#include <functional>
#include <span>

#include "viewer/gui/data/inspect/source.h"
#include "viewer/model/assembly.h"

namespace rankscope::inspect {

analysis::TensorKey key_of(const TensorName& name);
TensorName name_of(const analysis::TensorKey& key);

// What it takes to read the chunks that hold records of these kinds, in the steps from `first` to
// `last`, in bytes of ordinary records.
uint64_t cost_of(const trace::Process& process, uint64_t kinds, int64_t first, int64_t last);

// Of all ranks' records in those steps, values included.
uint64_t bytes_of(const analysis::Run& run, int64_t first, int64_t last);

inline constexpr uint64_t tensor_kind = trace::kind_bit(trace::Record::kTensor);

// As many processes as `bytes` pays for in a step, and at least one. The rank comes first, then
// one of each pipeline stage, those that met an anomaly, and the rank's neighbours.
std::vector<size_t> affordable_processes(const analysis::Run& run, int64_t step,
                                         std::optional<int64_t> rank, uint64_t bytes);

// Those of the ranks that left a trace, in the order given.
std::vector<size_t> processes_of(const analysis::Run& run, std::span<const int64_t> ranks);

struct Slice {
  std::function<bool(const trace::Record&)> keep;
  uint64_t kinds = tensor_kind;  // of all records that `keep` passes
  bool values = false;           // also read the kept tensors' values
};

// One for each of `steps`, which ascend.
std::vector<analysis::Step> load_slices(const analysis::Run& run, std::span<const size_t> processes,
                                        std::span<const int64_t> steps, const Slice& slice,
                                        const Effort& effort);
analysis::Step load_slice(const analysis::Run& run, std::span<const size_t> processes, int64_t step,
                          const Slice& slice, const Effort& effort);

Slice slice_of(const TensorName& tensor, bool values);

// The one tensor that a slice holds. It has no shards if the slice is empty.
analysis::WholeTensor only_tensor(const analysis::Step& step);

// The piece of the query's rank and microbatch, or the nearest that there is.
analysis::Event nearest_piece(const analysis::WholeTensor& tensor, const Query& query);

}  // namespace rankscope::inspect
