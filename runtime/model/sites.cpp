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
  constexpr bool weights = true;
  constexpr bool none = false;

  std::vector<Site> sites = {{"batch"},
                             {"embedding", 0, weights, tp, replicas || (tied && layout.pp > 1)}};
  for (int stage = 0; stage < layout.pp; ++stage) {
    const Share layers = layers_of_stage(config, layout, stage);
    for (int64_t layer = layers.start; layer < layers.start + layers.length; ++layer) {
      const auto add = [&](const char* suffix, bool parameters, bool forward, bool backward) {
        sites.push_back({layer_site(layer) + suffix, stage, parameters, forward, backward});
      };
      const bool moe = config.is_moe_layer(layer);
      add(".attn_norm", weights, sp, sp || replicas);
      add(".attn.qkv", weights, none, tp || replicas);
      if (config.has_qk_norm()) {
        add(".attn.q_norm", weights, none, tp || replicas);
        add(".attn.k_norm", weights, none, tp || replicas);
      }
      add(".attn.rope", none, none, none);
      add(".attn.core", none, cp, cp);
      add(".attn.proj", weights, tp, replicas);
      add(".attn", none, none, sp);
      add(".mlp_norm", weights, sp && !moe, sp || replicas);
      if (moe) {
        add(".moe.router", weights, none, sp || replicas);
        add(".moe.dispatch", none, ep, ep);
        add(".moe.experts", weights, none, layout.stage_size() > layout.ep);
        add(".moe.combine", none, ep, ep);
      } else {
        add(".mlp.fc1", weights, none, tp || replicas);
        add(".mlp.act", none, none, none);
        add(".mlp.fc2", weights, tp, replicas);
      }
      // What precedes the block gathers its gradient, unless that is an MoE layer or another stage.
      const bool gathered = layer == 0 || (layer > layers.start && !config.is_moe_layer(layer - 1));
      add("", none, none, sp && gathered);
    }
  }
  const int last = layout.pp - 1;
  sites.push_back({"final_norm", last, weights, sp, sp || replicas});
  sites.push_back({"lm_head", last, !tied, none, tp || (replicas && !tied)});
  sites.push_back({"loss", last, none, ranks});
  sites.push_back({"optimizer", Site::every_stage, none, ranks});
  return sites;
}

}  // namespace rankscope::runtime
