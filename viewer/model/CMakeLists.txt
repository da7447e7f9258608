add_subdirectory(backends)
add_subdirectory(collectives)

add_library(rankscope_model STATIC
  assembly.cpp causality.cpp chunk_index.cpp clocks.cpp events.cpp job_exit.cpp keys.cpp placement.cpp records.cpp
  run.cpp scope.cpp sketch.cpp start_up.cpp step.cpp step_loader.cpp step_parts.cpp step_view.cpp
  summary.cpp tail_reader.cpp tails.cpp trimming.cpp updates.cpp whole_values.cpp)
target_link_libraries(rankscope_model PUBLIC rankscope_collectives rankscope_trace_reader)
rankscope_precompile(rankscope_model)
