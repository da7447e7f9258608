if(NOT NCCL_LIBRARY)
  message(STATUS "NCCL not found: rankscope-train-cuda will not be built")
  return()
endif()

add_library(rankscope_cuda_runtime OBJECT main.cpp nccl_transport.cpp transports.cpp)
target_link_libraries(rankscope_cuda_runtime PUBLIC rankscope_cuda_headers rankscope_runtime fmt::fmt)

add_executable(rankscope-train-cuda)
target_link_libraries(rankscope-train-cuda
  PRIVATE rankscope_cuda_runtime rankscope_cuda_kernels ${NCCL_LIBRARY})
install(TARGETS rankscope-train-cuda RUNTIME)
add_dependencies(programs rankscope-train-cuda)
