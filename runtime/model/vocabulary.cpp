#include "runtime/model/vocabulary.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "formats/trace/conventions.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/embedding.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {
namespace {

enum class Ids : uint8_t { tokens, labels };

// Returns the ids as the kernels take them. The kernels treat an id of another rank's share and one
// of nobody's alike, so without this check a bad id would pass in silence.
std::vector<int32_t> checked_ids(const Operation& op, const Batch& batch, Ids kind,
                                 const Vocabulary& vocabulary) {
  const bool labels = kind == Ids::labels;
  const Value& tensor = labels ? batch.labels : batch.tokens;
  const std::vector<int64_t> ids = download<int64_t>(tensor.data);
  const std::vector<int64_t> keys = batch.rows->global_indices();
  const int64_t size = vocabulary.shard.vocab_size;
  std::optional<size_t> first;
  int64_t count = 0;
  for (size_t row = 0; row < ids.size(); ++row) {
    const bool ignored = keys[row] < 0 || (labels && ids[row] == dataset::ignored_label);
    if (ignored || (ids[row] >= 0 && ids[row] < size)) continue;
    ++count;
    if (!first || keys[row] < keys[*first]) first = row;
  }
  if (!first) return {ids.begin(), ids.end()};

  const int64_t key = keys[*first];
  const DatasetPosition origin =
      labels ? batch.host.label_origin(key) : batch.host.token_origin(key);
  const std::array evidence = {attribute("id", ids[*first]),
                               attribute("sample", sample_of_key(key)),
                               attribute("position", position_of_key(key)),
                               attribute(trace::config_keys::vocab_size, size),
                               attribute("padded_vocab_size", vocabulary.padded_size),
                               attribute("count", count),
                               attribute("largest_id", std::ranges::max(ids)),
                               attribute("sequence", origin.sequence),
                               attribute("offset", origin.offset)};
  op.fail_check(
      trace::index_range_rule, tensor.name,
      fmt::format(
          "{} {} at sample {}, position {} ({} of the data) is outside the vocabulary of {}",
          labels ? "label" : "token id", ids[*first], sample_of_key(key), position_of_key(key),
          batch.source->locate(origin.sequence), size),
      evidence);
}

}  // namespace

Vocabulary::Vocabulary(const Context& context, const Parameter& table) {
  const Axis& ids = *table.spec().placement.rows;
  shard = {context.index(Group::tp) * ids.size, ids.extent};
  padded_size = context.size(Group::tp) * ids.size;
}

Embedding::Embedding(Context& context, Parameter& table, int64_t padding_id)
    : context_(context), table_(table), vocabulary_(context, table), padding_id_(padding_id) {}

Value Embedding::forward(const Batch& batch) const {
  const Value& table = table_.weight();
  Value partial;
  {
    Operation op(context_, table.site, "embedding", {batch.tokens, table});
    const std::vector<int32_t> ids = checked_ids(op, batch, Ids::tokens, vocabulary_);
    const Tensor y = context_.allocate(batch.rows->size, table.data.columns());
    kernels::embedding(table.data, vocabulary_.shard.first_id,
                       kernels::from_ints(context_.device(), ids), y);
    partial = op.output(
        trace::tensor_names::output, y,
        {.rows = batch.rows, .columns = table.placement.columns, .partial_over = Group::tp});
  }
  return leave_tp_region(context_, batch, partial);
}

void Embedding::backward(const Batch& batch, const Value& grad) const {
  const Values sources = {batch.tokens, enter_tp_region(context_, batch, grad)};
  const std::array attributes = {attribute("padding_id", padding_id_)};
  const Operation op(context_, table_.weight().site, "embedding_backward",
                     {sources[0], sources[1], table_.weight()}, 0, attributes);
  const std::vector<int64_t> tokens = download<int64_t>(batch.tokens.data);
  std::vector<int32_t> ids(tokens.begin(), tokens.end());
  if (padding_id_ >= 0) std::ranges::replace(ids, static_cast<int32_t>(padding_id_), -1);
  if (table_.add_term(sources, batch.rows->size) == kernels::Write::overwrite) {
    context_.device().fill(table_.gradient(), 0);
  }
  kernels::embedding_backward(sources.back().data, vocabulary_.shard.first_id,
                              kernels::from_ints(context_.device(), ids), table_.gradient());
}

CrossEntropy::CrossEntropy(Context& context, const Parameter& output_layer)
    : context_(context), vocabulary_(context, output_layer) {}

Value CrossEntropy::forward(const Batch& batch, const Value& logits, double token_weight,
                            Saved& saved) const {
  const int64_t tokens = batch.rows->size;
  const std::array attributes = {
      attribute(trace::scope_keys::counted_tokens, batch.host.counted_tokens)};
  Operation op(context_, "loss", {"cross_entropy", RANKSCOPE_CLASS_SOFTMAX},
               {logits, batch.labels, batch.loss_mask}, std::max(logits.data.columns(), tokens),
               attributes);
  op.record_input(batch.labels);
  op.record_input(batch.loss_mask);
  kernels::Device& device = context_.device();
  saved = {logits, kernels::from_ints(device, checked_ids(op, batch, Ids::labels, vocabulary_)),
           device.allocate(DType::f32, tokens, 1), device.allocate(DType::f32, tokens, 2),
           token_weight};
  kernels::cross_entropy_local(logits.data, saved.labels, vocabulary_.shard, saved.max, saved.sums);
  if (context_.size(Group::tp) > 1) {
    const Tensor local_max = context_.allocate_like(saved.max);
    device.copy(saved.max, local_max);
    all_reduce(context_, saved.max, Group::tp, ReduceOp::max);
    kernels::cross_entropy_rescale(local_max, saved.max, saved.sums);
    all_reduce(context_, saved.sums, Group::tp);
  }
  const Tensor losses = device.allocate(DType::f32, tokens, 1);
  const Tensor totals = device.allocate(DType::f32, 1, 2);
  kernels::cross_entropy_loss(saved.max, saved.sums, saved.labels, batch.loss_mask.data, losses,
                              totals);
  const Tensor share = device.allocate(DType::f32, 1, 1);
  kernels::scale(totals.slice_columns(0, 1), static_cast<float>(token_weight), share);
  op.output(trace::tensor_names::token_losses, losses,
            {.rows = batch.rows, .replicated_over = Group::tp}, {.row_projections = true});
  return op.output(trace::tensor_names::output, share,
                   {.replicated_over = Group::tp, .partial_over = Group::dp_cp});
}

Value CrossEntropy::backward(const Batch& batch, const Saved& saved) const {
  const Value& logits = saved.logits;
  const auto factor = static_cast<float>(saved.token_weight * context_.loss_scale());
  const std::array attributes = {attribute("factor", factor)};
  Operation op(context_, "loss", {"cross_entropy_backward", RANKSCOPE_CLASS_SOFTMAX},
               {logits, batch.labels, batch.loss_mask}, logits.data.columns(), attributes);
  const Tensor grad = context_.allocate_like(logits.data);
  kernels::cross_entropy_backward(logits.data, saved.labels, batch.loss_mask.data,
                                  vocabulary_.shard, saved.max, saved.sums, factor, grad);
  return op.output(trace::tensor_names::grad_input, grad, logits.placement);
}

}  // namespace rankscope::runtime
