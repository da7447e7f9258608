#include "runtime/options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <functional>
#include <limits>
#include <type_traits>

#include "formats/base/input_error.h"
#include "formats/base/size_limit.h"

namespace rankscope::runtime {
namespace {

constexpr int max_size = 1 << 24;
constexpr int max_ranks = 1 << 20;
constexpr int64_t max_steps = int64_t{1} << 40;
constexpr double tiny = std::numeric_limits<float>::min();
constexpr double huge = std::numeric_limits<float>::max();

constexpr const char* examples = R"(Flags take - or _ between words. Examples:
  rankscope train --steps 3 --trace one
  rankscope train --steps 3 --tp 2 --cp 2 --trace four
  rankscope train --steps 3 --tp 2 --inject scale@layers.2.attn.rope,rank=1,value=1.01 --trace bug
  mpirun -n 16 rankscope train --model tiny-moe --tp 2 --sp --pp 2 --ep 4 --bf16)";

template <typename Number>
Number parse_number(const std::string& flag, const std::string& text, Number low, Number high) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error == std::errc{} && stop == end && value >= low && value <= high) return value;
  if constexpr (std::is_integral_v<Number>) {
    throw InputError(
        fmt::format("{} needs a whole number from {} to {}, not '{}'", flag, low, high, text));
  } else if (high < huge) {
    throw InputError(
        fmt::format("{} needs a number from {:g} to {:g}, not '{}'", flag, low, high, text));
  } else {
    throw InputError(fmt::format("{} needs a finite number {} 0, not '{}'", flag,
                                 low > 0 ? "above" : "of at least", text));
  }
}

// Declares flags. CLI11 splits the command line; values are converted here, so that every message
// names the flag, what it takes, and what it got.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void group(std::string name) { group_ = std::move(name); }

  template <typename Number>
  void number(const std::string& names, Number& target, std::type_identity_t<Number> low,
              std::type_identity_t<Number> high, const std::string& help) {
    add(names, std::is_integral_v<Number> ? "N" : "X", fmt::format("{} [{}]", help, target),
        [&target, flag = first(names), low, high](const std::string& text) {
          target = parse_number(flag, text, low, high);
        });
  }

  template <typename Number>
  void number(const std::string& names, std::optional<Number>& target,
              std::type_identity_t<Number> low, std::type_identity_t<Number> high,
              const std::string& help) {
    add(names, std::is_integral_v<Number> ? "N" : "X", help,
        [&target, flag = first(names), low, high](const std::string& text) {
          target = parse_number(flag, text, low, high);
        });
  }

  void text(const std::string& name, const char* type, std::string& target,
            const std::string& help) {
    add(name, type, help, [&target, name](const std::string& value) {
      if (value.empty()) throw InputError(name + " needs a value, and got an empty one");
      target = value;
    });
  }

  void choice(const std::string& name, std::string& target, std::vector<std::string> choices,
              const std::string& help) {
    const std::string listed = fmt::format("{}", fmt::join(choices, "|"));
    add(name, listed, target.empty() ? help : fmt::format("{} [{}]", help, target),
        [&target, name, listed, choices = std::move(choices)](const std::string& value) {
          if (std::ranges::find(choices, value) == choices.end()) {
            throw InputError(
                fmt::format("{} {} is not implemented; it takes {}", name, value, listed));
          }
          target = value;
        });
  }

  void toggle(const std::string& names, bool& target, const std::string& help) {
    app_.add_flag(names, target, help)->group(group_);
  }

  void repeated(const std::string& name, const char* type, std::vector<std::string>& target,
                const std::string& help) {
    app_.add_option(name, target, help)->type_name(type)->allow_extra_args(false)->group(group_);
  }

 private:
  static std::string first(const std::string& names) { return names.substr(0, names.find(',')); }

  // As in Megatron, a flag given twice keeps its last value.
  void add(const std::string& names, const std::string& type, const std::string& help,
           const std::function<void(const std::string&)>& store) {
    app_.add_option_function<std::string>(names, store, help)
        ->type_name(type)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->group(group_);
  }

  CLI::App& app_;
  std::string group_;
};

