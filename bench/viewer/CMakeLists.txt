if(NOT RANKSCOPE_BUILD_VIEWER)
  return()
endif()

add_executable(generate_trace EXCLUDE_FROM_ALL
  generate_trace.cpp made_up_job.cpp made_up_records.cpp)
target_link_libraries(generate_trace PRIVATE rankscope_base rankscope_trace_container fmt::fmt)

add_executable(time_viewer EXCLUDE_FROM_ALL time_viewer.cpp)
target_link_libraries(time_viewer PRIVATE rankscope_gui)
add_dependencies(benchmarks generate_trace time_viewer)
