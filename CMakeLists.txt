cmake_minimum_required(VERSION 3.25)
project(rankscope VERSION 0.1.0 LANGUAGES C CXX)

option(RANKSCOPE_BUILD_RUNTIME "Build rankscope-train, which needs MPI and a BLAS" ON)
option(RANKSCOPE_BUILD_VIEWER "Build rankscope-view where Dear ImGui and ImPlot are found" ON)
option(RANKSCOPE_BUILD_CUDA "Build for GPUs where the CUDA Toolkit is found" ON)
option(RANKSCOPE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RANKSCOPE_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(RANKSCOPE_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/sanitizers.cmake)
include(cmake/precompile.cmake)

# Benchmarks are built only on request, by this target.
add_custom_target(benchmarks)
# What a user runs, without the tests.
add_custom_target(programs)

add_subdirectory(formats)
add_subdirectory(kernels)
add_subdirectory(recorder)
add_subdirectory(viewer)
if(RANKSCOPE_BUILD_RUNTIME)
  add_subdirectory(runtime)
endif()
if(RANKSCOPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(RANKSCOPE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()

foreach(program rankscope rankscope-cli rankscope-record rankscope-train rankscope-replay
                rankscope-view)
  if(TARGET ${program})
    add_dependencies(programs ${program})
  endif()
endforeach()

# What the linter needs before it can parse the sources.
add_custom_target(generated_headers)
add_dependencies(generated_headers rankscope_schema)
if(TARGET rankscope_field_numbers)
  add_dependencies(generated_headers rankscope_field_numbers)
endif()
