#include "runtime/model/stage.h"

#include <ranges>
#include <utility>

#include "formats/trace/conventions.h"

namespace rankscope::runtime {

Block::Block(Context& context, int64_t layer, const ModelConfig& config, Parameters& parameters,
             RopeTable& rope, const StageOptions& options)
    : context_(context),
      site_(layer_site(layer)),
      attention_site_(site_ + ".attn"),
      attention_norm_(context, parameters.at(site_ + ".attn_norm"), config.norm_epsilon),
      attention_(context, attention_site_, config, parameters, rope, options.attention_backend),
      mlp_norm_(context, parameters.at(site_ + ".mlp_norm"), config.norm_epsilon) {
  if (config.is_moe_layer(layer)) {
    moe_.emplace(context, site_ + ".moe", config, parameters, options.routing);
  } else {
    mlp_.emplace(context, site_ + ".mlp", parameters);
  }
}

Value Block::forward(const Batch& batch, const Value& x, Saved& saved) const {
  saved.input = x;
  Value branch = attention_.forward(batch, attention_norm_.forward(x), saved.attention);
  saved.attended = add(context_, attention_site_.c_str(), x, branch);
  branch = mlp_norm_.forward(saved.attended);
  branch = moe_ ? moe_->forward(branch, saved.moe) : mlp_->forward(batch, branch, saved.mlp);
  return add(context_, site_.c_str(), saved.attended, branch, {.row_projections = true});
}

Value Block::backward(const Batch& batch, const Saved& saved, const Value& grad) const {
  Value branch = moe_ ? moe_->backward(saved.moe, grad) : mlp_->backward(batch, saved.mlp, grad);
  branch = mlp_norm_.backward(saved.attended, branch);
  const Value grad_attended =
      add(context_, attention_site_.c_str(), grad, branch, {.row_projections = true});
  branch = attention_.backward(batch, saved.attention, grad_attended);
  branch = attention_norm_.backward(saved.input, branch);
  return add(context_, site_.c_str(), grad_attended, branch, {.row_projections = true});
}

Stage::Stage(Context& context, const ModelConfig& config, Parameters& parameters,
             StageOptions options)
    : context_(context),
      options_(std::move(options)),
      rope_(context.device(), checkpoint::rope_inverse_frequencies(config)),
      hidden_(whole_axis(RANKSCOPE_AXIS_COLUMN, config.hidden_size)) {
  const int stage = context.index(Group::pp);
  const auto [start, count] = layers_of_stage(config, context.layout(), stage);
  site_before_ = layer_site(start - 1);
  site_after_ = layer_site(start + count);
  if (stage == 0) embedding_.emplace(context, parameters.at("embedding"), config.pad_token_id);
  for (int64_t layer = start; layer < start + count; ++layer) {
    blocks_.emplace_back(context, layer, config, parameters, rope_, options_);
  }
  if (stage == context.layout().pp - 1) {
    Parameter& weight = parameters.at(config.tied_embeddings ? "embedding" : "lm_head");
    head_.emplace(Head{RmsNorm(context, parameters.at("final_norm"), config.norm_epsilon),
                       Linear(context, "lm_head", weight, nullptr, Split::outputs),
                       CrossEntropy(context, weight)});
  }
}

void Stage::publish_buffers() const {
  for (const Block& block : blocks_) block.publish_buffers();
}

Value Stage::forward(const Batch& batch, Value x, double token_weight, Saved& saved) const {
  if (embedding_) x = embedding_->forward(batch);
  for (const Block& block : blocks_) {
    Block::Saved& kept = saved.blocks.emplace_back();
    x = block.forward(batch, x, kept);
    if (options_.recompute) kept = {.input = kept.input};
  }
  if (!head_) return x;
  saved.final_input = x;
  saved.head_input = enter_tp_region(context_, batch, head_->norm.forward(x));
  return head_->loss.forward(batch, head_->projection.forward(saved.head_input), token_weight,
                             saved.loss);
}

Value Stage::backward(const Batch& batch, Saved saved, Value grad) const {
  if (head_) {
    grad = head_->loss.backward(batch, std::exchange(saved.loss, {}));
    grad = leave_tp_region(context_, batch, head_->projection.backward(saved.head_input, grad));
    grad = head_->norm.backward(saved.final_input, grad);
  }
  for (const Block& block : std::views::reverse(blocks_)) {
    Block::Saved& kept = saved.blocks.back();
    if (options_.recompute) {
      ScopeGuard place(context_);
      place.recomputation();
      block.forward(batch, Value(kept.input), kept);
    }
    grad = block.backward(batch, kept, grad);
    saved.blocks.pop_back();
  }
  if (!embedding_) return grad;
  embedding_->backward(batch, grad);
  return {};
}

Value Stage::expect_input(const Batch& batch) const {
  return {context_.allocate(batch.stream_rows->size, hidden_->size),
          stream_placement(context_, batch, hidden_), site_before_.c_str(),
          trace::tensor_names::output};
}

Value Stage::expect_gradient(const Batch& batch) const {
  return {context_.allocate(batch.stream_rows->size, hidden_->size),
          stream_placement(context_, batch, hidden_), site_after_.c_str(),
          trace::tensor_names::grad_input, RANKSCOPE_ROLE_ACTIVATION_GRADIENT};
}

}  // namespace rankscope::runtime
