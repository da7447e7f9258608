rankscope_add_test(checkpoint_test
  SOURCES folder_test.cpp model_config_test.cpp safetensors_test.cpp
  LIBRARIES rankscope_checkpoint)
