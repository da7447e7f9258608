#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/model/parameter_specs.h"
#include "runtime/op/context.h"

namespace rankscope::runtime {

// Fills `out` with a part's values, row by row.
using PartReader = std::function<void(const ParameterPart& part, std::span<float> out)>;

// A rank's piece, row by row, with zeros as padding.
std::vector<float> read_piece(const ParameterSpec& spec, const PartReader& read);

// Each value depends on the seed, the tensor's name and its global coordinates only.
std::vector<float> random_piece(const ParameterSpec& spec, uint64_t seed);

// What the model needs of a parameter. The optimizer keeps the rest.
class Parameter {
 public:
  Parameter(ParameterSpec spec, Context& context);

  [[nodiscard]] const ParameterSpec& spec() const { return spec_; }

  // In the run's dtype.
  [[nodiscard]] const Value& weight() const { return weight_; }
  void set_record(RankscopeId id) { weight_.id = id; }

  // In fp32, summed over this step's microbatches.
  [[nodiscard]] const Tensor& gradient() const { return gradient_; }

  // Announces one more term of the gradient, computed from `sources` by summing over `rows`.
  // Returns how to write it.
  kernels::Write add_term(const Values& sources, int64_t rows);

  // This step's terms are added to the last step's gradient, which the buffer still holds.
  void keep_gradient(const Value& last) { terms_.sources.push_back(last.reference()); }

  struct Terms {
    Values sources;
    int64_t rows = 0;
  };
  // Ends this step's accumulation.
  Terms take_terms();

 private:
  const Context& context_;
  ParameterSpec spec_;
  Value weight_;
  Tensor gradient_;
  Terms terms_;
};

class Parameters {
 public:
  Parameters(std::vector<ParameterSpec> specs, Context& context);

  // Null if this rank has no such parameter.
  [[nodiscard]] Parameter* find(std::string_view site, std::string_view name);
  [[nodiscard]] Parameter& at(std::string_view site, std::string_view name = "weight");

  [[nodiscard]] auto begin() { return all_.begin(); }
  [[nodiscard]] auto end() { return all_.end(); }

 private:
  // Values point into the specs, so parameters must not move.
  std::deque<Parameter> all_;
};

}  // namespace rankscope::runtime
