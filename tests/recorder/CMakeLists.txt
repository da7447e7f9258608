# docs/recording.md links this. It also proves that the header is C, and holds its layout fixed.
add_executable(recorder_example example.c abi_layout.c)
target_link_libraries(recorder_example PRIVATE rankscope rankscope_settings)
target_compile_options(recorder_example PRIVATE -Wpedantic)
set_target_properties(recorder_example PROPERTIES
  C_STANDARD 11 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

rankscope_add_test(recorder_test
  SOURCES abi_test.cpp no_room_test.cpp options_test.cpp records_test.cpp signals_test.cpp
          size_limit_test.cpp survival_test.cpp tensors_test.cpp threads_test.cpp
  LIBRARIES rankscope rankscope_trace_reader rankscope_fingerprint)
add_dependencies(recorder_test recorder_example)
set_source_files_properties(abi_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";LIBRARY_FILE=\"$<TARGET_FILE:rankscope>\";EXAMPLE_FILE=\"$<TARGET_FILE:recorder_example>\"")

# Preloaded by tests/e2e/test_bad_disks.py.
add_library(slow_disk MODULE slow_disk.c)
set_target_properties(slow_disk PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

# It replaces malloc, as a sanitizer does.
if(NOT RANKSCOPE_SANITIZE)
  rankscope_add_test(recorder_hot_path_test
    SOURCES hot_path_test.cpp
    LIBRARIES rankscope rankscope_trace_reader)
endif()
