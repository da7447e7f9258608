add_library(rankscope_diff STATIC
  diff.cpp imported.cpp rank_diff.cpp step_diff.cpp align/alignment.cpp align/masks.cpp
  align/samples.cpp align/unknown_layout.cpp describe/actions.cpp describe/advice.cpp
  describe/conclusion.cpp describe/resumption.cpp describe/divergence.cpp
  describe/locate.cpp describe/missing_records.cpp describe/settings.cpp describe/unproven.cpp
  measure/comparison.cpp measure/elements.cpp measure/factors.cpp measure/rank_fit.cpp
  measure/step_pair.cpp measure/unseen.cpp noise/conditioning.cpp noise/judge.cpp noise/model.cpp
  noise/overrides.cpp noise/producers.cpp noise/routing.cpp noise/step_judge.cpp
  describe/hidden_inputs.cpp measure/scaling.cpp optimizer/clipping.cpp
  optimizer/optimizer_diff.cpp optimizer/optimizer_settings.cpp optimizer/rounding.cpp
  optimizer/state.cpp optimizer/trained_weights.cpp optimizer/update_pairs.cpp)
target_link_libraries(rankscope_diff PUBLIC rankscope_explain)
rankscope_precompile(rankscope_diff)
