#include "runtime/model/attention.h"

#include <algorithm>
#include <array>

#include "formats/trace/conventions.h"
#include "kernels/ops/rope.h"

namespace rankscope::runtime {
namespace {

AxisRef heads_of_rank(const Context& context, int64_t heads, int64_t head_size) {
  const Share share = share_of(heads * head_size, context.layout().tp, context.index(Group::tp));
  return column_share(heads * head_size, share.start, share.length);
}

int64_t longest_sequence(const Microbatch& batch) {
  int32_t longest = 0;
  for (size_t i = 1; i < batch.cu_seqlens.size(); ++i) {
    longest = std::max(longest, batch.cu_seqlens[i] - batch.cu_seqlens[i - 1]);
  }
  return longest;
}

kernels::RopeLayout rope_layout(const Boundaries& boundaries, const TokenSplit& split,
                                int64_t head_size) {
  return {boundaries.padded, split.cp, split.cp_rank, head_size};
}

}  // namespace

RopeTable::RopeTable(kernels::Device& device, std::vector<float> frequencies)
    : device_(device),
      frequencies_(std::move(frequencies)),
      buffer_(upload(device, DType::f32, frequencies_, std::ssize(frequencies_))) {}

RopeTable& RopeTable::scaled(double factor) {
  if (factor == 1) return *this;
  std::unique_ptr<RopeTable>& other = scaled_[factor];
  if (!other) {
    std::vector<float> frequencies = frequencies_;
    for (float& each : frequencies) each = static_cast<float>(each * factor);
    other = std::make_unique<RopeTable>(device_, std::move(frequencies));
  }
  return *other;
}

Tensor RopeTable::first_rows(int64_t positions) {
  if (table_.rows() < positions) table_ = kernels::rope_table(device_, frequencies_, positions);
  return table_.slice_rows(0, positions);
}

Attention::Attention(Context& context, const std::string& site, const ModelConfig& config,
                     Parameters& parameters, RopeTable& rope, Preference backend)
    : context_(context),
      rope_site_(site + ".rope"),
      core_site_(site + ".core"),
      qkv_(context, site + ".qkv", parameters, Split::outputs, RANKSCOPE_CLASS_KEY_PROJECTION),
      proj_(context, site + ".proj", parameters, Split::inputs),
      rope_(rope),
      requested_backend_(std::move(backend)),
      head_size_(config.head_dim),
      query_columns_(heads_of_rank(context, config.num_heads, config.head_dim)),
      key_columns_(heads_of_rank(context, config.num_query_groups, config.head_dim)) {
  if (config.has_qk_norm()) {
    query_norm_.emplace(context, parameters.at(site + ".q_norm"), config.norm_epsilon);
    key_norm_.emplace(context, parameters.at(site + ".k_norm"), config.norm_epsilon);
  }
}

RopeTable& Attention::rope() const {
  return rope_.scaled(context_.faults().factor(Fault::wrong_buffer, context_.where().step,
                                               Phase::forward, rope_site_.c_str()));
}

void Attention::publish_buffer() const {
  const Tensor& frequencies = rope().frequencies();
  context_.record_buffer(
      {frequencies,
       {nullptr, whole_axis(RANKSCOPE_AXIS_COLUMN, frequencies.columns()), Group::tp_dp_cp},
       rope_site_.c_str(),
       "inv_freq",
       RANKSCOPE_ROLE_BUFFER});
}

kernels::AttentionBackend Attention::choose_backend(const Operation& op, const Batch& batch) const {
  const Layout& layout = context_.layout();
  const bool ring = layout.cp_comm == CpComm::ring;
  const int64_t columns_per_head = head_size_ * (ring ? 1 : layout.cp);
  const kernels::AttentionProblem problem{
      .dtype = context_.dtype(),
      .heads = query_columns_->size / columns_per_head,
      .kv_heads = key_columns_->size / columns_per_head,
      .head_size = head_size_,
      .longest_sequence = ring && layout.cp > 1 ? batch.host.max_seqlen_padded / layout.cp
                                                : longest_sequence(batch.host)};
  // A back end must run here, and also on the target that the run stands in for.
  const kernels::Target& target = context_.target().value_or(context_.device().target());
  std::vector<Candidate> candidates;
  for (const kernels::AttentionBackend backend : kernels::attention_backends) {
    std::vector<std::string> refusals = kernels::attention_refusals(backend, problem, target);
    for (std::string& refusal :
         kernels::attention_refusals(backend, problem, context_.device().target())) {
      if (std::ranges::find(refusals, refusal) == refusals.end()) {
        refusals.push_back(std::move(refusal));
      }
    }
    candidates.push_back({std::string(name_of(backend)), std::move(refusals)});
  }
  const std::string dtype(name_of(problem.dtype));
  const std::string target_name(target.name);
  const std::array facts = {attribute("dtype", dtype.c_str()),
                            attribute("target", target_name.c_str()),
                            attribute("heads", problem.heads),
                            attribute("kv_heads", problem.kv_heads),
                            attribute("head_size", problem.head_size),
                            attribute("longest_sequence", problem.longest_sequence)};
  return kernels::attention_backends.at(
      op.choose("attention", requested_backend_, candidates, facts));
}

Attention::QueryAndKey Attention::rotate(const Batch& batch, const QueryAndKey& x) const {
  Operation op(context_, rope_site_.c_str(), "rope", {x.query, x.key, batch.cu_seqlens_padded});
  const Boundaries boundaries = read_boundaries(context_, op, batch);
  TokenSplit split = batch.host.split;
  if (context_.planted(Fault::local_positions)) split.cp_rank = 0;
  const Tensor table = rope().first_rows(batch.host.max_seqlen_padded);
  const auto turn = [&](const char* name, const Value& heads) {
    const Tensor y = context_.allocate_like(heads.data);
    kernels::rope(heads.data, table, rope_layout(boundaries, split, head_size_), y);
    return op.output(name, y, heads.placement);
  };
  return {turn("query", x.query), turn("key", x.key)};
}

Attention::QueryAndKey Attention::rotate_back(const Batch& batch, const QueryAndKey& grad,
                                              const Tensor& query_into,
                                              const Tensor& key_into) const {
  Operation op(context_, rope_site_.c_str(), "rope_backward",
               {grad.query, grad.key, batch.cu_seqlens_padded});
  const Tensor table = rope().first_rows(batch.host.max_seqlen_padded);
  const auto turn = [&](const Value& heads, const Tensor& into) {
    kernels::rope_backward(heads.data, table,
                           rope_layout(batch.boundaries, batch.host.split, head_size_), into);
    return op.output(heads.name, into, heads.placement);
  };
  return {turn(grad.query, query_into), turn(grad.key, key_into)};
}

Value Attention::forward(const Batch& batch, const Value& x, Saved& saved) const {
  saved.input = enter_tp_region(context_, batch, x);
  const Value qkv = qkv_.forward(saved.input);
  saved.projected_query = qkv.slice_columns(0, query_columns_);
  saved.projected_key = qkv.slice_columns(query_columns_->size, key_columns_);
  saved.value = qkv.slice_columns(query_columns_->size + key_columns_->size, key_columns_);

  QueryAndKey heads{saved.projected_query, saved.projected_key};
  if (query_norm_) heads = {query_norm_->forward(heads.query), key_norm_->forward(heads.key)};
  heads = rotate(batch, heads);
  saved.query = heads.query;
  saved.key = heads.key;
  {
    Operation op(context_, core_site_.c_str(), {"attention", RANKSCOPE_CLASS_ATTENTION},
                 {saved.query, saved.key, saved.value, batch.cu_seqlens, batch.cu_seqlens_padded},
                 std::max(longest_sequence(batch.host), head_size_));
    saved.boundaries = read_boundaries(context_, op, batch);
    const kernels::AttentionBackend backend = choose_backend(op, batch);
    const Tensor out = core_forward(context_, {batch.host, saved.boundaries, head_size_, backend},
                                    saved.query.data, saved.key.data, saved.value.data, saved.core);
    saved.mixed = op.output(trace::tensor_names::output, out, saved.query.placement);
  }
  return leave_tp_region(context_, batch, proj_.forward(saved.mixed));
}

Value Attention::backward(const Batch& batch, const Saved& saved, const Value& grad) const {
  const Value grad_mixed = proj_.backward(saved.mixed, enter_tp_region(context_, batch, grad));

  // The last operation on each of the three paths writes its columns of this.
  const int64_t queries = query_columns_->size;
  const int64_t keys = key_columns_->size;
  const Tensor grad_qkv = context_.allocate(batch.rows->size, queries + 2 * keys);
  const Tensor query_part = grad_qkv.slice_columns(0, queries);
  const Tensor key_part = grad_qkv.slice_columns(queries, keys);

  QueryAndKey heads;
  Value grad_value;
  {
    Operation op(context_, core_site_.c_str(), {"attention_backward", RANKSCOPE_CLASS_ATTENTION},
                 {saved.query, saved.key, saved.value, saved.mixed, grad_mixed, batch.cu_seqlens,
                  batch.cu_seqlens_padded},
                 std::max(longest_sequence(batch.host) * queries / keys, head_size_));
    // The same choice as in the forward pass, recorded where its kernel runs.
    const kernels::AttentionBackend backend = choose_backend(op, batch);
    const kernels::AttentionGradients gradients{context_.allocate_like(query_part),
                                                context_.allocate_like(key_part),
                                                grad_qkv.slice_columns(queries + keys, keys)};
    core_backward(context_, {batch.host, saved.boundaries, head_size_, backend}, saved.core,
                  grad_mixed.data, gradients);
    heads = {op.output(trace::tensor_names::grad_query, gradients.q, saved.query.placement),
             op.output(trace::tensor_names::grad_key, gradients.k, saved.key.placement)};
    grad_value = op.output(trace::tensor_names::grad_value, gradients.v, saved.value.placement);
  }
  if (query_norm_) {
    heads = rotate_back(batch, heads, context_.allocate_like(query_part),
                        context_.allocate_like(key_part));
    heads = {query_norm_->backward(saved.projected_query, heads.query, query_part),
             key_norm_->backward(saved.projected_key, heads.key, key_part)};
  } else {
    heads = rotate_back(batch, heads, query_part, key_part);
  }
  return leave_tp_region(
      context_, batch, qkv_.backward(saved.input, grad_qkv, {heads.query, heads.key, grad_value}));
}

}  // namespace rankscope::runtime
