// What ranks must agree in besides their weights, and what they must not.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "viewer/model/step_view.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {

// All that hold a piece of a weight update it with the same settings.
std::optional<Clue> find_differing_settings(const StepView& view, std::span<const Update> updates);

// Data-parallel ranks begin with the same constant buffers.
std::optional<Clue> find_differing_buffer(const StepView& view);

// Shards that were drawn from one seed. A warning, or an error if updates have left them equal.
std::optional<Clue> find_equal_shards(const StepView& view, std::span<const Update> updates,
                                      bool were_updated);

}  // namespace rankscope::analysis
