find_package(GTest REQUIRED)
include(GoogleTest)

add_library(rankscope_test_support INTERFACE)
target_link_libraries(rankscope_test_support INTERFACE rankscope_settings GTest::gmock GTest::gtest_main)
# Test code compiles in half the time at -O1, and the code under test is optimised in its own target.
target_compile_options(rankscope_test_support INTERFACE $<$<CONFIG:Release>:-O1>)

function(rankscope_compile_as_test target)
  rankscope_share_headers(${target} rankscope_precompiled_tests
    HEADERS <gmock/gmock.h> <gtest/gtest.h> <fstream> <random> LIBRARIES rankscope_test_support)
  # Test code compiles in half the time at -O1, and the code under test is optimised in its own target.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

# rankscope_add_test(NAME [SOURCES files...] LIBRARIES targets... [PREFIX text] [FILTER pattern])
function(rankscope_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PREFIX;FILTER" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE rankscope_test_support ${arg_LIBRARIES})
  if(arg_SOURCES)
    rankscope_compile_as_test(${name})
  endif()
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST TEST_PREFIX "${arg_PREFIX}"
    TEST_FILTER "${arg_FILTER}" PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(formats/trace)
add_subdirectory(formats/dataset)
add_subdirectory(formats/text)
add_subdirectory(formats/checkpoint)
add_subdirectory(kernels/fingerprint)
add_subdirectory(recorder)
add_subdirectory(viewer)
if(RANKSCOPE_BUILD_VIEWER)
  add_subdirectory(gui)
endif()
if(RANKSCOPE_BUILD_RUNTIME)
  add_subdirectory(kernels)
  add_subdirectory(runtime/data)
  add_subdirectory(runtime)
  if(RANKSCOPE_HAS_CUDA)
    add_subdirectory(cuda)
  endif()

endif()
