add_executable(rankscope-cli
  check_command.cpp check_report.cpp commands.cpp completion.cpp exchange_commands.cpp main.cpp
  output.cpp)
target_link_libraries(rankscope-cli PRIVATE
  rankscope_check rankscope_diff rankscope_export rankscope_import rankscope_logs rankscope_report
  CLI11::CLI11 re2::re2)
set_target_properties(rankscope-cli PROPERTIES OUTPUT_NAME rankscope)
install(TARGETS rankscope-cli RUNTIME COMPONENT wheel)
rankscope_precompile(rankscope-cli)