void declare_model(Flags& flags, ModelOptions& model) {
  flags.group("Model");
  flags.text("--model", "NAME|PATH", model.source,
             "tiny-dense, tiny-moe, or a Hugging Face folder or config.json [tiny-dense]");
  flags.number("--num-layers", model.layers, 1, 4096, "Transformer blocks");
  flags.number("--hidden-size", model.hidden_size, 1, max_size, "Width of the residual stream");
  flags.number("--ffn-hidden-size", model.ffn_hidden_size, 1, max_size, "Width of the MLP");
  flags.number("--num-attention-heads", model.heads, 1, 4096, "Query heads");
  flags.number("--num-query-groups", model.query_groups, 1, 4096, "Key and value heads");
  flags.number("--kv-channels", model.head_size, 2, 4096, "Size of one head");
  flags.number("--vocab-size", model.vocab_size, 1, max_size, "Tokens in the vocabulary");
  flags.number("--make-vocab-size-divisible-by", model.vocab_multiple, 1, 4096,
               "Pad each rank's share of the vocabulary to a multiple of this");
  flags.number("--rotary-base", model.rope_base, tiny, huge, "Base of the RoPE frequencies");
  flags.number("--norm-epsilon", model.norm_epsilon, tiny, huge, "Epsilon of RMSNorm");
  flags.number("--init-method-std", model.init_std, 0, huge, "Deviation of random weights");
  flags.toggle("--add-qkv-bias", model.qkv_bias, "Add a bias to queries, keys and values");
  flags.toggle("--qk-layernorm", model.qk_norm, "Normalise each query and key head");
  flags.toggle("--tie-embeddings", model.tie_embeddings, "Use the embedding as the output layer");
  flags.number("--num-experts", model.experts, 1, 2046, "Experts in each MoE layer");
  flags.number("--moe-router-topk", model.top_k, 1, 2046, "Experts for each token");
  flags.number("--moe-ffn-hidden-size", model.expert_hidden_size, 1, max_size,
               "Width of one expert");
  flags.toggle("--moe-router-pre-softmax", model.router_pre_softmax,
               "Take the softmax over all experts, then the top k");
  flags.number("--moe-aux-loss-coeff", model.aux_loss_coefficient, 0, huge,
               "Weight of the load-balancing loss [0]");
}

void declare_training(Flags& flags, Options& options) {
  flags.group("Data");
  flags.text("--data-path", "PATH", options.data_path,
             "A .bin/.idx prefix, JSON Lines or text [a built-in sample]");
  flags.number("--seq-length", options.seq_length, 1, max_size, "Tokens in one pack");
  flags.number("--micro-batch-size", options.micro_batch_size, 1, max_ranks,
               "Packs in one microbatch");
  flags.number("--global-batch-size", options.global_batch_size, 1, max_ranks, "Packs in one step");
  flags.number("--train-iters,--steps", options.steps, 0, max_steps, "Steps to train for");
  flags.number("--seed", options.seed, 0, std::numeric_limits<int64_t>::max(),
               "Decides the initial weights");

  OptimizerOptions& optimizer = options.optimizer;
  flags.group("Optimizer");
  flags.number("--lr", optimizer.lr, 0, huge, "Learning rate of AdamW");
  flags.number("--lr-warmup-iters", optimizer.warmup_steps, 0, max_steps, "Steps of warm-up");
  flags.choice("--lr-decay-style", optimizer.decay_style, {"constant", "linear", "cosine"},
               "The schedule after warm-up");
  flags.number("--lr-decay-iters", optimizer.decay_steps, 1, max_steps,
               "The step at which the decay ends [--train-iters]");
  flags.number("--min-lr", optimizer.min_lr, 0, huge, "Where the decay ends");
  flags.number("--weight-decay", optimizer.weight_decay, 0, huge, "On matrices only");
  flags.number("--adam-beta1", optimizer.beta1, 0, 0.999999, "Decay of the first moment");
  flags.number("--adam-beta2", optimizer.beta2, 0, 0.999999, "Decay of the second moment");
  flags.number("--adam-eps", optimizer.epsilon, tiny, huge, "Added to the denominator");
  flags.number("--clip-grad", optimizer.clip, 0, huge, "Limit of the gradient norm; 0 for none");
}

