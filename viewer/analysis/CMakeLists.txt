add_library(rankscope_analysis STATIC
  assembly.cpp causality.cpp keys.cpp placement.cpp record_shape.cpp records.cpp report.cpp run.cpp
  sketch.cpp step.cpp step_loader.cpp step_view.cpp summary.cpp trimming.cpp whole_values.cpp
  words.cpp
  diff/actions.cpp diff/after_gap.cpp diff/alignment.cpp diff/comparison.cpp diff/conditioning.cpp
  diff/diff.cpp diff/divergence.cpp diff/doubts.cpp diff/elements.cpp diff/factors.cpp
  diff/gates.cpp diff/holes.cpp diff/imported.cpp diff/judge.cpp diff/locate.cpp diff/makers.cpp
  diff/merging.cpp diff/overrides.cpp diff/rank_diff.cpp diff/routing.cpp diff/samples.cpp
  diff/settings.cpp diff/spots.cpp diff/step_diff.cpp diff/unknown_layout.cpp
  explain/batch.cpp explain/checks.cpp explain/clues.cpp explain/collectives.cpp
  explain/converted.cpp explain/device_faults.cpp explain/ending.cpp explain/examiner.cpp
  explain/explain.cpp explain/fates.cpp explain/first_look.cpp explain/movement.cpp
  explain/non_finite.cpp explain/queues.cpp explain/replicas.cpp explain/routines.cpp
  explain/seams.cpp explain/standstill.cpp explain/sums.cpp explain/trends.cpp)
target_link_libraries(rankscope_analysis PUBLIC rankscope_trace_reader rankscope_text fmt::fmt)
rankscope_precompile(rankscope_analysis)
