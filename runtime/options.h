// The command line of rankscope-train, checked one flag at a time. plan.h checks them together.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/dtype.h"

namespace rankscope::runtime {

// What is set here overrides the preset or the Hugging Face configuration.
struct ModelOptions {
  std::string source;  // empty for the default
  std::optional<int> layers;
  std::optional<int> hidden_size;
  std::optional<int> ffn_hidden_size;
  std::optional<int> heads;
  std::optional<int> query_groups;
  std::optional<int> head_size;
  std::optional<int> vocab_size;
  std::optional<int> experts;
  std::optional<int> top_k;
  std::optional<int> expert_hidden_size;
  std::optional<double> rope_base;
  std::optional<double> norm_epsilon;
  bool router_pre_softmax = false;
  bool qkv_bias = false;
  bool qk_norm = false;
  bool tie_embeddings = false;
  std::optional<double> aux_loss_coefficient;
  std::optional<double> init_std;
  int vocab_multiple = 1;
};

enum class CpComm : uint8_t { ring, all_to_all };

struct LayoutOptions {
  int tp = 1;
  int cp = 1;
  int pp = 1;
  int ep = 1;
  std::optional<int> dp;  // inferred from the world size when a launcher gives one
  bool sequence_parallel = false;
  CpComm cp_comm = CpComm::ring;
};

struct OptimizerOptions {
  double lr = 1e-3;
  double min_lr = 0;
  int64_t warmup_steps = 0;
  std::string decay_style = "constant";
  std::optional<int64_t> decay_steps;
  double weight_decay = 0.01;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double clip = 1;
  bool distributed = false;
};

struct LossScaleOptions {
  std::optional<double> fixed;
  double initial = 65536;
  double minimum = 1;
  int64_t window = 1000;
};

struct TraceOptions {
  std::string folder;
  std::string level = "fingerprint";
  std::string steps;
  std::string sites;
  std::string ranks;
  std::string row_projection_sites;
  uint64_t max_bytes = 0;
};

struct CheckpointOptions {
  std::string save;
  int64_t interval = 0;
  std::string load;
  std::string save_gradients;
};

struct Options {
  ModelOptions model;
  LayoutOptions layout;
  OptimizerOptions optimizer;
  LossScaleOptions loss_scale;
  TraceOptions trace;
  CheckpointOptions checkpoint;

  std::string data_path;
  int seq_length = 128;
  int micro_batch_size = 1;
  int global_batch_size = 8;
  int64_t steps = 10;
  uint64_t seed = 1234;

  kernels::DType dtype = kernels::DType::f32;
  std::string device = "cpu";
  std::string target;
  std::string attention_backend = "auto";
  bool recompute = false;
  bool attention_fallback = false;
  bool poison = false;
  bool nudge = false;
  std::optional<int> threads;
  double timeout_seconds = 600;

  std::string metrics_path;
  bool overwrite = false;
  int64_t log_interval = 1;
  bool quiet = false;
  std::string route_like;
  std::string weights_like;
  std::vector<std::string> injections;

  // Set by --help and --version: print it and do nothing else.
  std::string text_to_print;
};

// `arguments` excludes the program's name. Throws InputError.
Options parse_options(std::span<const std::string> arguments);

}  // namespace rankscope::runtime
