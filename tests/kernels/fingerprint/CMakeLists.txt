rankscope_add_test(fingerprint_test
  SOURCES definition_test.cpp sharding_test.cpp
  LIBRARIES rankscope_fingerprint)
target_compile_definitions(fingerprint_test PRIVATE VECTORS="${CMAKE_CURRENT_SOURCE_DIR}/vectors.txt")
