rankscope_add_test(text_test SOURCES text_test.cpp LIBRARIES rankscope_base)
