# Instruments every target, for ./dev sanitize and ./dev fuzz.

set(RANKSCOPE_SANITIZE "" CACHE STRING "address (with UBSan), thread, or fuzzer (needs Clang)")
if(NOT RANKSCOPE_SANITIZE)
  return()
endif()

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
if(RANKSCOPE_SANITIZE STREQUAL thread)
  set(sanitizers -fsanitize=thread)
elseif(RANKSCOPE_SANITIZE STREQUAL fuzzer)
  list(APPEND sanitizers -fsanitize=fuzzer-no-link)
elseif(NOT RANKSCOPE_SANITIZE STREQUAL address)
  message(FATAL_ERROR "RANKSCOPE_SANITIZE is address, thread or fuzzer, not ${RANKSCOPE_SANITIZE}")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizers};-g1;-fno-omit-frame-pointer>")
add_link_options(${sanitizers})

# The rest is not optimised, which halves the time to build it.
add_compile_options("$<$<IN_LIST:$<TARGET_PROPERTY:NAME>,rankscope_kernels;rankscope_fingerprint;rankscope_reference>:-O1>")

# Every test then fails on a report from any process that it starts. This needs CMake 3.29.
set(CMAKE_TEST_LAUNCHER ${PROJECT_SOURCE_DIR}/tests/support/sanitized.sh)

# The first finds an index that is out of range but inside its allocation. The others keep Protobuf's
# and Abseil's types as their uninstrumented libraries have them.
add_compile_definitions(_GLIBCXX_ASSERTIONS NDEBUG NDEBUG_SANITIZER)
