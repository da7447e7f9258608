# Compiler settings shared by every target.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Static layers end up inside librankscope, which must export nothing but its C ABI.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# `rankscope` looks for the other programs beside itself.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# The second folder holds the libraries that the relocatable archive brings.
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "$ORIGIN/../libexec/rankscope/lib")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# -O3 takes longer to compile, and the hot loops are vectorised by hand.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Includes are spelt from the root, so that each one names its layer.
add_library(rankscope_settings INTERFACE)
target_include_directories(rankscope_settings INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(rankscope_settings SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(rankscope_settings INTERFACE RANKSCOPE_VERSION="${PROJECT_VERSION}")
target_compile_options(rankscope_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  $<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${RANKSCOPE_WARNINGS_AS_ERRORS}>>:-Werror>)
