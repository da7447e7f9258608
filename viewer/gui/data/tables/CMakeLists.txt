# The devices' limits are compiled in, because the kernels' library needs a BLAS.
add_library(rankscope_tables STATIC
  decisions.cpp launches.cpp metrics.cpp scan.cpp ${PROJECT_SOURCE_DIR}/kernels/core/launch.cpp)
target_link_libraries(rankscope_tables PUBLIC rankscope_explain)
rankscope_precompile(rankscope_tables)
