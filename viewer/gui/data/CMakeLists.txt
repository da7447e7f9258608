# What the panes show and share. It needs neither ImGui nor a window.
add_subdirectory(inspect)
add_subdirectory(tables)
add_subdirectory(timeline)

if(NOT RANKSCOPE_BUILD_VIEWER)
  return()
endif()

add_library(rankscope_gui_state STATIC
  jobs.cpp profile_tables.cpp rank_layout.cpp rerun.cpp state.cpp table.cpp loader.cpp
  opening.cpp settings.cpp)
target_link_libraries(rankscope_gui_state
  PUBLIC rankscope_diff rankscope_import rankscope_report rankscope_tables Threads::Threads)
target_compile_options(rankscope_gui_state PRIVATE $<$<CONFIG:Release>:-O1>)
