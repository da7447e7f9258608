add_library(rankscope_text STATIC terminal.cpp utf8.cpp)
target_link_libraries(rankscope_text PUBLIC rankscope_settings PRIVATE fmt::fmt)
