// A trace folder as one .tar.gz file.
#pragma once

#include <filesystem>
#include <string_view>

namespace rankscope::trace {

// Packs the folder's segments and rings, without owners or dates. Throws InputError.
void pack_archive(const std::filesystem::path& folder, const std::filesystem::path& bundle);

// Whether these first decompressed bytes are those of such an archive.
bool starts_archive(std::string_view bytes);

// Writes only segments and rings, as plain files under names of its own making. Throws InputError.
void unpack_archive(const std::filesystem::path& bundle, const std::filesystem::path& folder);

}  // namespace rankscope::trace
