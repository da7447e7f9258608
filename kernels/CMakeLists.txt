add_subdirectory(fingerprint)
add_subdirectory(reference)
if(RANKSCOPE_HAS_CUDA)
  add_subdirectory(cuda)
endif()

if(NOT RANKSCOPE_BUILD_RUNTIME)
  return()
endif()

add_library(rankscope_kernels STATIC
  core/contract.cpp core/device.cpp core/launch.cpp core/tensor.cpp
  ops/attention.cpp ops/cross_entropy.cpp ops/cuda_plan.cpp ops/elementwise.cpp
  ops/embedding.cpp ops/linear.cpp ops/moe.cpp ops/norm.cpp ops/optimizer.cpp ops/rope.cpp
  cpu/allocator.cpp cpu/attention_call.cpp cpu/attention_merge.cpp cpu/blas.cpp cpu/cpu_device.cpp
  cpu/cross_entropy.cpp cpu/elementwise.cpp cpu/embedding.cpp cpu/flash_attention.cpp cpu/norm.cpp
  cpu/optimizer.cpp cpu/panel_product.cpp cpu/permutation.cpp cpu/product.cpp cpu/rope.cpp
  cpu/router.cpp cpu/thread_pool.cpp cpu/unfused_attention.cpp cpu/simd/routines.cpp)
target_link_libraries(rankscope_kernels
  PUBLIC rankscope_settings
  PRIVATE fmt::fmt hwy::hwy PkgConfig::OpenBLAS Threads::Threads)
# The routines say where they want a fused multiply-add, so that the compiler does not decide bits.
target_compile_options(rankscope_kernels PRIVATE -ffp-contract=off)
