add_executable(rankscope-replay
  judge.cpp main.cpp recorded.cpp rerun.cpp rerun_attention.cpp rerun_moe.cpp rerun_optimizer.cpp)
target_link_libraries(rankscope-replay PRIVATE
  rankscope_checkpoint rankscope_kernels rankscope_reference rankscope_settings rankscope_base
  rankscope_trace_reader CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
install(TARGETS rankscope-replay RUNTIME)
