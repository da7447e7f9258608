# Uses Highway's headers but not its library, since it ends up inside librankscope.
add_library(rankscope_fingerprint STATIC fingerprint.cpp placement.cpp row_kernels.cpp)
target_link_libraries(rankscope_fingerprint PUBLIC rankscope_settings)
target_include_directories(rankscope_fingerprint SYSTEM PRIVATE
  $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
# Highway's own assertions would need that library.
target_compile_definitions(rankscope_fingerprint PRIVATE HWY_IS_DEBUG_BUILD=0)
