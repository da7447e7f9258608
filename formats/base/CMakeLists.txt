add_library(rankscope_base STATIC
  mapped_file.cpp python_json.cpp terminal.cpp text_file.cpp utf8.cpp)
target_link_libraries(rankscope_base PUBLIC rankscope_settings PRIVATE fmt::fmt)
