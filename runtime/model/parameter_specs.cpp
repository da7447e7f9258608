#include "runtime/model/parameter_specs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"

namespace rankscope::runtime {
namespace {

// This rank's outputs of one Hugging Face projection.
struct Projection {
  std::string module;
  Share outputs;
};

class SpecList {
 public:
  SpecList(const ModelConfig& config, const Layout& layout, int rank)
      : config_(config),
        layout_(layout),
        at_(layout.coordinates(rank)),
        hidden_(whole_axis(RANKSCOPE_AXIS_COLUMN, config.hidden_size)) {}

  std::vector<ParameterSpec> build(int vocab_multiple) && {
    const bool first = at_.pp == 0;
    const bool last = at_.pp == layout_.pp - 1;
    const int64_t share = vocabulary_share(config_, layout_.tp, vocab_multiple);
    if (first || (last && config_.tied_embeddings)) {
      const bool shared = config_.tied_embeddings && layout_.pp > 1;
      vocabulary("embedding", "model.embed_tokens", share,
                 shared ? Group::embedding_dp_cp : Group::dp_cp);
    }
    const Share layers = layers_of_stage(config_, layout_, at_.pp);
    for (int64_t layer = layers.start; layer < layers.start + layers.length; ++layer) block(layer);
    if (last) stream_norm("final_norm", "model.norm");
    if (last && !config_.tied_embeddings) vocabulary("lm_head", "lm_head", share, Group::dp_cp);
    return std::move(specs_);
  }

 private:
  [[nodiscard]] Share tp_share(int64_t total) const { return share_of(total, layout_.tp, at_.tp); }

  // As in Megatron, what writes to the residual stream starts smaller.
  [[nodiscard]] double output_deviation() const {
    return config_.init_std / std::sqrt(2.0 * static_cast<double>(config_.num_layers));
  }

  void vocabulary(const char* site, const std::string& module, int64_t share, Group group) {
    const int64_t first = at_.tp * share;
    const AxisRef ids = column_share(config_.vocab_size, first, share);
    ParameterSpec spec{
        site, "weight", {with_role(*ids, RANKSCOPE_AXIS_ROW), hidden_, group}, group};
    if (first < config_.vocab_size) {
      spec.parts = {{module + ".weight", {first, ids->ranges.front().length}, {0, hidden_->size}}};
    }
    spec.deviation = config_.init_std;
    if (config_.tied_embeddings) spec.tied = "lm_head.weight";
    specs_.push_back(std::move(spec));
  }

  // Every TP rank holds all of it.
  void vector(const std::string& site, const char* name, const std::string& tensor, int64_t size,
              Initial initial, Group gradient_group) {
    specs_.push_back({site,
                      name,
                      {nullptr, whole_axis(RANKSCOPE_AXIS_COLUMN, size), Group::tp_dp_cp},
                      gradient_group,
                      {{tensor, {0, 1}, {0, size}}},
                      initial});
  }

  // TP ranks see different tokens only under sequence parallelism.
  [[nodiscard]] Group stream_group() const {
    return layout_.sequence_parallel ? Group::tp_dp_cp : Group::dp_cp;
  }

  void stream_norm(const std::string& site, const std::string& module) {
    vector(site, "weight", module + ".weight", config_.hidden_size, Initial::ones, stream_group());
  }

  // The projections' outputs, one after another. `outputs` gives their numbers in the trace.
  void stacked(const std::string& site, const std::string& prefix,
               const std::vector<Projection>& projections, const AxisRef& outputs, bool bias,
               Group group) {
    ParameterSpec weight{site, prefix + "weight", {outputs, hidden_, group}, group};
    weight.deviation = config_.init_std;
    ParameterSpec offsets{site,
                          prefix + trace::tensor_names::bias,
                          {nullptr, with_role(*outputs, RANKSCOPE_AXIS_COLUMN), group},
                          group};
    offsets.initial = Initial::zeros;
    int64_t local = 0;
    for (const auto& [module, share] : projections) {
      weight.parts.push_back({module + ".weight", share, {0, hidden_->size}, local, 0});
      offsets.parts.push_back({module + ".bias", {0, 1}, share, 0, local});
      local += share.length;
    }
    specs_.push_back(std::move(weight));
    if (bias) specs_.push_back(std::move(offsets));
  }

  // Reads `inputs` of `width` columns, and writes to the residual stream.
  void output(const std::string& site, const std::string& prefix, const std::string& module,
              int64_t width, Share inputs, bool bias, Group group) {
    specs_.push_back({site,
                      prefix + "weight",
                      {with_role(*hidden_, RANKSCOPE_AXIS_ROW),
                       column_share(width, inputs.start, inputs.length), group},
                      group,
                      {{module + ".weight", {0, hidden_->size}, inputs}},
                      Initial::normal,
                      output_deviation()});
    if (bias)
      vector(site, trace::tensor_names::bias, module + ".bias", hidden_->size, Initial::zeros,
             Group::dp_cp);
  }

