// Which model to train, and whether a layout can hold it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "formats/checkpoint/model_config.h"
#include "runtime/options.h"
#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

using checkpoint::ModelConfig;

struct ModelChoice {
  ModelConfig config;
  std::filesystem::path weights;  // a Hugging Face folder; empty for random weights
};

// `checkpoint` is the folder to resume from, or empty. Throws InputError.
ModelChoice choose_model(const ModelOptions& options, const std::filesystem::path& checkpoint);

// Throws an InputError that names what the layout does not divide.
void check_layout(const ModelConfig& config, const Layout& layout);

bool has_experts(const ModelConfig& config);

// The layers of a pipeline stage.
Share layers_of_stage(const ModelConfig& config, const Layout& layout, int stage);

std::string layer_site(int64_t layer);

}  // namespace rankscope::runtime
