if(RANKSCOPE_BUILD_RUNTIME)
  add_executable(traced_step_benchmark EXCLUDE_FROM_ALL traced_step_benchmark.cpp)
  target_link_libraries(traced_step_benchmark PRIVATE rankscope_runtime fmt::fmt)
  target_compile_definitions(traced_step_benchmark PRIVATE
    MODEL="${PROJECT_SOURCE_DIR}/bench/llama.json")
  add_dependencies(benchmarks traced_step_benchmark)
endif()
