// Another run's trace, which this run follows so that the two stay comparable.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model/parameter_specs.h"
#include "runtime/options.h"

namespace rankscope::runtime {

class Reference {
 public:
  enum class Use : uint8_t { routing, weights };

  // Opens --route-like or --weights-like. Throws InputError unless the trace is of the same model
  // and batches, and covers the steps.
  Reference(Use use, const Options& options, const ModelConfig& config, Share steps);
  Reference(Reference&&) noexcept;
  Reference& operator=(Reference&&) noexcept;
  ~Reference();

  // These two keep one step in memory, and throw InputError where the trace has a gap.

  // The top-k experts of each token; -1 for padding.
  std::vector<int32_t> choices(int64_t step, const std::string& site,
                               const std::vector<int64_t>& keys);
  // A rank's piece of a parameter as the step began.
  std::vector<float> weight(int64_t step, const ParameterSpec& spec);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace rankscope::runtime
