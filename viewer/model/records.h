// Small questions about single records.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/trace/trace.pb.h"
#include "viewer/findings/report.h"

namespace rankscope::analysis {

using trace::Record;
using Attributes = google::protobuf::RepeatedPtrField<trace::Attribute>;

// Names a tensor within a step, in any layout.
struct TensorKey {
  Phase phase = Phase::none;
  std::string site;
  std::string name;
  uint32_t call = 0;
  uint32_t recompute_pass = 0;
  trace::Reduction reduction = trace::REDUCTION_NONE;

  static TensorKey of(const Record& record);
  auto operator<=>(const TensorKey&) const = default;
};

Value value_of(const trace::Attribute& attribute);
Evidence evidence_of(const Attributes& attributes);
std::optional<Value> find_value(const Attributes& attributes, std::string_view key);
std::optional<int64_t> find_integer(const Attributes& attributes, std::string_view key);

Phase phase_of(const Record& record);
Place place_of(const Record& record);

// The ids of the tensors that a scope or a collective reads.
const google::protobuf::RepeatedField<uint64_t>& inputs_of(const Record& record);

// A scope that computes tensors, or a collective.
bool is_operation(const Record& record);

// A copy of an operation's input, saved for replay. It is no result of the run.
bool is_capture(const Record& record);

// Leaves out padding, and infinities that the writer marked as intended.
uint64_t count_non_finite(const trace::Tensor& tensor);

// The largest finite magnitude.
double peak_of(const trace::Fingerprint& fingerprint);
// Every finite element is 0 or 1.
bool is_binary(const trace::Fingerprint& print);

// With the choice left open, the first candidate is the preferred one.
bool fell_back(const trace::Decision& decision);

std::string_view name_of(trace::DType dtype);
std::string_view name_of(trace::CollectiveKind kind);
std::string_view name_of(trace::Level level);

// The gap between 1 and the next value; 0 for integers.
double epsilon_of(trace::DType dtype);
double largest_of(trace::DType dtype);

// "all-reduce 12 of group tp (4,096 fp32 elements)".
std::string describe(const trace::Collective& collective);

// `layers.*.attn` for `layers.3.attn`: the sites that run the same code.
std::string site_family(std::string_view site);

}  // namespace rankscope::analysis
