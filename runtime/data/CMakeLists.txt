add_library(rankscope_runtime_data STATIC loader.cpp microbatch.cpp sample_text.cpp)
target_link_libraries(rankscope_runtime_data PUBLIC rankscope_dataset PRIVATE fmt::fmt)
