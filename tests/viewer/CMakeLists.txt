rankscope_add_test(analysis_test SOURCES foreign_job_test.cpp repeated_steps_test.cpp
  LIBRARIES rankscope_analysis rankscope)
rankscope_add_test(inspect_test SOURCES inspect_test.cpp LIBRARIES rankscope_inspect rankscope)

add_subdirectory(profile)
add_subdirectory(report)
add_subdirectory(timeline)
