#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace rankscope::checkpoint {

// A safetensors element type. Stored bytes need no alignment.
struct StoredDtype {
  std::string_view name;
  int64_t bytes = 0;
  // Null where there is no such conversion. Narrowing rounds to nearest, ties to even.
  void (*widen)(const char* from, std::span<float> to) = nullptr;
  void (*narrow)(std::span<const float> from, char* to) = nullptr;
};

// Or nullptr.
const StoredDtype* find_stored_dtype(std::string_view name);

}  // namespace rankscope::checkpoint
