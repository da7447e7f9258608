rankscope_add_test(text_test SOURCES text_test.cpp LIBRARIES rankscope_base)
rankscope_add_test(base_test
  SOURCES floats_test.cpp parallel_test.cpp rules_test.cpp
  LIBRARIES rankscope_base)
