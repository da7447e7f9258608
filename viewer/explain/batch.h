// Tells a valid mask by its fingerprint.
#pragma once

#include "formats/trace/trace.pb.h"

namespace rankscope::analysis {

// Every finite element is 0 or 1.
bool is_binary(const trace::Fingerprint& print);

}  // namespace rankscope::analysis
