add_library(rankscope_shell STATIC
  shell/arithmetic.cpp shell/commands.cpp shell/conditions.cpp shell/expansion.cpp
  shell/interpreter.cpp shell/parser.cpp shell/patterns.cpp shell/unknown.cpp shell/utilities.cpp
  shell/variables.cpp shell/words.cpp)
target_link_libraries(rankscope_shell PUBLIC rankscope_base PRIVATE fmt::fmt re2::re2)

add_library(rankscope_check STATIC
  attention.cpp check.cpp combinations.cpp data.cpp findings.cpp flags.cpp job.cpp launch.cpp
  layout.cpp model_files.cpp pipeline.cpp scan.cpp shards.cpp small_run.cpp)
target_link_libraries(rankscope_check
  PUBLIC rankscope_findings rankscope_backends rankscope_dataset rankscope_shell
  PRIVATE nlohmann_json::nlohmann_json re2::re2 simdjson::simdjson)