  // A rank stores its queries, then its keys, then its values, so that each is a block of columns.
  // The trace numbers them as Megatron stores them: group by group.
  [[nodiscard]] AxisRef qkv_outputs() const {
    const int64_t head = config_.head_dim;
    const int64_t queries = config_.num_heads / config_.num_query_groups * head;
    const int64_t group_width = queries + 2 * head;
    const Share groups = tp_share(config_.num_query_groups);
    std::vector<RankscopeRange> ranges;
    for (const Share within : {Share{0, queries}, {queries, head}, {queries + head, head}}) {
      for (int64_t group = groups.start; group < groups.start + groups.length; ++group) {
        ranges.push_back({group * group_width + within.start, within.length});
      }
    }
    return ranged_axis(RANKSCOPE_AXIS_ROW, config_.num_query_groups * group_width, ranges);
  }

  void attention(const std::string& site, const std::string& module) {
    const int64_t width = config_.num_heads * config_.head_dim;
    const Share keys = tp_share(config_.num_query_groups * config_.head_dim);
    stacked(site + ".qkv", "",
            {{module + ".q_proj", tp_share(width)},
             {module + ".k_proj", keys},
             {module + ".v_proj", keys}},
            qkv_outputs(), config_.qkv_bias, Group::dp_cp);
    if (config_.has_qk_norm()) {
      // TP ranks apply these to different heads.
      for (const char* norm : {".q_norm", ".k_norm"}) {
        vector(site + norm, "weight", module + norm + ".weight", config_.head_dim, Initial::ones,
               Group::tp_dp_cp);
      }
    }
    output(site + ".proj", "", module + ".o_proj", width, tp_share(width), config_.proj_bias,
           Group::dp_cp);
  }

  static AxisRef gate_and_up(int64_t width, Share share) {
    return ranged_axis(RANKSCOPE_AXIS_ROW, 2 * width,
                       {{share.start, share.length}, {width + share.start, share.length}});
  }

  void mlp(const std::string& site, const std::string& module) {
    const int64_t width = config_.ffn_hidden_size;
    const Share share = tp_share(width);
    stacked(site + ".fc1", "", {{module + ".gate_proj", share}, {module + ".up_proj", share}},
            gate_and_up(width, share), config_.mlp_bias, Group::dp_cp);
    output(site + ".fc2", "", module + ".down_proj", width, share, config_.mlp_bias, Group::dp_cp);
  }

  void moe(const std::string& site, const std::string& module) {
    specs_.push_back(
        {site + ".router",
         "weight",
         {whole_axis(RANKSCOPE_AXIS_ROW, config_.num_experts), hidden_, Group::tp_dp_cp},
         stream_group(),
         {{module + ".gate.weight", {0, config_.num_experts}, {0, hidden_->size}}},
         Initial::normal,
         config_.init_std});
    const Share all{0, config_.expert_ffn_hidden_size};
    const Share experts = share_of(config_.num_experts, layout_.ep, at_.ep);
    for (int64_t expert = experts.start; expert < experts.start + experts.length; ++expert) {
      const std::string own = fmt::format("{}.experts.{}", module, expert);
      stacked(site + ".experts", fmt::format("expert.{}.fc1.", expert),
              {{own + ".gate_proj", all}, {own + ".up_proj", all}}, gate_and_up(all.length, all),
              false, Group::edp);
      output(site + ".experts", fmt::format("expert.{}.fc2.", expert), own + ".down_proj",
             all.length, all, false, Group::edp);
    }
  }

  void block(int64_t layer) {
    const std::string site = layer_site(layer);
    const std::string module = "model." + site;
    stream_norm(site + ".attn_norm", module + ".input_layernorm");
    attention(site + ".attn", module + ".self_attn");
    stream_norm(site + ".mlp_norm", module + ".post_attention_layernorm");
    if (config_.is_moe_layer(layer)) {
      moe(site + ".moe", module + ".mlp");
    } else {
      mlp(site + ".mlp", module + ".mlp");
    }
  }

  const ModelConfig& config_;
  const Layout& layout_;
  Coordinates at_;
  AxisRef hidden_;
  std::vector<ParameterSpec> specs_;
};

}  // namespace

int64_t vocabulary_share(const ModelConfig& config, int tp, int multiple) {
  const int64_t unit = int64_t{tp} * multiple;
  return (config.vocab_size + unit - 1) / unit * multiple;
}

std::vector<ParameterSpec> parameter_specs(const ModelConfig& config, int vocab_multiple,
                                           const Layout& layout, int rank) {
  return SpecList(config, layout, rank).build(vocab_multiple);
}

}  // namespace rankscope::runtime
