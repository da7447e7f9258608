add_executable(write-oversized-trace write_oversized_trace.cpp)
target_link_libraries(write-oversized-trace PRIVATE rankscope_trace_reader)
set_target_properties(write-oversized-trace PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
rankscope_precompile(write-oversized-trace)
