#pragma once

#include <functional>
#include <optional>

#include "runtime/comm/transport.h"

namespace rankscope::runtime {

// Polls until that gives a result, the time is up, or another rank has failed a moment ago.
TransferResult wait_for_transfers(const Transport& transport, double timeout_seconds,
                                  const std::function<std::optional<TransferResult>()>& poll);

}  // namespace rankscope::runtime
