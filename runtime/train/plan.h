// Everything that can be checked before a file is touched or a rank is started.
#pragma once

#include <optional>
#include <vector>

#include "formats/checkpoint/folder.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/weights.h"
#include "kernels/core/launch.h"
#include "runtime/data/loader.h"
#include "runtime/inject/injection.h"
#include "runtime/model/config.h"
#include "runtime/options.h"
#include "runtime/train/reference.h"

namespace rankscope::runtime {

// A checked run, with its inputs open.
struct Plan {
  Options options;
  Layout layout;
  int rank = 0;
  ModelChoice model;
  std::optional<checkpoint::ModelWeights> weights;
  // These two are there when a run is resumed.
  std::optional<checkpoint::TrainerState> resumed;
  std::optional<checkpoint::SafetensorsReader> optimizer_state;
  std::optional<DataLoader> data;
  std::optional<DataLoader> first_replica_data;  // for the fault same-data
  bool untied = false;                           // by the fault untie, which has changed `model`
  std::optional<kernels::Target> target;
  std::vector<Injection> injections;
  std::optional<Reference> route_like;
  std::optional<Reference> weights_like;

  [[nodiscard]] int64_t first_step() const { return resumed ? resumed->step : 0; }
};

// `world_size` is the launcher's, if there is one. Writes nothing. Throws InputError.
Plan make_plan(Options options, std::optional<int> world_size, int rank);

// Throws InputError if an output cannot be written, or would destroy something unasked. Changes no
// existing file.
void check_outputs(const Plan& plan);

}  // namespace rankscope::runtime
