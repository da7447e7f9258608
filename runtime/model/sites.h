#pragma once

#include <vector>

#include "runtime/inject/injection.h"
#include "runtime/model/config.h"

namespace rankscope::runtime {

// Where faults can be planted, in the order of the forward pass.
std::vector<Site> list_sites(const ModelConfig& config, const Layout& layout);

}  // namespace rankscope::runtime
