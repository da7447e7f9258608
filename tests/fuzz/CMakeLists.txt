add_library(rankscope_fuzz STATIC target.cpp)
target_link_libraries(rankscope_fuzz PUBLIC rankscope_settings)
target_compile_definitions(rankscope_fuzz PUBLIC SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/seeds")
target_compile_options(rankscope_fuzz PUBLIC $<$<CONFIG:Release>:-O1>)

add_library(rankscope_fuzz_traces STATIC traces.cpp)
target_link_libraries(rankscope_fuzz_traces PUBLIC rankscope_fuzz rankscope_trace_reader)

# Each is a library of its own, so that a fuzzer needs no other parser compiled.
function(rankscope_add_fuzz_target name)
  add_library(rankscope_fuzz_${name} STATIC ${name}.cpp)
  target_link_libraries(rankscope_fuzz_${name} PUBLIC rankscope_fuzz ${ARGN})
  target_link_libraries(fuzz_replay_test PRIVATE rankscope_fuzz_${name})
  if(RANKSCOPE_SANITIZE STREQUAL fuzzer)
    add_executable(fuzz-${name} libfuzzer.cpp)
    target_compile_definitions(fuzz-${name} PRIVATE TARGET=${name}_target)
    target_link_libraries(fuzz-${name} PRIVATE rankscope_fuzz_${name} -fsanitize=fuzzer)
  endif()
endfunction()

rankscope_add_test(fuzz_replay_test SOURCES replay_test.cpp)
rankscope_add_fuzz_target(checkpoint rankscope_checkpoint)
rankscope_add_fuzz_target(container rankscope_fuzz_traces rankscope_import)
rankscope_add_fuzz_target(dataset rankscope_dataset)
rankscope_add_fuzz_target(logs rankscope_logs)
rankscope_add_fuzz_target(pickle rankscope_fuzz_traces rankscope_import)
rankscope_add_fuzz_target(ring rankscope_fuzz_traces)
rankscope_add_fuzz_target(script rankscope_check)

if(RANKSCOPE_SANITIZE STREQUAL fuzzer)
  # Of the analysis, logs and scripts need only the report and its words.
  set_target_properties(rankscope_analysis PROPERTIES SOURCES "report.cpp;words.cpp")
  target_compile_definitions(rankscope_shell PRIVATE FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
else()
  # Not linked: this keeps it compiling, and gives the linter its flags.
  add_library(rankscope_fuzz_entry OBJECT libfuzzer.cpp)
  target_compile_definitions(rankscope_fuzz_entry PRIVATE TARGET=ring_target)
  target_link_libraries(rankscope_fuzz_entry PRIVATE rankscope_fuzz)
endif()
