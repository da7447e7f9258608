// Under a size limit, a restarted rank shares its room with what earlier attempts left.
#pragma once

#include <cstdint>

#include "recorder/storage/settings.h"

namespace rankscope::recorder {

// Cuts this rank's part of their files to half of its share, and returns how large they then are.
// The first attempt and the latest keep their start and their end; those between may go. A process
// that still runs is left alone.
uint64_t shrink_earlier_attempts(const Settings& settings);

}  // namespace rankscope::recorder