void declare_layout(Flags& flags, Options& options, std::string& cp_comm, std::string& recompute) {
  LayoutOptions& layout = options.layout;
  flags.group("Layout");
  flags.number("--tp,--tensor-model-parallel-size", layout.tp, 1, max_ranks, "Tensor parallelism");
  flags.number("--cp,--context-parallel-size", layout.cp, 1, max_ranks, "Context parallelism");
  flags.number("--pp,--pipeline-model-parallel-size", layout.pp, 1, max_ranks, "Pipeline stages");
  flags.number("--ep,--expert-model-parallel-size", layout.ep, 1, max_ranks, "Expert parallelism");
  flags.number("--dp,--data-parallel-size", layout.dp, 1, max_ranks,
               "Data parallelism [1, or what the launcher's world size leaves]");
  flags.toggle("--sp,--sequence-parallel", layout.sequence_parallel,
               "Split the residual stream over the TP group");
  flags.choice("--cp-comm-type", cp_comm, {"p2p", "a2a"}, "Ring attention, or Ulysses");
  flags.toggle("--use-distributed-optimizer", options.optimizer.distributed,
               "Split the optimizer's state over each parameter's replicas");
  flags.choice("--recompute-granularity", recompute, {"full"},
               "Keep only each block's input, and compute the rest again");
}

void declare_device(Flags& flags, Options& options, bool& bf16, bool& fp16) {
  flags.group("Precision and device");
  flags.toggle("--bf16", bf16, "Compute in bfloat16, with fp32 master weights");
  flags.toggle("--fp16", fp16, "Compute in float16, with fp32 master weights and loss scaling");
  LossScaleOptions& scale = options.loss_scale;
  flags.number("--loss-scale", scale.fixed, tiny, huge, "A fixed loss scale [dynamic]");
  flags.number("--initial-loss-scale", scale.initial, tiny, huge, "The first dynamic loss scale");
  flags.number("--min-loss-scale", scale.minimum, tiny, huge, "The lowest dynamic loss scale");
  flags.number("--loss-scale-window", scale.window, 1, max_steps,
               "Steps without overflow before the scale doubles");
  flags.choice("--device", options.device, {"cpu", "cuda"}, "Where to compute");
  flags.text("--target", "sm_NN", options.target, "Plan and check each kernel's launch for a GPU");
  flags.choice("--attention-backend", options.attention_backend, {"auto", "flash", "unfused"},
               "The attention kernel");
  flags.toggle("--attention-fallback", options.attention_fallback,
               "Take another back end if the requested one cannot run");
  flags.toggle("--poison", options.poison,
               "Mark new memory, and fail if an operation leaves an output unwritten");
  flags.toggle("--nudge", options.nudge,
               "Perturb weights and embeddings by a rounding error, for diff --noise");
  flags.number("--threads", options.threads, 1, 1024,
               "Threads for each rank [the cores, shared among a host's ranks]");
  flags.number("--timeout", options.timeout_seconds, 0.001, 1e9,
               "Seconds that one collective may take");
}

void declare_outputs(Flags& flags, Options& options, std::string& max_bytes) {
  TraceOptions& trace = options.trace;
  flags.group("Recording");
  flags.text("--trace", "DIR", trace.folder, "Record the run in this folder");
  flags.choice("--level", trace.level, {"events", "fingerprint", "full"}, "How much to record");
  flags.text("--trace-steps", "LIST", trace.steps, "Record only these steps: 0-2,100-");
  flags.text("--trace-sites", "LIST", trace.sites, "Record only these sites: layers.*.attn.*,loss");
  flags.text("--trace-ranks", "LIST", trace.ranks, "Record only these ranks: 0,4-7");
  flags.text("--max-bytes", "SIZE", max_bytes,
             "Delete the run's middle to stay under this size: 2G, or unlimited. By default, a "
             "tenth of the free space at most");
  flags.text("--row-projections", "LIST", trace.row_projection_sites,
             "Add one number a token at these sites too");
  flags.text("--route-like", "TRACE", options.route_like, "Use that run's routing choices");
  flags.text("--weights-like", "TRACE", options.weights_like,
             "Start each step from the weights in that full-level trace");
  flags.repeated("--inject", "FAULT", options.injections,
                 "Plant a fault: KIND@SITE[,rank=R][,step=S|from=S][,phase=P][,pass=N][,value=V]");

  CheckpointOptions& checkpoint = options.checkpoint;
  flags.group("Output");
  flags.text("--metrics", "FILE", options.metrics_path, "Write one JSON line a step");
  flags.text("--save", "DIR", checkpoint.save, "Write a Hugging Face checkpoint at the end");
  flags.number("--save-interval", checkpoint.interval, 0, max_steps, "Also save every N steps");
  flags.text("--load", "DIR", checkpoint.load, "Resume from a checkpoint, in any layout");
  flags.text("--save-gradients", "FILE", checkpoint.save_gradients,
             "Write the last step's gradients, before clipping, as safetensors");
  flags.toggle("--overwrite", options.overwrite, "Replace an existing trace or checkpoint");
  flags.number("--log-interval", options.log_interval, 1, max_steps,
               "Steps between lines of progress");
  flags.toggle("--quiet", options.quiet, "Print errors only");
}

