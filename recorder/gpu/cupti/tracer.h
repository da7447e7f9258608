#pragma once

namespace rankscope::cupti {

// For a program that names no sites itself. Call it before the trace is opened.
void take_sites_from_ranges();

}  // namespace rankscope::cupti
