#pragma once

#include <filesystem>
#include <vector>

#include "formats/checkpoint/safetensors.h"

namespace rankscope::checkpoint {

// A model folder's one weights file, or else the shards of its index. Throws InputError.
std::vector<SafetensorsReader> open_shards(const std::filesystem::path& folder);

}  // namespace rankscope::checkpoint
