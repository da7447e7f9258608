rankscope_add_test(kernels_test
  SOURCES
    attention_test.cpp
    cross_entropy_test.cpp
    dense_test.cpp
    device_test.cpp
    harness.cpp
    moe_test.cpp
    reference_test.cpp
  LIBRARIES rankscope_kernels rankscope_reference)