std::string with_dashes(std::string argument) {
  if (argument.starts_with("--")) {
    std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  return argument;
}

void refuse_extras(const std::vector<std::string>& extras) {
  if (extras.empty()) return;
  const std::string& extra = extras.front();
  throw InputError(extra.starts_with('-')
                       ? fmt::format("unknown flag {}; `rankscope train --help` lists the flags",
                                     extra.substr(0, extra.find('=')))
                       : fmt::format("unexpected argument '{}'; it follows no flag", extra));
}

// A flag that could have no effect is a mistake, so it is refused.
void require_companions(const CLI::App& app, const Options& options) {
  const auto require = [&](std::initializer_list<const char*> flags, bool met, const char* need) {
    for (const char* flag : flags) {
      if (app.count(flag) > 0 && !met) throw InputError(fmt::format("{} needs {}", flag, need));
    }
  };
  require({"--level", "--trace-steps", "--trace-sites", "--trace-ranks", "--row-projections",
           "--max-bytes"},
          !options.trace.folder.empty(), "--trace DIR");
  require({"--attention-fallback"}, options.attention_backend != "auto",
          "--attention-backend flash or unfused");
  require({"--save-interval"}, !options.checkpoint.save.empty(), "--save DIR");
  require({"--loss-scale", "--initial-loss-scale", "--min-loss-scale", "--loss-scale-window"},
          options.dtype == kernels::DType::f16, "--fp16");
  require({"--min-lr", "--lr-decay-iters"}, options.optimizer.decay_style != "constant",
          "--lr-decay-style linear or cosine");
}

}  // namespace

Options parse_options(std::span<const std::string> arguments) {
  Options options;
  std::string cp_comm = "p2p";
  std::string recompute;
  std::string max_bytes;
  bool bf16 = false;
  bool fp16 = false;
  bool version = false;

  CLI::App app("Train a Llama-style model in any parallel layout, and record it.",
               "rankscope train");
  app.allow_extras();
  app.add_flag("--version", version, "Print the version and exit");
  app.get_formatter()->column_width(42);
  Flags flags(app);
  declare_model(flags, options.model);
  declare_training(flags, options);
  declare_layout(flags, options, cp_comm, recompute);
  declare_device(flags, options, bf16, fp16);
  declare_outputs(flags, options, max_bytes);

  std::vector<std::string> reversed(arguments.size());
  std::ranges::transform(arguments, reversed.rbegin(), with_dashes);
  try {
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    options.text_to_print = fmt::format("{}\n{}\n", app.help(), examples);
    return options;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  refuse_extras(app.remaining());
  if (version) options.text_to_print = "rankscope-train " RANKSCOPE_VERSION "\n";

  if (bf16 && fp16) throw InputError("--bf16 and --fp16 exclude each other");
  if (bf16) options.dtype = kernels::DType::bf16;
  if (fp16) options.dtype = kernels::DType::f16;
  options.layout.cp_comm = cp_comm == "a2a" ? CpComm::all_to_all : CpComm::ring;
  options.recompute = !recompute.empty();
  require_companions(app, options);
  if (!max_bytes.empty()) {
    // A launcher may start more ranks, and then the recorder checks it again.
    const LayoutOptions& layout = options.layout;
    const double ranks = 1.0 * layout.tp * layout.cp * layout.pp * layout.dp.value_or(1);
    options.trace.max_bytes =
        parse_max_bytes(max_bytes, static_cast<uint64_t>(std::min<double>(ranks, max_ranks)));
  }
  return options;
}

}  // namespace rankscope::runtime
