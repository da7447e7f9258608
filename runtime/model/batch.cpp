#include "runtime/model/batch.h"

#include "formats/trace/conventions.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {

namespace {

Value offsets_value(const Context& context, const char* name, const std::vector<int32_t>& offsets) {
  return {
      .data = upload(context.device(), DType::i32, offsets, std::ssize(offsets)),
      .placement = {nullptr, whole_axis(RANKSCOPE_AXIS_COLUMN, std::ssize(offsets)), Group::tp_cp},
      .name = name,
      .role = RANKSCOPE_ROLE_LOCAL};
}

}  // namespace

Batch::Batch(Microbatch loaded, const dataset::Dataset& from, int64_t seq_length,
             const Context& context)
    : host(std::move(loaded)), source(&from) {
  std::vector<RankscopeRange> ranges;
  for (const KeyRange& keys : host.keys) ranges.push_back({keys.start, keys.length});
  rows = ranged_axis(RANKSCOPE_AXIS_TOKEN, seq_length, ranges);
  const Layout& layout = context.layout();
  stream_rows = layout.sequence_parallel
                    ? slice_axis(*rows, share_of(rows->size, layout.tp, context.index(Group::tp)))
                    : rows;
}

void Batch::publish(Context& context) {
  ScopeGuard place(context);
  place.phase(Phase::data);
  Operation op(context, "batch", "load", {});
  kernels::Device& device = context.device();
  const auto by_token = [&](const char* name, DType dtype, const auto& elements) {
    return op.output(name, upload(device, dtype, elements), {rows, nullptr, Group::tp_pp},
                     {.role = RANKSCOPE_ROLE_DATA});
  };
  tokens = by_token(trace::tensor_names::tokens, DType::i64, host.tokens);
  labels = by_token(trace::tensor_names::labels, DType::i64, host.labels);
  loss_mask = by_token(trace::tensor_names::loss_mask, DType::f32, host.loss_mask);
  positions = by_token(trace::tensor_names::positions, DType::i32, host.positions);

  boundaries = {host.cu_seqlens, host.cu_seqlens_padded};
  context.faults().on_boundaries(context.where(), host, boundaries);
  const auto by_sequence = [&](const char* name, const std::vector<int32_t>& offsets) {
    const Value value = offsets_value(context, name, offsets);
    return op.output(name, value.data, value.placement, {.role = value.role});
  };
  cu_seqlens = by_sequence(trace::tensor_names::cu_seqlens, boundaries.real);
  cu_seqlens_padded = by_sequence(trace::tensor_names::cu_seqlens_padded, boundaries.padded);

  constexpr int64_t fields = sizeof(DocumentRow) / sizeof(int64_t);
  const Tensor documents = device.allocate(DType::i64, std::ssize(host.documents), fields);
  device.upload(std::as_bytes(std::span(host.documents)), documents);
  op.output(trace::tensor_names::documents, documents,
            {whole_axis(RANKSCOPE_AXIS_ROW, documents.rows()),
             whole_axis(RANKSCOPE_AXIS_COLUMN, fields), Group::tp_cp},
            {.role = RANKSCOPE_ROLE_LOCAL});
}

Boundaries read_boundaries(const Context& context, const Operation& op, const Batch& batch) {
  Boundaries boundaries = batch.boundaries;
  if (!context.observed()) return boundaries;
  context.faults().on_boundaries(context.where(), batch.host, boundaries);
  op.record_input(offsets_value(context, trace::tensor_names::cu_seqlens, boundaries.real));
  op.record_input(
      offsets_value(context, trace::tensor_names::cu_seqlens_padded, boundaries.padded));
  return boundaries;
}

Placement stream_placement(const Context& context, const Batch& batch, AxisRef columns) {
  return {batch.stream_rows, std::move(columns),
          context.layout().sequence_parallel ? Group::self : Group::tp};
}

Value enter_tp_region(Context& context, const Batch& batch, const Value& value) {
  if (!context.layout().sequence_parallel) return value;
  return all_gather(context, value, Group::tp, batch.rows);
}

Value leave_tp_region(Context& context, const Batch& batch, const Value& partial) {
  if (!context.layout().sequence_parallel) return all_reduce(context, partial, Group::tp);
  return reduce_scatter(context, partial,
                        stream_placement(context, batch, partial.placement.columns));
}

}  // namespace rankscope::runtime
