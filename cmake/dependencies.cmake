# Third-party packages. The lowest versions are Debian 12's, but for Abseil and simdutf (see
# docs/install.md). environment.yml pins the tested ones.

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(simdjson REQUIRED)
find_package(hwy REQUIRED)
find_package(simdutf REQUIRED)
find_package(LibArchive 3.6 REQUIRED)
find_package(TBB REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)

# Debian builds Abseil with a string_view of its own, which does not convert to the standard one.
find_package(absl REQUIRED)
try_compile(abseil_takes_std_string_view
  SOURCE_FROM_CONTENT abseil.cpp "#include <absl/strings/string_view.h>
    #include <string_view>
    int main() { return absl::string_view(std::string_view()).size(); }"
  NO_CACHE LINK_LIBRARIES absl::strings)
if(NOT abseil_takes_std_string_view)
  message(FATAL_ERROR "The Abseil in ${absl_DIR} lacks std::string_view: see docs/install.md")
endif()

# As with Protobuf, Debian ships no CMake package.
find_package(re2 CONFIG QUIET)
if(NOT re2_FOUND)
  pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET GLOBAL re2)
  add_library(re2::re2 ALIAS PkgConfig::RE2)
endif()

# Protobuf's own package knows about Abseil, but Debian does not ship it.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf 3.21 MODULE REQUIRED)
endif()

# Static, so that librankscope brings no zstd to clash with the one in the process it records.
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_STATIC_LIBRARY libzstd.a REQUIRED)
add_library(rankscope_zstd INTERFACE)
target_include_directories(rankscope_zstd SYSTEM INTERFACE ${ZSTD_INCLUDE_DIR})
target_link_libraries(rankscope_zstd INTERFACE ${ZSTD_STATIC_LIBRARY} Threads::Threads)

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(rankscope_xxhash INTERFACE)
target_include_directories(rankscope_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(rankscope_xxhash INTERFACE XXH_INLINE_ALL)

if(RANKSCOPE_BUILD_RUNTIME)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
endif()

if(RANKSCOPE_BUILD_VIEWER)
  find_package(imgui CONFIG QUIET)
  find_package(implot CONFIG QUIET)
  if(imgui_FOUND AND implot_FOUND)
    find_package(glfw3 3.3 REQUIRED)
    find_package(OpenGL REQUIRED)
    find_package(Fontconfig REQUIRED)
    find_package(PNG REQUIRED)
  else()
    message(STATUS "Dear ImGui or ImPlot not found: rankscope-view will not be built")
    set(RANKSCOPE_BUILD_VIEWER OFF)
  endif()
endif()
