#include "runtime/op/collectives.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/trace/conventions.h"

namespace rankscope::runtime {
namespace {

// A send has no destination, a receive has no source, and only they have a peer.
Transfer transfer_of(TransferKind kind, Group group, const Tensor& source,
                     const Tensor& destination, int peer = -1) {
  Transfer transfer{.kind = kind, .group = group, .peer = peer};
  for (const Tensor* tensor : {&source, &destination}) {
    if (!tensor->defined()) continue;
    if (!tensor->contiguous()) throw std::logic_error("a collective needs contiguous tensors");
    transfer.dtype = tensor->dtype();
  }
  if (source.defined()) {
    transfer.source = source.address();
    transfer.send_count = source.size();
  }
  if (destination.defined()) {
    transfer.destination = destination.address();
    transfer.receive_count = destination.size();
  }
  return transfer;
}

Transfer sending(const Tensor& tensor, Group group, int peer) {
  return transfer_of(TransferKind::send, group, tensor, {}, peer);
}

Transfer receiving(const Tensor& tensor, Group group, int peer) {
  return transfer_of(TransferKind::receive, group, {}, tensor, peer);
}

// A collective on a value belongs to the value's site. One on a temporary has no `input`.
CollectiveCall call_of(const Context& context, const Transfer& transfer,
                       const Value* input = nullptr) {
  CollectiveCall call{transfer, context.where()};
  if (input != nullptr) {
    call.where.site = input->site;
    call.input = input->id;
  }
  return call;
}

Scope run_once(Context& context, const CollectiveCall& call) {
  return std::move(context.communicator().run({&call, 1}).front());
}

// Faults spare the counts and keys, which decide the sizes of later buffers.
bool planted(const Context& context, Fault fault, const CollectiveCall& call) {
  return !kernels::is_integer(call.transfer.dtype) && context.faults().planted(fault, call.where);
}

// `splits` keeps what the transfer then points to.
void drop_last_element(Transfer& transfer, std::vector<uint64_t>& splits) {
  if (transfer.send_count == 0) return;
  --transfer.send_count;
  if (transfer.kind == TransferKind::all_reduce) --transfer.receive_count;
  if (transfer.send_splits.empty()) return;
  splits.assign(transfer.send_splits.begin(), transfer.send_splits.end());
  --*std::find_if(splits.rbegin(), splits.rend(), [](uint64_t count) { return count > 0; });
  transfer.send_splits = splits;
}

// Absent if a fault skipped the call. `result` is then zero, unless the call works in place.
using Outcome = std::optional<Scope>;

Outcome run(Context& context, const Transfer& transfer, const Tensor& result, const Value* input) {
  CollectiveCall call = call_of(context, transfer, input);
  if (planted(context, Fault::skip_collective, call)) {
    if (transfer.kind != TransferKind::all_reduce) context.device().fill(result, 0);
    return std::nullopt;
  }
  if (planted(context, Fault::double_collective, call)) run_once(context, call);
  std::vector<uint64_t> splits;
  if (planted(context, Fault::short_collective, call)) drop_last_element(call.transfer, splits);
  return run_once(context, call);
}

std::vector<uint64_t> shares_of(const Tensor& whole, int members) {
  const bool one_row = whole.rows() == 1;
  std::vector<uint64_t> counts(members);
  for (int i = 0; i < members; ++i) {
    counts[i] = one_row ? share_of(whole.columns(), members, i).length
                        : share_of(whole.rows(), members, i).length * whole.columns();
  }
  return counts;
}

std::vector<uint64_t> elements_of(const std::vector<int64_t>& rows, int64_t columns) {
  std::vector<uint64_t> counts(rows.begin(), rows.end());
  for (uint64_t& count : counts) count *= columns;
  return counts;
}

Outcome run_all_reduce(Context& context, const Tensor& tensor, Group group, ReduceOp op,
                       const Value* input) {
  Transfer transfer = transfer_of(TransferKind::all_reduce, group, tensor, tensor);
  transfer.reduce_op = op;
  return run(context, transfer, tensor, input);
}

Outcome run_all_gather(Context& context, const Tensor& share, Group group, const Tensor& whole,
                       const Value* input) {
  const std::vector<uint64_t> counts = shares_of(whole, context.size(group));
  Transfer transfer = transfer_of(TransferKind::all_gather, group, share, whole);
  transfer.receive_splits = counts;
  return run(context, transfer, whole, input);
}

Outcome run_all_to_all(Context& context, const Tensor& tensor, Group group, const RowRoutes& routes,
                       const Tensor& result, const Value* input) {
  const std::vector<uint64_t> sent = elements_of(routes.sent, tensor.columns());
  const std::vector<uint64_t> received = elements_of(routes.received, tensor.columns());
  Transfer transfer = transfer_of(TransferKind::all_to_all, group, tensor, result);
  transfer.send_splits = sent;
  transfer.receive_splits = received;
  return run(context, transfer, result, input);
}

Value record_sum(Context& context, const Scope& scope, Value value) {
  value.id = context.record(scope.inside(), value, value.name, RANKSCOPE_REDUCTION_AFTER).id;
  return value;
}

// The suffix says that only some layouts have this copy.
Value record_moved(Context& context, const Scope& scope, Value value, const char* suffix) {
  const std::string name = std::string(value.name) + trace::tensor_names::moved_separator + suffix;
  RankscopeWhere where = scope.inside();
  where.site = value.site;
  value.id = context.record(where, value, name.c_str(), RANKSCOPE_REDUCTION_NONE).id;
  return value;
}

CollectiveCall call_for(const Context& context, const Message& message, const Transfer& transfer) {
  CollectiveCall call = call_of(context, transfer, &message.value);
  call.where.microbatch = static_cast<int32_t>(message.microbatch);
  call.where.phase = static_cast<int32_t>(message.phase);
  return call;
}

}  // namespace

Value all_reduce(Context& context, const Value& partial, Group replicas) {
  const Group group = partial.placement.partial_over;
  Value sum = partial;
  sum.placement.partial_over = Group::self;
  sum.placement.replicated_over = replicas;
  if (context.size(group) == 1) return sum;
  const Outcome scope = run_all_reduce(context, partial.data, group, ReduceOp::sum, &partial);
  return scope ? record_sum(context, *scope, sum) : sum;
}

Value reduce_scatter(Context& context, const Value& partial, Placement placement) {
  const Group group = partial.placement.partial_over;
  Value sum = partial;
  sum.placement = std::move(placement);
  if (context.size(group) == 1) return sum;
  sum.data = context.allocate(partial.data.dtype(), sum.placement);
  const std::vector<uint64_t> counts = shares_of(partial.data, context.size(group));
  Transfer transfer = transfer_of(TransferKind::reduce_scatter, group, partial.data, sum.data);
  transfer.reduce_op = ReduceOp::sum;
  transfer.send_splits = counts;
  const Outcome scope = run(context, transfer, sum.data, &partial);
  if (!scope) {
    const auto first =
        static_cast<int64_t>(std::reduce(counts.begin(), counts.begin() + context.index(group)));
    sum.data = partial.data.reshape(1, partial.data.size())
                   .slice_columns(first, sum.data.size())
                   .reshape(sum.data.rows(), sum.data.columns());
  }
  return scope ? record_sum(context, *scope, sum) : sum;
}

Value all_gather(Context& context, const Value& share, Group group, AxisRef rows) {
  if (context.size(group) == 1) return share;
  Value whole = share;
  whole.data = context.device().allocate(share.data.dtype(), rows->size, share.data.columns());
  whole.placement.rows = std::move(rows);
  whole.placement.replicated_over = group;
  const Outcome scope = run_all_gather(context, share.data, group, whole.data, &share);
  return scope ? record_moved(context, *scope, whole, "gathered") : whole;
}

Value all_to_all(Context& context, const char* site, const Value& value, Group group,
                 const RowRoutes& routes, AxisRef rows) {
  if (context.size(group) == 1) return value;
  Value moved = value;
  moved.data = context.device().allocate(value.data.dtype(), rows->size, value.data.columns());
  moved.placement.rows = std::move(rows);
  Value sent = value;
  sent.site = site;
  const Outcome scope = run_all_to_all(context, value.data, group, routes, moved.data, &sent);
  return scope ? record_moved(context, *scope, moved, "received") : moved;
}

Value swap_with_stages(Context& context, const std::optional<Message>& outgoing,
                       const std::optional<Message>& incoming) {
  std::vector<CollectiveCall> calls;
  if (outgoing) {
    calls.push_back(
        call_for(context, *outgoing, sending(outgoing->value.data, Group::pp, outgoing->stage)));
  }
  if (incoming) {
    calls.push_back(
        call_for(context, *incoming, receiving(incoming->value.data, Group::pp, incoming->stage)));
  }
  if (calls.empty()) return {};
  const std::vector<Scope> scopes = context.communicator().run(calls);
  return incoming ? record_moved(context, scopes.back(), incoming->value, "received") : Value();
}

void all_reduce(Context& context, const Tensor& tensor, Group group, ReduceOp op) {
  if (context.size(group) > 1) run_all_reduce(context, tensor, group, op, nullptr);
}

void all_gather(Context& context, const Tensor& share, Group group, const Tensor& whole) {
  if (context.size(group) == 1) {
    context.device().copy(share, whole);
  } else {
    run_all_gather(context, share, group, whole, nullptr);
  }
}

Tensor all_to_all(Context& context, const Tensor& tensor, Group group, const RowRoutes& routes) {
  if (context.size(group) == 1) return tensor;
  const int64_t rows = std::reduce(routes.received.begin(), routes.received.end());
  Tensor result = context.device().allocate(tensor.dtype(), rows, tensor.columns());
  run_all_to_all(context, tensor, group, routes, result, nullptr);
  return result;
}

Tensor all_to_all(Context& context, const Tensor& tensor, Group group) {
  const std::vector<int64_t> rows(context.size(group), tensor.rows() / context.size(group));
  return all_to_all(context, tensor, group, {rows, rows});
}

Tensor pass_around_ring(Context& context, const Tensor& tensor, Group group) {
  const int size = context.size(group);
  if (size == 1) return tensor;
  const int index = context.index(group);
  Tensor result = context.allocate_like(tensor);
  std::array calls = {call_of(context, sending(tensor, group, (index + 1) % size)),
                      call_of(context, receiving(result, group, (index + size - 1) % size))};
  if (planted(context, Fault::skip_collective, calls[0])) return tensor;
  if (planted(context, Fault::double_collective, calls[0])) context.communicator().run(calls);
  if (planted(context, Fault::short_collective, calls[0])) --calls[0].transfer.send_count;
  context.communicator().run(calls);
  return result;
}

void send(Context& context, const Tensor& tensor, int rank) {
  run_once(context, call_of(context, sending(tensor, Group::world, rank)));
}

void receive(Context& context, const Tensor& tensor, int rank) {
  run_once(context, call_of(context, receiving(tensor, Group::world, rank)));
}

}  // namespace rankscope::runtime
