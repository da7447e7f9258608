add_library(rankscope_explain STATIC
  batch.cpp checks.cpp clues.cpp collectives.cpp converted.cpp device_faults.cpp ending.cpp
  examiner.cpp explain.cpp fates.cpp first_look.cpp movement.cpp non_finite.cpp queues.cpp
  replicas.cpp routines.cpp seams.cpp standstill.cpp sums.cpp trends.cpp)
target_link_libraries(rankscope_explain PUBLIC rankscope_model)
rankscope_precompile(rankscope_explain)
