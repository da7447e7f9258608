#include "runtime/train/run_header.h"

#include "formats/base/input_error.h"
#include "formats/trace/conventions.h"
#include "runtime/comm/world.h"
#include "runtime/model/parameter_specs.h"
#include "runtime/train/plan.h"

namespace rankscope::runtime {
namespace {

namespace dimensions = trace::dimensions;

int32_t level_of(const std::string& name) {
  if (name == "events") return RANKSCOPE_LEVEL_EVENTS;
  return name == "full" ? RANKSCOPE_LEVEL_FULL : RANKSCOPE_LEVEL_FINGERPRINT;
}

void describe_model(const Recorder& recorder, const Plan& plan) {
  constexpr int32_t section = RANKSCOPE_SECTION_CONFIG;
  // As it was asked for: a trace does not tell of a planted fault.
  ModelConfig model = plan.model.config;
  model.tied_embeddings |= plan.untied;
  const std::string family(name_of(model.family));
  recorder.describe(section, describe_shape(model));
  recorder.describe(
      section,
      {attribute("model_type", family.c_str()),
       attribute("weights", plan.weights ? plan.model.weights.c_str() : "random"),
       attribute("init_method_std", model.init_std), attribute("norm_epsilon", model.norm_epsilon),
       attribute("rotary_base", model.rope_theta),
       attribute("rope_scaling_factor", model.rope_scaling.factor)});
  if (const auto& rope = model.rope_scaling; rope.kind == checkpoint::RopeScaling::Kind::llama3) {
    recorder.describe(section,
                      {attribute("rope_low_freq_factor", rope.low_freq_factor),
                       attribute("rope_high_freq_factor", rope.high_freq_factor),
                       attribute("rope_original_max_positions", rope.original_max_positions)});
  }
  if (!has_experts(model)) return;
  recorder.describe(section, {attribute("moe_router_pre_softmax", !model.norm_topk_prob),
                              attribute("moe_aux_loss_coeff",
                                        plan.options.model.aux_loss_coefficient.value_or(0))});
}

void describe_training(const Recorder& recorder, const Plan& plan) {
  constexpr int32_t section = RANKSCOPE_SECTION_CONFIG;
  const Options& options = plan.options;
  const OptimizerOptions& optimizer = options.optimizer;
  const std::string dtype(name_of(options.dtype));
  recorder.describe(
      section,
      {attribute("dtype", dtype.c_str()),
       attribute("data_path", options.data_path.empty() ? "built-in" : options.data_path.c_str()),
       attribute("seq_length", options.seq_length),
       attribute("global_batch_size", options.global_batch_size),
       attribute(trace::config_keys::train_iters, options.steps),
       attribute(trace::config_keys::first_step, plan.first_step()),
       attribute("seed", options.seed), attribute("lr", optimizer.lr),
       attribute("lr_warmup_iters", optimizer.warmup_steps),
       attribute("lr_decay_style", optimizer.decay_style.c_str()),
       attribute("weight_decay", optimizer.weight_decay), attribute("adam_beta1", optimizer.beta1),
       attribute("adam_beta2", optimizer.beta2), attribute("adam_eps", optimizer.epsilon),
       attribute("clip_grad", optimizer.clip)});
  if (optimizer.decay_style != "constant") {
    recorder.describe(section,
                      {attribute("lr_decay_iters", optimizer.decay_steps.value_or(options.steps)),
                       attribute("min_lr", optimizer.min_lr)});
  }
  if (options.dtype == kernels::DType::f16) {
    const LossScaleOptions& scale = options.loss_scale;
    recorder.describe(section,
                      {attribute("initial_loss_scale", scale.fixed.value_or(scale.initial)),
                       attribute("dynamic_loss_scale", !scale.fixed)});
  }
}

void describe_layout(const Recorder& recorder, const Plan& plan) {
  const Options& options = plan.options;
  const Layout& layout = plan.layout;
  const int64_t padded_vocabulary =
      layout.tp * vocabulary_share(plan.model.config, layout.tp, options.model.vocab_multiple);
  recorder.describe(
      RANKSCOPE_SECTION_LAYOUT,
      {attribute(dimensions::tp, layout.tp), attribute(dimensions::cp, layout.cp),
       attribute(dimensions::dp, layout.dp), attribute(dimensions::pp, layout.pp),
       attribute(dimensions::ep, layout.ep), attribute(dimensions::sp, layout.sequence_parallel),
       attribute("cp_comm_type", layout.cp_comm == CpComm::ring ? "p2p" : "a2a"),
       attribute("micro_batch_size", options.micro_batch_size),
       attribute("padded_vocab_size", padded_vocabulary),
       attribute("distributed_optimizer", options.optimizer.distributed),
       attribute("attention_backend", options.attention_backend.c_str()),
       attribute("recompute", options.recompute ? "full" : "none"),
       attribute("device", options.device.c_str()),
       attribute("target", options.target.empty() ? "none" : options.target.c_str()),
       attribute(trace::layout_keys::deterministic, 1)});
  for (const auto& [key, set] : {std::pair{"nudge", options.nudge}, {"poison", options.poison}}) {
    if (set) recorder.describe(RANKSCOPE_SECTION_LAYOUT, {attribute(key, 1)});
  }
  for (const auto& [key, folder] :
       {std::pair{"route_like", &options.route_like}, {"weights_like", &options.weights_like}}) {
    if (folder->empty()) continue;
    recorder.describe(RANKSCOPE_SECTION_LAYOUT, {attribute(key, folder->c_str())});
  }

  const Coordinates at = layout.coordinates(plan.rank);
  recorder.describe(RANKSCOPE_SECTION_COORDINATES,
                    {attribute(dimensions::tp, at.tp), attribute(dimensions::cp, at.cp),
                     attribute(dimensions::dp, at.dp), attribute(dimensions::pp, at.pp),
                     attribute(dimensions::ep, at.ep)});
  for (size_t index = 0; index < group_count; ++index) {
    const auto group = static_cast<Group>(index);
    if (group == Group::self) continue;
    recorder.declare_group(name_of(group), layout.members(group, plan.rank));
  }
}

void describe_libraries(const Recorder& recorder, const kernels::Device& device) {
  std::vector<kernels::Library> libraries = device.libraries();
  libraries.push_back({"mpi", World::library_version()});
  libraries.push_back({"rankscope-train", RANKSCOPE_VERSION});
  for (const auto& [name, version] : libraries) {
    recorder.describe(RANKSCOPE_SECTION_LIBRARIES, {attribute(name.c_str(), version.c_str())});
  }
}

}  // namespace

std::vector<RankscopeAttribute> describe_shape(const ModelConfig& config) {
  return {attribute("num_layers", config.num_layers),
          attribute("hidden_size", config.hidden_size),
          attribute("ffn_hidden_size", config.ffn_hidden_size),
          attribute("num_attention_heads", config.num_heads),
          attribute("num_query_groups", config.num_query_groups),
          attribute("kv_channels", config.head_dim),
          attribute(trace::config_keys::vocab_size, config.vocab_size),
          attribute("tied_embeddings", config.tied_embeddings),
          attribute("qkv_bias", config.qkv_bias),
          attribute("qk_layernorm", config.has_qk_norm()),
          attribute("num_experts", config.num_experts),
          attribute("moe_router_topk", config.experts_per_token),
          attribute("moe_ffn_hidden_size", config.expert_ffn_hidden_size)};
}

Recorder open_recorder(const Plan& plan, const std::string& run_id, const kernels::Device& device) {
  const TraceOptions& trace = plan.options.trace;
  if (trace.folder.empty()) return {};
  auto options = sized<RankscopeOptions>();
  options.recorded_by = RANKSCOPE_RECORDED_BY_PROGRAM;
  options.flags = RANKSCOPE_OPEN_CATCH_SIGNALS;
  if (device.queue()) options.flags |= RANKSCOPE_OPEN_READ_DEVICES | RANKSCOPE_OPEN_TRACE_KERNELS;
  options.directory = trace.folder.c_str();
  options.run_id = run_id.c_str();
  options.rank = plan.rank;
  options.world_size = plan.layout.world_size();
  options.level = level_of(trace.level);
  options.steps = trace.steps.c_str();
  options.sites = trace.sites.c_str();
  options.ranks = trace.ranks.c_str();
  options.row_projection_sites = trace.row_projection_sites.c_str();
  options.max_bytes = trace.max_bytes;
  // A run made to be examined is worth more whole than quick.
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  Recorder recorder;
  try {
    recorder = Recorder(options);
  } catch (const RecorderError& error) {
    throw InputError(error.what());
  }
  describe_model(recorder, plan);
  describe_training(recorder, plan);
  describe_layout(recorder, plan);
  describe_libraries(recorder, device);
  return recorder;
}

}  // namespace rankscope::runtime
