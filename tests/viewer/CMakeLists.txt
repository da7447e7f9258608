rankscope_add_test(analysis_test SOURCES foreign_job_test.cpp model/repeated_steps_test.cpp
  LIBRARIES rankscope_diff rankscope)

add_subdirectory(gui/data)
add_subdirectory(profile)
add_subdirectory(report)
