#include <algorithm>

#include "formats/checkpoint/model_config.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/rope.h"
#include "kernels/reference/attention.h"
#include "runtime/replay/call.h"

namespace rankscope::replay {
namespace {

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

// Where a rank's rows lie in the microbatch before its CP split.
std::vector<int32_t> whole_rows(const OperationCall& call, const std::vector<int32_t>& offsets) {
  const kernels::RopeLayout layout{offsets, static_cast<int>(call.op.integer("cp")),
                                   static_cast<int>(call.op.integer("cp_rank"))};
  const int64_t count = call.recorded(0).values->rows;
  if (offsets.empty() || offsets.front() != 0 || !std::ranges::is_sorted(offsets) ||
      offsets.back() != count * layout.cp_size) {
    throw kernels::KernelError("cu_seqlens does not describe the rows of the CP group");
  }
  std::vector<int32_t> rows;
  for (const reference::Token& token : zigzag_tokens(layout, count))
    rows.push_back(static_cast<int32_t>(offsets[token.sequence] + token.position));
  return rows;
}

// An input of all CP ranks, in the order of the tokens.
template <typename Read>
Operand joined(const OperationCall& call, const std::vector<int32_t>& offsets, const Read& read) {
  Operand own = read(call);
  if (call.op.members.empty()) return own;
  Matrix whole(own.matrix.rows * std::ssize(call.op.members), own.matrix.columns);
  for (const OperationCall& member : call.members()) {
    const Matrix part = read(member).matrix;
    if (part.rows != own.matrix.rows || part.columns != whole.columns)
      throw kernels::KernelError("the CP ranks' inputs differ in shape");
    whole = reference::add(
        whole, reference::gather_rows_backward(part, whole_rows(member, offsets), whole.rows));
  }
  return call.operand(own.tensor.dtype(), std::move(whole));
}

Reruns attend(const OperationCall& call, const std::vector<int32_t>& offsets) {
  const auto whole_heads = [&](size_t index, Heads which) {
    return joined(call, offsets,
                  [&](const OperationCall& each) { return heads(each, index, which); });
  };
  const Operand q = whole_heads(0, Heads::query);
  const Operand k = whole_heads(1, Heads::key);
  const Operand v = whole_heads(2, Heads::value);
  const auto segments = kernels::packed_segments(
      integers(call.as_read(call.count() - 2, names::cu_seqlens).matrix), offsets);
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
  if (!call.backward()) {
    return call.result(out, reference::attention(problem, q.matrix, k.matrix, v.matrix).out);
  }
  const Operand grad =
      joined(call, offsets, [](const OperationCall& each) { return each.input(4); });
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
  return {{names::grad_query, ours.q, expected.q, least(k.matrix)},
          {names::grad_key, ours.k, expected.k, least(q.matrix)},
          {names::grad_value, ours.v, expected.v}};
}

}  // namespace

// The trace has the three side by side, as the projection wrote them. A capture has them apart.
Operand heads(const OperationCall& call, size_t index, Heads which) {
  const RecordedTensor& input = call.recorded(index);
  if (input.name != names::output || !input.site.ends_with(".qkv")) return call.input(index);
  const int64_t groups = call.op.integer("num_query_groups");
  const int64_t width = input.values->columns;
  const int64_t keys =
      width * groups / std::max<int64_t>(1, call.op.integer("num_attention_heads") + 2 * groups);
  const int64_t queries = width - 2 * keys;
  const int64_t first = which == Heads::query ? 0 : queries + (which == Heads::key ? 0 : keys);
  return call.operand(input.dtype,
                      columns_of(*input.values, first, which == Heads::query ? queries : keys));
}

Reruns rerun_rope(const OperationCall& call) {
  const std::vector<int32_t> offsets = integers(call.as_read(2, names::cu_seqlens_padded).matrix);
  if (offsets.size() < 2) throw kernels::KernelError("cu_seqlens describes no sequence");
  const kernels::RopeLayout layout{offsets, static_cast<int>(call.op.integer("cp")),
                                   static_cast<int>(call.op.integer("cp_rank")),
                                   call.op.integer("kv_channels")};
  const std::vector<float> frequencies = rope_frequencies(call.op);
  const Tensor table = kernels::rope_table(call.device, frequencies, std::max(offsets.back(), 1));
  const auto turn = [&](const std::string& name, const Operand& x) -> Rerun {
    const Tensor y = call.like(x.tensor);
    (call.backward() ? kernels::rope_backward : kernels::rope)(x.tensor, table, layout, y);
    const auto expected = call.backward() ? reference::rope_backward : reference::rope;
    return {
        call.backward() ? "grad_" + name : name, y,
        expected(x.matrix, zigzag_tokens(layout, x.matrix.rows), frequencies, layout.head_size)};
  };
  return {turn("query", heads(call, 0, Heads::query)), turn("key", heads(call, 1, Heads::key))};
}

Reruns rerun_attention(const OperationCall& call) {
  const auto offsets = integers(call.as_read(call.count() - 1, names::cu_seqlens_padded).matrix);
  Reruns reruns = attend(call, offsets);
  if (call.op.members.empty()) return reruns;
  const std::vector<int32_t> rows = whole_rows(call, offsets);
  for (Rerun& each : reruns) {
    const Tensor own =
        call.device.allocate(each.kernel.dtype(), std::ssize(rows), each.kernel.columns());
    kernels::gather_rows(each.kernel, kernels::from_ints(call.device, rows), own);
    each.kernel = own;
    each.reference = reference::gather_rows(each.reference, rows);
  }
  return reruns;
}

}  // namespace rankscope::replay
