add_library(rankscope_diff STATIC
  diff.cpp imported.cpp rank_diff.cpp step_diff.cpp align/alignment.cpp align/merging.cpp
  align/samples.cpp align/unknown_layout.cpp describe/actions.cpp describe/divergence.cpp
  describe/holes.cpp describe/locate.cpp describe/settings.cpp measure/comparison.cpp
  measure/elements.cpp measure/factors.cpp noise/after_gap.cpp noise/conditioning.cpp
  noise/doubts.cpp noise/gates.cpp noise/judge.cpp noise/makers.cpp noise/overrides.cpp
  noise/routing.cpp noise/spots.cpp)
target_link_libraries(rankscope_diff PUBLIC rankscope_explain)
rankscope_precompile(rankscope_diff)
