// The names that mean something to the reader. Each is declared here and nowhere else in C++.
#pragma once

namespace rankscope::trace {

// `Tensor.name`.
namespace tensor_names {
// At an operation's boundary. Where there are several, a suffix tells them apart.
inline constexpr char input[] = "input";
inline constexpr char output[] = "output";
inline constexpr char grad_input[] = "grad_input";
inline constexpr char grad_output[] = "grad_output";
// The term that one module adds to its input's gradient, where other users add to it too.
inline constexpr char own_grad_input[] = "own_grad_input";
inline constexpr char grad_query[] = "grad_query";
inline constexpr char grad_key[] = "grad_key";
inline constexpr char grad_value[] = "grad_value";
inline constexpr char weight[] = "weight";
inline constexpr char bias[] = "bias";
inline constexpr char grad_norm[] = "grad_norm";
// After a weight's name: its gradient, and the optimizer's update.
inline constexpr char gradient_suffix[] = ".grad";
inline constexpr char update_suffix[] = ".update";
// After a weight's name and a dot: the optimizer's state for it, and its more precise copy.
inline constexpr char first_moment[] = "exp_avg";
inline constexpr char second_moment[] = "exp_avg_sq";
inline constexpr char momentum_buffer[] = "momentum_buffer";
inline constexpr char master[] = "master";
// After the name of a mask of terms to add: the same mask as booleans.
inline constexpr char booleans_suffix[] = ".booleans";
// A tensor that only moved is NAME:SUFFIX, after its source.
inline constexpr char moved_separator[] = ":";
// The batch, with a value for each token.
inline constexpr char tokens[] = "tokens";
inline constexpr char labels[] = "labels";
inline constexpr char positions[] = "positions";
inline constexpr char loss_mask[] = "loss_mask";
inline constexpr char attention_mask[] = "attention_mask";
inline constexpr char token_losses[] = "token_losses";
// Each sample's mean of those, with row projections.
inline constexpr char sample_losses[] = "sample_losses";
// Offsets of the packed sequences, without and with their padding.
inline constexpr char cu_seqlens[] = "cu_seqlens";
inline constexpr char cu_seqlens_padded[] = "cu_seqlens_padded";
// Rows of sample, first position, length, sequence of the dataset, and offset in it.
inline constexpr char documents[] = "documents";
// A router's experts for each token, and by how much the last one beat the next.
inline constexpr char choices[] = "choices";
inline constexpr char margin[] = "margin";
// Where `choices` were taken from another run: those that the router would have made.
inline constexpr char own_choices[] = "own_choices";
// Prefixes: a copy of an operation's input for replay, and a tensor of an evaluation pass.
inline constexpr char captured[] = "captured.";
inline constexpr char evaluation[] = "eval.";
}  // namespace tensor_names

// `Metric.name`.
namespace metric_names {
inline constexpr char loss[] = "loss";
inline constexpr char grad_norm[] = "grad_norm";
inline constexpr char lr[] = "lr";
inline constexpr char tokens[] = "tokens";
inline constexpr char seconds[] = "seconds";
inline constexpr char counted_tokens[] = "counted_tokens";
inline constexpr char live_bytes[] = "live_bytes";
inline constexpr char peak_bytes[] = "peak_bytes";
// The process's own resident memory.
inline constexpr char host_bytes[] = "host_bytes";
inline constexpr char loss_scale[] = "loss_scale";
// The norm to which gradients are clipped.
inline constexpr char max_grad_norm[] = "max_grad_norm";
// A 32-bit hash of the random generators as the step begins.
inline constexpr char random_state[] = "random_state";
// 1 if a loss scaler left out the step's update.
inline constexpr char skipped[] = "skipped";
// Within a PyTorch operator: 1 if an input that has no record held NaN, or negative infinity.
inline constexpr char given_nan[] = "given_nan";
inline constexpr char given_mask[] = "given_mask";
}  // namespace metric_names

// Keys of `ScopeBegin.attributes`.
namespace scope_keys {
inline constexpr char counted_tokens[] = "counted_tokens";
// Of a PyTorch operator: the line that called it, and 1 if a scalar argument was NaN.
inline constexpr char source[] = "source";
inline constexpr char given_nan[] = "given_nan";
// Of the operation that updates a weight. Other settings keep the optimizer's own names.
inline constexpr char lr[] = "lr";
inline constexpr char beta1[] = "beta1";
inline constexpr char beta2[] = "beta2";
inline constexpr char epsilon[] = "epsilon";
inline constexpr char weight_decay[] = "weight_decay";
// How many updates the state has seen, with this one.
inline constexpr char update_number[] = "update_number";
// The optimizer multiplies the recorded gradient by this.
inline constexpr char grad_factor[] = "grad_factor";
// The optimizer's class, or `no_optimizer` for a weight that none holds.
inline constexpr char optimizer[] = "optimizer";
inline constexpr char no_optimizer[] = "none";
// The weight's other names, as SITE.NAME with commas.
inline constexpr char tied[] = "tied";
}  // namespace scope_keys

// Keys of `Header.config`.
namespace config_keys {
inline constexpr char first_step[] = "first_step";
inline constexpr char train_iters[] = "train_iters";
// Also in the evidence of a failed `index_range_rule`.
inline constexpr char vocab_size[] = "vocab_size";
}  // namespace config_keys

// Sizes in `Header.layout`, keys of `Header.coordinates`, and names of groups.
namespace dimensions {
inline constexpr char tp[] = "tp";
inline constexpr char cp[] = "cp";
inline constexpr char dp[] = "dp";
inline constexpr char pp[] = "pp";
inline constexpr char ep[] = "ep";
// Only in the layout: 1 with sequence parallelism.
inline constexpr char sp[] = "sp";
}  // namespace dimensions

// Other keys of `Header.layout`.
namespace layout_keys {
// 1 if a rerun gives the same bits.
inline constexpr char deterministic[] = "deterministic";
// Each with the value by which a writer leaves something to the reader.
inline constexpr char sample_order[] = "sample_order";
inline constexpr char local[] = "local";
inline constexpr char placements[] = "placements";
inline constexpr char assumed[] = "assumed";
inline constexpr char gradient_scale[] = "gradient_scale";
inline constexpr char open[] = "open";
// The options that changed the job. The last two hold the reference's path, and the others 1.
inline constexpr char nudge[] = "nudge";
inline constexpr char no_dropout[] = "no_dropout";
inline constexpr char weights_like[] = "weights_like";
inline constexpr char route_like[] = "route_like";
// The site of the first dropout that drew random numbers.
inline constexpr char dropout[] = "dropout";
}  // namespace layout_keys

// The group whose members send tokens to this rank's experts.
inline constexpr char expert_sources_group[] = "expert_sources";
// The site of what a job does outside its modules.
inline constexpr char script_site[] = "script";
// `FailedCheck.rule` for a token id or label outside the vocabulary.
inline constexpr char index_range_rule[] = "index-range";
// `FailedCheck.rule` for a GPU that has failed for good. Its place is only where that was noticed.
inline constexpr char device_fault_rule[] = "device-fault";
// The name of a region in which the job waits for its next batch.
inline constexpr char data_loading_scope[] = "data loading";

}  // namespace rankscope::trace
