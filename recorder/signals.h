// Records deaths by signal, and survives a SIGBUS from a ring file.
#pragma once

namespace rankscope::recorder {

// SIGBUS is always handled, and the other fatal signals if `catch_all`. Calls must not overlap.
void install_signal_handlers(bool catch_all);

// Restores the earlier handlers, except where the job has since put one of its own on top.
void remove_signal_handlers();

}  // namespace rankscope::recorder
