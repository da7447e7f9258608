add_library(rankscope_export STATIC
  bundle.cpp common_clock.cpp perfetto.cpp scrubber.cpp selection.cpp tables.cpp tensors.cpp)
target_link_libraries(rankscope_export
  PUBLIC rankscope_profile
  PRIVATE rankscope_checkpoint rankscope_explain rankscope_trace_archive)
rankscope_precompile(rankscope_export)
