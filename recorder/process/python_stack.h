// The Python frames of a dying process, from what its faulthandler wrote.
#pragma once

#include "formats/trace/wire.h"

namespace rankscope::recorder {

// Adds the last traceback in the file to a Death, innermost frame first. Does nothing for
// descriptor 0. Safe in a signal handler.
void put_python_frames(trace::Encoder& out, int descriptor);

}  // namespace rankscope::recorder
