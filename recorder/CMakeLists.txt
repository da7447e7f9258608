add_library(rankscope SHARED
  api.cpp clock.cpp devices.cpp drain.cpp earlier_attempts.cpp filters.cpp gather.cpp
  process.cpp python_stack.cpp recording.cpp records.cpp ring.cpp
  ring_set.cpp run_header.cpp settings.cpp signals.cpp surroundings.cpp team.cpp tensors.cpp)
target_include_directories(rankscope PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rankscope PRIVATE
  rankscope_settings rankscope_trace_container rankscope_fingerprint Threads::Threads
  ${CMAKE_DL_LIBS})

# It is loaded into other people's processes: it exports its C ABI alone, and needs only the C
# library. It is never unloaded, since signal handlers and thread destructors point into it.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(rankscope PRIVATE
  -static-libstdc++ -static-libgcc
  LINKER:--version-script=${exports},--gc-sections,--as-needed,-z,nodelete,-z,now
  $<$<CONFIG:Release>:LINKER:--strip-debug>)
set_target_properties(rankscope PROPERTIES
  SOVERSION 1 LINK_DEPENDS ${exports} INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH OFF)

install(TARGETS rankscope EXPORT rankscope LIBRARY COMPONENT wheel NAMELINK_COMPONENT Unspecified)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/rankscope)
install(EXPORT rankscope NAMESPACE rankscope:: FILE rankscope-config.cmake DESTINATION ${package})
include(CMakePackageConfigHelpers)
# Later releases keep the C ABI.
write_basic_package_version_file(rankscope-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rankscope-config-version.cmake DESTINATION ${package})
install(DIRECTORY include/rankscope TYPE INCLUDE)

add_subdirectory(launch)
if(RANKSCOPE_HAS_CUDA)
  add_subdirectory(cuda)
  add_subdirectory(cupti)
endif()
