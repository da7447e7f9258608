// Each operation takes its inputs in the order that runtime/model lists them.
#include "runtime/replay/rerun.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "formats/checkpoint/model_config.h"
#include "kernels/attention.h"
#include "kernels/cross_entropy.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/linear.h"
#include "kernels/norm.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/dense.h"
#include "kernels/reference/loss.h"
#include "kernels/rope.h"
#include "runtime/replay/call.h"

namespace rankscope::replay {
namespace {

namespace reference = kernels::reference;

bool backward(const Call& call) { return call.op.phase == "backward"; }

enum class Heads : uint8_t { query, key, value };

// The trace has the three side by side, as the projection wrote them. A capture has them apart.
Operand heads(const Call& call, size_t index, Heads which) {
  const RecordedTensor& input = call.recorded(index);
  if (input.name != "output" || !input.site.ends_with(".qkv")) return call.input(index);
  const int64_t groups = call.op.integer("num_query_groups");
  const int64_t width = input.values->columns;
  const int64_t keys =
      width * groups / std::max<int64_t>(1, call.op.integer("num_attention_heads") + 2 * groups);
  const int64_t queries = width - 2 * keys;
  const int64_t first = which == Heads::query ? 0 : queries + (which == Heads::key ? 0 : keys);
  return call.operand(input.dtype,
                      columns_of(*input.values, first, which == Heads::query ? queries : keys));
}

void require_ids(const Call& call, const Matrix& ids, bool labels) {
  const int64_t size = call.op.integer("vocab_size");
  for (const double id : ids.values) {
    if ((id >= 0 && id < static_cast<double>(size)) || (labels && id == -100)) continue;
    throw kernels::KernelError(fmt::format("{} {:.0f} is outside the vocabulary of {}",
                                           labels ? "label" : "token id", id, size));
  }
}

Reruns rerun_add(const Call& call) {
  const Operand a = call.input(0);
  const Operand b = call.input(1);
  const Tensor sum = call.like(a.tensor);
  kernels::add(a.tensor, b.tensor, sum);
  return {{backward(call) ? "grad_input" : "output", sum, reference::add(a.matrix, b.matrix)}};
}

Reruns rerun_norm(const Call& call) {
  const Operand x = heads(call, 0, call.op.site.ends_with("k_norm") ? Heads::key : Heads::query);
  const Operand weight = call.input(1);
  const auto epsilon = static_cast<float>(call.op.real("norm_epsilon"));
  const Tensor y = call.like(x.tensor);
  if (!backward(call)) {
    kernels::rms_norm(x.tensor, weight.tensor, epsilon, y);
    return {{"output", y, reference::rms_norm(x.matrix, weight.matrix, epsilon)}};
  }
  const Operand grad = call.input(2);
  kernels::rms_norm_backward(x.tensor, weight.tensor, epsilon, grad.tensor, y,
                             call.floats(1, weight.tensor.size()), kernels::Write::overwrite);
  return {{"grad_input", y,
           reference::rms_norm_backward(x.matrix, weight.matrix, epsilon, grad.matrix).x}};
}

Reruns rerun_linear(const Call& call) {
  const Operand x = call.input(0);
  const Operand weight = call.input(1);
  const Operand bias = call.count() > 2 ? call.input(2) : Operand();
  const Tensor y = call.device.allocate(x.tensor.dtype(), x.matrix.rows, weight.matrix.rows);
  kernels::linear(x.tensor, weight.tensor, bias.tensor, y);
  return {{"output", y, reference::linear(x.matrix, weight.matrix, bias.matrix)}};
}

Reruns rerun_linear_backward(const Call& call) {
  const Operand x = call.input(call.count() - 2);
  const Operand weight = call.input(call.count() - 1);
  Matrix joined(x.matrix.rows, 0);
  for (size_t part = 0; part + 2 < call.count(); ++part) {
    const Matrix& values = *call.recorded(part).values;
    if (values.rows != joined.rows)
      throw kernels::KernelError("the gradient has other rows than x");
    joined.columns += values.columns;
  }
  for (int64_t row = 0; row < joined.rows; ++row) {
    for (size_t part = 0; part + 2 < call.count(); ++part) {
      const auto values = call.recorded(part).values->row(row);
      joined.values.insert(joined.values.end(), values.begin(), values.end());
    }
  }
  const Operand grad = call.operand(call.recorded(0).dtype, std::move(joined));
  const Tensor grad_x = call.like(x.tensor);
  kernels::linear_backward_input(grad.tensor, weight.tensor, grad_x);
  return {
      {"grad_input", grad_x, reference::linear_backward(x.matrix, weight.matrix, grad.matrix).x}};
}

Reruns rerun_swiglu(const Call& call) {
  const Operand x = call.input(0);
  if (!backward(call)) {
    const Tensor y = call.device.allocate(x.tensor.dtype(), x.matrix.rows, x.matrix.columns / 2);
    kernels::swiglu(x.tensor, y);
    return {{"output", y, reference::swiglu(x.matrix)}};
  }
  const Operand grad = call.input(1);
  const Tensor grad_x = call.like(x.tensor);
  kernels::swiglu_backward(x.tensor, grad.tensor, grad_x);
  return {{"grad_input", grad_x, reference::swiglu_backward(x.matrix, grad.matrix)}};
}

Reruns rerun_embedding(const Call& call) {
  require_ids(call, *call.recorded(0).values, false);
  const Operand ids = call.input(0);
  const Operand table = call.input(1);
  const int64_t first = call.op.integer("tp_rank") * table.matrix.rows;
  const Tensor y =
      call.device.allocate(table.tensor.dtype(), ids.matrix.rows, table.matrix.columns);
  kernels::embedding(table.tensor, first, ids.tensor, y);
  std::vector<int32_t> rows = integers(ids.matrix);
  for (int32_t& row : rows) row -= static_cast<int32_t>(first);
  return {{"output", y, reference::gather_rows(table.matrix, rows)}};
}

Reruns rerun_loss(const Call& call) {
  require_ids(call, *call.recorded(1).values, true);
  const Operand logits = call.input(0);
  const Operand labels = call.input(1);
  const Operand mask = call.witnessed(2, "loss_mask");
  for (const double weight : mask.matrix.values) {
    if (weight == 0 || weight == 1) continue;
    throw kernels::KernelError(
        fmt::format("the loss mask holds {:g}, and not only 0 and 1", weight));
  }
  const int64_t tokens = logits.matrix.rows;
  const kernels::VocabularyShard shard{0, call.op.integer("vocab_size")};
  const Tensor max = call.floats(tokens, 1);
  const Tensor sums = call.floats(tokens, 2);
  kernels::cross_entropy_local(logits.tensor, labels.tensor, shard, max, sums);
  const Matrix real = columns_of(logits.matrix, 0, shard.vocab_size);
  if (!backward(call)) {
    const Tensor losses = call.floats(tokens, 1);
    kernels::cross_entropy_loss(max, sums, labels.tensor, mask.tensor, losses, call.floats(1, 2));
    Matrix expected(tokens, 1);
    expected.values = reference::cross_entropy(real, integers(labels.matrix), mask.matrix).values;
    return {{"token_losses", losses, std::move(expected), 1}};
  }
  const auto factor = static_cast<float>(call.op.real("factor"));
  const Tensor grad = call.like(logits.tensor);
  kernels::cross_entropy_backward(logits.tensor, labels.tensor, mask.tensor, shard, max, sums,
                                  factor, grad);
  return {
      {"grad_input", grad,
       reference::scale(
           reference::cross_entropy_backward(real, integers(labels.matrix), mask.matrix), factor),
       factor}};
}

std::vector<float> rope_frequencies(const RecordedOperation& op) {
  using Kind = checkpoint::RopeScaling::Kind;
  checkpoint::ModelConfig config;
  config.head_dim = op.integer("kv_channels");
  config.rope_theta = op.real("rotary_base");
  const int64_t original = op.integer("rope_original_max_positions");
  config.rope_scaling = {original > 0 ? Kind::llama3 : Kind::linear, op.real("rope_scaling_factor"),
                         op.real("rope_low_freq_factor"), op.real("rope_high_freq_factor"),
                         original};
  return checkpoint::rope_inverse_frequencies(config);
}

// A rank holds two chunks of each sequence, mirrored about its middle.
std::vector<reference::Token> zigzag_tokens(const kernels::RopeLayout& layout, int64_t rows) {
  std::vector<reference::Token> tokens(rows);
  const auto& offsets = layout.cu_seqlens_padded;
  for (int64_t sequence = 0; sequence + 1 < std::ssize(offsets); ++sequence) {
    const int64_t first = offsets[sequence] / layout.cp_size;
    const int64_t length = offsets[sequence + 1] / layout.cp_size - first;
    const int64_t chunk = length / 2;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t before = i < chunk ? layout.cp_rank : 2 * layout.cp_size - 2 - layout.cp_rank;
      tokens.at(first + i) = {sequence, before * chunk + i};
    }
  }
  return tokens;
}

Reruns rerun_rope(const Call& call) {
  const std::vector<int32_t> offsets = integers(call.witnessed(2, "cu_seqlens_padded").matrix);
  if (offsets.size() < 2) throw kernels::KernelError("cu_seqlens describes no sequence");
  const kernels::RopeLayout layout{offsets, static_cast<int>(call.op.integer("cp")),
                                   static_cast<int>(call.op.integer("cp_rank")),
                                   call.op.integer("kv_channels")};
  const std::vector<float> frequencies = rope_frequencies(call.op);
  const Tensor table = kernels::rope_table(call.device, frequencies, std::max(offsets.back(), 1));
  const auto turn = [&](const std::string& name, const Operand& x) -> Rerun {
    const Tensor y = call.like(x.tensor);
    (backward(call) ? kernels::rope_backward : kernels::rope)(x.tensor, table, layout, y);
    const auto expected = backward(call) ? reference::rope_backward : reference::rope;
    return {
        backward(call) ? "grad_" + name : name, y,
        expected(x.matrix, zigzag_tokens(layout, x.matrix.rows), frequencies, layout.head_size)};
  };
  return {turn("query", heads(call, 0, Heads::query)), turn("key", heads(call, 1, Heads::key))};
}

Reruns rerun_attention(const Call& call) {
  const Operand q = heads(call, 0, Heads::query);
  const Operand k = heads(call, 1, Heads::key);
  const Operand v = heads(call, 2, Heads::value);
  const auto segments = kernels::packed_segments(
      integers(call.witnessed(call.count() - 2, "cu_seqlens").matrix),
      integers(call.witnessed(call.count() - 1, "cu_seqlens_padded").matrix));
  const int64_t size = std::max<int64_t>(1, call.op.integer("kv_channels"));
  const double scale = 1 / std::sqrt(static_cast<double>(size));
  const kernels::AttentionOptions options{segments, size, static_cast<float>(scale),
                                          call.op.backend == "unfused"
                                              ? kernels::AttentionBackend::unfused
                                              : kernels::AttentionBackend::flash};
  const Tensor out = call.like(q.tensor);
  const Tensor lse = call.floats(q.matrix.rows, q.matrix.columns / size);
  kernels::attention(q.tensor, k.tensor, v.tensor, options, out, lse);

  std::vector<reference::Token> tokens(q.matrix.rows);
  for (const kernels::AttentionSegment& segment : segments) {
    for (int64_t i = 0; i < segment.queries; ++i)
      tokens.at(segment.first_query + i) = {segment.first_query, i};
  }
  const reference::Attention problem{tokens, tokens, size, scale};
  if (!backward(call)) {
    return {{"output", out, reference::attention(problem, q.matrix, k.matrix, v.matrix).out}};
  }
  const Operand grad = call.input(4);
  const kernels::AttentionGradients ours{call.like(q.tensor), call.like(k.tensor),
                                         call.like(v.tensor)};
  kernels::attention_backward(q.tensor, k.tensor, v.tensor, out, lse, grad.tensor, options, ours,
                              kernels::Write::overwrite);
  const auto expected =
      reference::attention_backward(problem, q.matrix, k.matrix, v.matrix, grad.matrix);
  // The scores' gradient is a difference of terms of this size, which cancel if values are alike.
  const double terms = scale * norm_of(grad.matrix) * norm_of(v.matrix) /
                       std::sqrt(static_cast<double>(v.tensor.size()));
  const auto least = [&](const Matrix& other) {
    return terms * norm_of(other) / std::sqrt(static_cast<double>(other.values.size()));
  };
  return {{"grad_query", ours.q, expected.q, least(k.matrix)},
          {"grad_key", ours.k, expected.k, least(q.matrix)},
          {"grad_value", ours.v, expected.v}};
}

using Handler = Reruns (*)(const Call&);

// A name stands for its backward operation too.
Handler find_handler(std::string_view name) {
  if (name == "linear_backward") return rerun_linear_backward;
  // It has no output: its result is part of the weight's gradient.
  if (name == "embedding_backward") return nullptr;
  static const std::map<std::string_view, Handler> handlers = {{"add", rerun_add},
                                                               {"rms_norm", rerun_norm},
                                                               {"linear", rerun_linear},
                                                               {"swiglu", rerun_swiglu},
                                                               {"embedding", rerun_embedding},
                                                               {"cross_entropy", rerun_loss},
                                                               {"rope", rerun_rope},
                                                               {"attention", rerun_attention},
                                                               {"route", rerun_router},
                                                               {"permute", rerun_permutation},
                                                               {"unpermute", rerun_combination},
                                                               {"experts", rerun_experts}};
  const auto found = handlers.find(name.substr(0, name.rfind("_backward")));
  return found == handlers.end() ? nullptr : found->second;
}

}  // namespace

std::optional<std::string> obstacle(const RecordedOperation& op) {
  if (find_handler(op.name) == nullptr) {
    return "only the operations of the forward pass and their input gradients can be replayed";
  }
  if (op.name.starts_with("attention") && op.integer("cp") > 1) {
    return "it needs the keys and values of other ranks; train again with --cp 1";
  }
  if (op.name.starts_with("cross_entropy") && op.integer("tp") > 1) {
    return "it needs the logits of other ranks; train again with --tp 1";
  }
  if (op.name == "route_backward" && op.real("moe_aux_loss_coeff") != 0) {
    return "the load-balancing loss needs other ranks' counts; train again with "
           "--moe-aux-loss-coeff 0";
  }
  return std::nullopt;
}

std::vector<Rerun> rerun(kernels::Device& device, const RecordedOperation& op) {
  return find_handler(op.name)({device, op});
}

}  // namespace rankscope::replay
