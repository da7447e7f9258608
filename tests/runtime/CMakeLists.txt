rankscope_add_test(runtime_test
  SOURCES recording_test.cpp settings_test.cpp
  LIBRARIES rankscope_runtime rankscope_trace_reader fmt::fmt)
target_compile_definitions(runtime_test PRIVATE RANKSCOPE_TRAIN="$<TARGET_FILE:rankscope-train>")
add_dependencies(runtime_test rankscope-train)
