# Parsing Protobuf's or GoogleTest's headers is half of a file's compile time, so targets share them
# precompiled.

# rankscope_share_headers(TARGET OWNER HEADERS headers... LIBRARIES targets...)
function(rankscope_share_headers target owner)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "HEADERS;LIBRARIES")
  if(NOT TARGET ${owner})
    set(source ${PROJECT_BINARY_DIR}/precompiled/${owner}.cpp)
    file(CONFIGURE OUTPUT ${source} CONTENT "")
    add_library(${owner} OBJECT ${source})
    target_link_libraries(${owner} PRIVATE ${arg_LIBRARIES})
    target_precompile_headers(${owner} PRIVATE
      <algorithm> <cmath> <filesystem> <functional> <map> <numeric> <ranges> <set> <unordered_map>
      <variant> ${arg_HEADERS})
  endif()
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
  target_precompile_headers(${target} REUSE_FROM ${owner})
  # GCC refuses the header in a program, which would otherwise get -fPIE.
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -fPIC)
  endif()
endfunction()

# For targets that read traces.
function(rankscope_precompile target)
  rankscope_share_headers(${target} rankscope_precompiled
    HEADERS <fmt/format.h> <fmt/ranges.h> <formats/trace/trace.pb.h>
    LIBRARIES rankscope_settings rankscope_schema rankscope_xxhash fmt::fmt)
endfunction()
