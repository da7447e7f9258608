# What every back end must pass. Each brings its own on_every_variant().
add_library(rankscope_kernel_tests OBJECT
  attention_test.cpp cross_entropy_test.cpp dense_test.cpp harness.cpp moe_test.cpp)
target_link_libraries(rankscope_kernel_tests PUBLIC rankscope_kernels rankscope_reference)
rankscope_compile_as_test(rankscope_kernel_tests)

rankscope_add_test(kernels_test
  SOURCES device_test.cpp reference_test.cpp variants.cpp
  LIBRARIES rankscope_kernel_tests)
