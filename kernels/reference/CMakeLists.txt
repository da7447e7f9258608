# Needs neither a BLAS nor Highway, so that the programs that only read traces can link it.
add_library(rankscope_reference STATIC attention.cpp dense.cpp moe.cpp)
target_link_libraries(rankscope_reference PUBLIC rankscope_settings)
