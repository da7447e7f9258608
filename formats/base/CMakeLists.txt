# Goes into librankscope, so it needs only the C library.
add_library(rankscope_rules STATIC secrets.cpp selection.cpp)
target_link_libraries(rankscope_rules PUBLIC rankscope_settings)

add_library(rankscope_base STATIC
  mapped_file.cpp parallel.cpp python_json.cpp terminal.cpp text_file.cpp utf8.cpp)
target_link_libraries(rankscope_base PUBLIC rankscope_rules absl::strings PRIVATE fmt::fmt TBB::tbb)
