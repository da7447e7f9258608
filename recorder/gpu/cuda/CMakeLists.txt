# Like librankscope, it brings no shared library into the process that it records.
add_library(rankscope-cuda MODULE module.cpp)
target_link_libraries(rankscope-cuda PRIVATE rankscope_cuda_fingerprint)
target_include_directories(rankscope-cuda PRIVATE ${PROJECT_SOURCE_DIR}/recorder/include)
target_link_options(rankscope-cuda PRIVATE
  -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL,--gc-sections,--as-needed)
set_target_properties(rankscope-cuda PROPERTIES INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH OFF)
install(TARGETS rankscope-cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT wheel)
add_dependencies(programs rankscope-cuda)
