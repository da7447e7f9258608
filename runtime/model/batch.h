// A microbatch as the model sees it, and the residual stream's way into and out of TP regions.
#pragma once

#include "runtime/data/microbatch.h"
#include "runtime/op/operation.h"

namespace rankscope::runtime {

struct Batch {
  Batch(Microbatch loaded, const dataset::Dataset& from, int64_t seq_length,
        const Context& context);

  // Puts the tensors on the device, as the operation at site `batch`.
  void publish(Context& context);

  Microbatch host;
  const dataset::Dataset* source;
  // This CP rank's tokens, and those of them whose residual stream this rank holds.
  AxisRef rows;
  AxisRef stream_rows;

  Value tokens;
  Value labels;
  Value loss_mask;
  Value positions;
  Value cu_seqlens;
  Value cu_seqlens_padded;
  Boundaries boundaries;  // those two, on the host
};

// The boundaries for an operation's kernels, recorded as it gets them.
Boundaries read_boundaries(const Context& context, const Operation& op, const Batch& batch);

Placement stream_placement(const Context& context, const Batch& batch, AxisRef columns);

// Each is the other's derivative, so both serve both directions.

// Gives every TP rank all rows of a value of the residual stream.
Value enter_tp_region(Context& context, const Batch& batch, const Value& value);
// Sums the TP ranks' partial values into the residual stream.
Value leave_tp_region(Context& context, const Batch& batch, const Value& partial);

}  // namespace rankscope::runtime
