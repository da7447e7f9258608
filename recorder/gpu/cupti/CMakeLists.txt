if(NOT TARGET CUDA::cupti)
  message(STATUS "CUPTI not found: kernels will not be recorded")
  return()
endif()

add_library(rankscope_cupti_decode STATIC decode.cpp ${PROJECT_SOURCE_DIR}/kernels/core/launch.cpp)
target_link_libraries(rankscope_cupti_decode
  PUBLIC rankscope rankscope_cuda_headers rankscope_settings PRIVATE fmt::fmt-header-only)

add_library(rankscope-cupti MODULE injection.cpp ranges.cpp tracer.cpp)
target_link_libraries(rankscope-cupti PRIVATE rankscope_cupti_decode CUDA::cupti ${CMAKE_DL_LIBS})
target_link_options(rankscope-cupti PRIVATE
  -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL,--gc-sections,--as-needed,-z,nodelete)
set_target_properties(rankscope-cupti PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS rankscope-cupti LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT wheel)
add_dependencies(programs rankscope-cupti)
