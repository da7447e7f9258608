rankscope_add_test(trace_test
  SOURCES reader_test.cpp upgrade_test.cpp values_test.cpp wire_test.cpp
  LIBRARIES rankscope_trace_reader)
