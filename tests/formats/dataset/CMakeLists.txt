rankscope_add_test(dataset_test
  SOURCES indexed_test.cpp packer_test.cpp text_formats_test.cpp
  LIBRARIES rankscope_dataset)
# Public files made by other people's tools, if someone has put them beside the checkout.
target_compile_definitions(dataset_test PRIVATE
  RANKSCOPE_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")
