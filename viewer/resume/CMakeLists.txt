add_library(rankscope_resume STATIC
  carried.cpp junction.cpp lost_state.cpp repetitions.cpp restarts.cpp seam.cpp track.cpp)
target_link_libraries(rankscope_resume PUBLIC rankscope_model)
rankscope_precompile(rankscope_resume)
