add_library(rankscope_inspect STATIC
  batch.cpp batch_lanes.cpp catalog.cpp contrast.cpp errors.cpp grid.cpp history.cpp measures.cpp
  shard_map.cpp slices.cpp values.cpp)
target_link_libraries(rankscope_inspect PUBLIC rankscope_diff)
rankscope_precompile(rankscope_inspect)
