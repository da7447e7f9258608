add_library(rankscope_backends STATIC attention.cpp version.cpp)
target_link_libraries(rankscope_backends PUBLIC rankscope_settings PRIVATE absl::strings fmt::fmt)
