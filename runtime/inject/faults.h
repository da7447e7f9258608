// One rank's planted faults. The operation path asks at each point where a real bug could strike.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "kernels/core/device.h"
#include "runtime/data/loader.h"
#include "runtime/inject/injection.h"
#include "runtime/parallel/placement.h"

namespace rankscope::runtime {

// Where sequences begin, as the kernels are told: cu_seqlens and cu_seqlens_padded.
struct Boundaries {
  std::vector<int32_t> real;
  std::vector<int32_t> padded;
};

class Faults {
 public:
  Faults(std::vector<Injection> injections, int rank, bool poison);

  [[nodiscard]] bool any() const { return !injections_.empty(); }
  [[nodiscard]] bool planted(Fault fault, const RankscopeWhere& where) const;
  // For a fault that acts on a site's work from somewhere else.
  [[nodiscard]] bool planted(Fault fault, int64_t step, Phase phase, const char* site) const;
  // The value=V of each such fault.
  [[nodiscard]] std::vector<double> values(Fault fault, int64_t step, Phase phase,
                                           const char* site) const;
  // Their product; 1 if there is none.
  [[nodiscard]] double factor(Fault fault, int64_t step, Phase phase, const char* site) const;
  // For a fault that sets a counter back to 0: the step as that counter has it.
  [[nodiscard]] int64_t counted_step(Fault fault, int64_t step, Phase phase,
                                     const char* site) const;

  // May throw, sleep, or never return. Each fault fires once in a microbatch's pass.
  void on_operation(const RankscopeWhere& where, kernels::Device& device);

  void on_input(const RankscopeWhere& where, std::string_view name, const kernels::Tensor& tensor,
                const Placement& placement) const;
  void on_output(const RankscopeWhere& where, std::string_view name, const kernels::Tensor& tensor,
                 const Placement& placement);
  void on_boundaries(const RankscopeWhere& where, const Microbatch& batch,
                     Boundaries& boundaries) const;

  // The faults in values that were aimed at this rank alone and have not changed a bit.
  [[nodiscard]] std::vector<Injection> without_effect(int world_size) const;

 private:
  [[nodiscard]] bool fires(const Injection& injection, const RankscopeWhere& where) const;

  std::vector<Injection> injections_;
  // For each injection: step, microbatch and pass.
  std::vector<std::optional<std::tuple<int64_t, int32_t, uint32_t>>> last_fired_;
  std::vector<bool> ineffective_;
  std::vector<kernels::Tensor> leaked_;
  int rank_;
  std::byte fresh_;
};

struct DataSources {
  DataLoader& own;
  // What this rank would read at DP rank 0. Needed by the fault same-data only.
  DataLoader* first_replica = nullptr;
  int64_t samples_after_first_replica = 0;
  int64_t vocab_size = 0;
};

// The step whose samples are read in `step`.
int64_t data_step(const Faults& faults, int64_t step);

// The microbatch as a loader with the planted faults would deliver it; without any, as it is.
Microbatch load_microbatch(const Faults& faults, const DataSources& sources, int64_t step,
                           int64_t index);

}  // namespace rankscope::runtime
