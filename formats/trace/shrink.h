// Makes the files of a process that has ended smaller, as its own size limit would have.
#pragma once

#include <cstdint>

#include "formats/trace/folder.h"
#include "formats/trace/segment_scanner.h"
#include "formats/trace/segment_writer.h"

namespace rankscope::trace {

// The encoded record of a chunk that holds a header. Empty for any other, or a damaged one.
Bytes read_header_record(const File& file, const FoundChunk& chunk);

// `files` are all of that process's. Its last segments always stay, so they may remain above
// `limit`. Throws std::runtime_error if they cannot be read or written.
void shrink_process(const TraceFiles& files, const ProcessIdentity& identity, uint64_t limit);

}  // namespace rankscope::trace
