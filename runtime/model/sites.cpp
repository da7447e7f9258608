#include "runtime/model/config.h"

namespace rankscope::runtime {

std::vector<Site> list_sites(const ModelConfig& config, const Layout& layout) {
  const bool tp = layout.tp > 1;
  const bool sp = layout.sequence_parallel;
  const bool cp = layout.cp > 1;
  const bool ep = layout.ep > 1;
  const bool replicas = layout.dp * layout.cp > 1;
  const bool tied = config.tied_embeddings;
  const bool ranks = layout.world_size() > 1;
  using enum Site::Weights;
  constexpr bool never = false;

  std::vector<Site> sites = {{"batch"},
                             {"embedding", 0, split, tp, replicas || (tied && layout.pp > 1)}};
  for (int stage = 0; stage < layout.pp; ++stage) {
    const Share layers = layers_of_stage(config, layout, stage);
    for (int64_t layer = layers.start; layer < layers.start + layers.length; ++layer) {
      const auto add = [&](const char* suffix, Site::Weights weights, bool forward, bool backward) {
        sites.push_back({layer_site(layer) + suffix, stage, weights, forward, backward});
      };
      const bool moe = config.is_moe_layer(layer);
      add(".attn_norm", whole, sp, sp || replicas);
      add(".attn.qkv", split, never, tp || replicas);
      if (config.has_qk_norm()) {
        add(".attn.q_norm", whole, never, tp || replicas);
        add(".attn.k_norm", whole, never, tp || replicas);
      }
      add(".attn.rope", none, never, never);
      add(".attn.core", none, cp, cp);
      add(".attn.proj", split, tp, replicas);
      add(".attn", none, never, sp);
      add(".mlp_norm", whole, sp && !moe, sp || replicas);
      if (moe) {
        add(".moe.router", whole, never, sp || replicas);
        add(".moe.dispatch", none, ep, ep);
        add(".moe.experts", whole, never, layout.stage_size() > layout.ep);
        add(".moe.combine", none, ep, ep);
      } else {
        add(".mlp.fc1", split, never, tp || replicas);
        add(".mlp.act", none, never, never);
        add(".mlp.fc2", split, tp, replicas);
      }
      // What precedes the block gathers its gradient, unless that is an MoE layer or another stage.
      const bool gathered = layer == 0 || (layer > layers.start && !config.is_moe_layer(layer - 1));
      add("", none, never, sp && gathered);
    }
  }
  const int last = layout.pp - 1;
  sites.push_back({"final_norm", last, whole, sp, sp || replicas});
  sites.push_back({"lm_head", last, tied ? none : split, never, tp || (replicas && !tied)});
  sites.push_back({"loss", last, none, ranks});
  sites.push_back({"optimizer", Site::every_stage, none, ranks});
  return sites;
}

}  // namespace rankscope::runtime
