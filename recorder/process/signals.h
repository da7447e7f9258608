// Records deaths by signal, and survives a SIGBUS from a ring file.
#pragma once

#include "formats/trace/wire.h"

namespace rankscope::recorder {

// SIGBUS is always handled, and the other fatal signals if `catch_all`. Calls must not overlap.
void install_signal_handlers(bool catch_all);

// If the job has put a SIGBUS handler on top of ours, goes above it for the faults of rings.
// Python's faulthandler passes a signal on without its address.
void guard_rings();

// Restores the earlier handlers, except where the job has since put one of its own on top.
void remove_signal_handlers();

// Adds the last traceback that faulthandler wrote to the file to a Death, innermost frame first.
// Does nothing for descriptor 0. Safe in a signal handler.
void put_python_frames(trace::Encoder& out, int descriptor);

}  // namespace rankscope::recorder
