add_library(rankscope_import STATIC
  flight_dump.cpp flight_recorder.cpp json_scanner.cpp open.cpp pickle.cpp plain.cpp
  profiler.cpp profiler_events.cpp profiler_records.cpp recognise.cpp torch_names.cpp)
target_link_libraries(rankscope_import
  PUBLIC rankscope_collectives rankscope_trace_reader rankscope_trace_archive
  PRIVATE simdjson::simdjson)
rankscope_precompile(rankscope_import)
