add_executable(rankscope-cli commands.cpp main.cpp output_file.cpp)
target_link_libraries(rankscope-cli PRIVATE rankscope_report CLI11::CLI11)
set_target_properties(rankscope-cli PROPERTIES OUTPUT_NAME rankscope)
install(TARGETS rankscope-cli)
