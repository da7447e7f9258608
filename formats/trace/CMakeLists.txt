set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated}/formats/trace)

add_custom_command(
  OUTPUT ${generated}/formats/trace/trace.pb.cc ${generated}/formats/trace/trace.pb.h
  COMMAND protobuf::protoc --cpp_out=${generated} -I ${PROJECT_SOURCE_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR}/trace.proto
  DEPENDS trace.proto
  COMMENT "Generating trace.pb.cc")
add_library(rankscope_schema STATIC ${generated}/formats/trace/trace.pb.cc)
target_include_directories(rankscope_schema SYSTEM PUBLIC ${generated})
target_link_libraries(rankscope_schema PUBLIC protobuf::libprotobuf)

add_library(rankscope_trace_folder STATIC folder.cpp)
target_link_libraries(rankscope_trace_folder PUBLIC rankscope_settings)
