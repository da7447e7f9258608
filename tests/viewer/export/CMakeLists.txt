rankscope_add_test(bundle_test
  SOURCES bundle_test.cpp
  LIBRARIES rankscope_export rankscope_import rankscope_report)
