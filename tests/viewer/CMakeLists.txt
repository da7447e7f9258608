rankscope_add_test(analysis_test SOURCES foreign_job_test.cpp LIBRARIES rankscope_analysis rankscope)

add_subdirectory(profile)
add_subdirectory(report)
