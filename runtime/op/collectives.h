// Collectives on tensors. A group of one rank makes none. All tensors are contiguous.
#pragma once

#include <optional>

#include "runtime/op/context.h"

namespace rankscope::runtime {

// ---- Between operations: the result is recorded under the site that made the input. ----

// Sums a partial value in place. `replicas` is everyone who then holds the same sum.
Value all_reduce(Context& context, const Value& partial, Group replicas);

// Sums a partial value, and leaves each member its share_of() the rows, or of a single row's
// columns. `placement` describes this rank's share.
Value reduce_scatter(Context& context, const Value& partial, Placement placement);

// Joins equal shares of rows. `rows` describes them all.
Value all_gather(Context& context, const Value& share, Group group, AxisRef rows);

// How many rows go to each member of a group, and come from each.
struct RowRoutes {
  std::vector<int64_t> sent;
  std::vector<int64_t> received;

  [[nodiscard]] RowRoutes reversed() const { return {received, sent}; }
};

// `rows` describes those that arrive. The call belongs to `site`, and the copy to the value's.
Value all_to_all(Context& context, const char* site, const Value& value, Group group,
                 const RowRoutes& routes, AxisRef rows);

// A value on its way between pipeline stages.
struct Message {
  Value value;  // to receive: allocated and placed, with the site and name that the sender gave it
  int stage = 0;
  int64_t microbatch = 0;
  Phase phase = Phase::forward;
};

// Sends and receives at once. Returns what was received, if anything.
Value swap_with_stages(Context& context, const std::optional<Message>& outgoing,
                       const std::optional<Message>& incoming);

// ---- Within an operation: only the collective is recorded. ----

void all_reduce(Context& context, const Tensor& tensor, Group group, ReduceOp op = ReduceOp::sum);

// The inverse of reduce_scatter's split. `share` does not overlap `whole`.
void all_gather(Context& context, const Tensor& share, Group group, const Tensor& whole);

Tensor all_to_all(Context& context, const Tensor& tensor, Group group, const RowRoutes& routes);
// An equal number of rows for each member.
Tensor all_to_all(Context& context, const Tensor& tensor, Group group);

// Passes a tensor to the next member, and returns that of the previous one.
Tensor pass_around_ring(Context& context, const Tensor& tensor, Group group);

void send(Context& context, const Tensor& tensor, int rank);
void receive(Context& context, const Tensor& tensor, int rank);

}  // namespace rankscope::runtime
