add_library(rankscope_checkpoint STATIC
  folder.cpp json_fields.cpp model_config.cpp output_file.cpp safetensors_reader.cpp
  safetensors_writer.cpp shards.cpp stored_dtype.cpp weights.cpp)
target_link_libraries(rankscope_checkpoint
  PUBLIC rankscope_settings
  PRIVATE rankscope_base fmt::fmt nlohmann_json::nlohmann_json simdjson::simdjson)
