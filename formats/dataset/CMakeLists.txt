add_library(rankscope_dataset STATIC
  dataset.cpp indexed.cpp indexed_file.cpp json_lines.cpp json_record.cpp packer.cpp
  plain_text.cpp)
target_link_libraries(rankscope_dataset
  PUBLIC rankscope_settings
  PRIVATE rankscope_base fmt::fmt simdjson::simdjson)
