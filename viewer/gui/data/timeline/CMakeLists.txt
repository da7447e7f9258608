add_library(rankscope_timeline STATIC
  decode.cpp model.cpp moments.cpp outline.cpp picture_bands.cpp picture_flames.cpp
  queries.cpp slice.cpp store.cpp survey.cpp)
target_link_libraries(rankscope_timeline
  PUBLIC rankscope_collectives absl::flat_hash_map PRIVATE rankscope_profile absl::cleanup)
rankscope_precompile(rankscope_timeline)
