// Which model to train, whether a layout can hold it, and which sites it then has.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/checkpoint/model_config.h"
#include "runtime/inject/injection.h"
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

// Where faults can be planted, in the order of the forward pass.
std::vector<Site> list_sites(const ModelConfig& config, const Layout& layout);

}  // namespace rankscope::runtime
