// Another run's trace, which this run follows so that the two stay comparable.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model/parameter_specs.h"
#include "runtime/options.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::runtime {

// Part of a matrix or a vector, with the global index of each row and column.
struct RecordedShard {
  std::vector<int64_t> rows{0};
  std::vector<int64_t> columns{0};
  std::vector<float> values;
};

class Reference {
 public:
  enum class Use : uint8_t { routing, weights };

  // Opens --route-like or --weights-like. Throws InputError unless the trace is of the same model
  // and batches, and covers the steps.
  Reference(Use use, const Options& options, const ModelConfig& config, Share steps);

  // These two keep one step in memory, and throw InputError where the trace has a gap.

  // The top-k experts of each token; -1 for padding.
  std::vector<int32_t> choices(int64_t step, const std::string& site,
                               const std::vector<int64_t>& keys);
  // A rank's piece of a parameter as the step began.
  std::vector<float> weight(int64_t step, const ParameterSpec& spec);

 private:
  std::vector<float> assemble(int64_t step, const std::string& name,
                              const std::vector<int64_t>& rows, const std::vector<int64_t>& columns,
                              float padding);
  void load(int64_t step);
  [[noreturn]] void fail(const std::string& reason) const;

  Use use_;
  std::string folder_;
  std::shared_ptr<trace::Reader> reader_;  // declared only, which keeps Protobuf out of this header
  int64_t top_k_;
  int64_t loaded_ = -1;
  std::map<std::string, std::vector<RecordedShard>> shards_;
};

}  // namespace rankscope::runtime
