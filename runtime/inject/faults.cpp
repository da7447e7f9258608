#include "runtime/inject/faults.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <functional>
#include <numeric>
#include <thread>
#include <utility>

#include "formats/trace/conventions.h"
#include "runtime/inject/corrupt.h"

namespace rankscope::runtime {
namespace {

// A real fault, so that the signal has an address and no sender.
[[gnu::no_sanitize("undefined")]] void write_to_nowhere() {
  volatile int* volatile nowhere = nullptr;
  *nowhere = 1;
}

bool acts_on_outputs(const Injection& injection) {
  const bool in_the_mask = injection.fault == Fault::garbage && injection.site == "loss" &&
                           injection.phase == Phase::forward;
  return injection.fault <= Fault::unwritten && !in_the_mask;
}

// Growth is a scale that depends on the step.
Injection at_step(Injection injection, int64_t step) {
  if (injection.fault != Fault::grow) return injection;
  injection.fault = Fault::scale;
  injection.value = std::pow(injection.value, static_cast<double>(step - injection.first_step()));
  return injection;
}

// Starts a sequence at each position 0, which only the shard with the first tokens has.
Boundaries boundaries_from_positions(const Microbatch& batch) {
  // Attention cuts each sequence into this many chunks, and refuses what it cannot cut.
  const int32_t chunks = 2 * batch.split.cp;
  const auto rows = static_cast<int32_t>(batch.rows());
  std::vector<int32_t> offsets;
  for (int32_t row = 0; row <= rows; ++row) {
    if (row == rows || batch.positions[row] == 0) offsets.push_back(row / chunks * chunks);
  }
  return {offsets, offsets};
}

}  // namespace

Faults::Faults(std::vector<Injection> injections, int rank, bool poison)
    : injections_(std::move(injections)),
      last_fired_(injections_.size()),
      rank_(rank),
      fresh_(poison ? std::byte{0xff} : std::byte{0}) {
  for (const Injection& each : injections_) ineffective_.push_back(acts_on_outputs(each));
}

bool Faults::fires(const Injection& injection, const RankscopeWhere& where) const {
  return where.site != nullptr &&
         injection.fires(rank_, where.step, static_cast<Phase>(where.phase), where.site,
                         where.recompute_pass);
}

bool Faults::planted(Fault fault, const RankscopeWhere& where) const {
  return std::ranges::any_of(injections_, [&](const Injection& injection) {
    return injection.fault == fault && fires(injection, where);
  });
}

bool Faults::planted(Fault fault, int64_t step, Phase phase, const char* site) const {
  return planted(fault, {.phase = static_cast<int32_t>(phase), .step = step, .site = site});
}

std::vector<double> Faults::values(Fault fault, int64_t step, Phase phase, const char* site) const {
  std::vector<double> result;
  for (const Injection& each : injections_) {
    if (each.fault == fault && each.fires(rank_, step, phase, site)) result.push_back(each.value);
  }
  return result;
}

double Faults::factor(Fault fault, int64_t step, Phase phase, const char* site) const {
  const std::vector<double> factors = values(fault, step, phase, site);
  return std::accumulate(factors.begin(), factors.end(), 1.0, std::multiplies());
}

int64_t Faults::counted_step(Fault fault, int64_t step, Phase phase, const char* site) const {
  int64_t origin = 0;
  for (const Injection& each : injections_) {
    if (each.fault == fault && each.fires(rank_, step, phase, site))
      origin = std::max(origin, each.first_step());
  }
  return step - origin;
}

void Faults::on_operation(const RankscopeWhere& where, kernels::Device& device) {
  if (where.microbatch < 0 && where.phase != RANKSCOPE_PHASE_OPTIMIZER) return;
  const std::tuple now(where.step, where.microbatch, where.recompute_pass);
  for (size_t i = 0; i < injections_.size(); ++i) {
    const Injection& injection = injections_[i];
    if (!fires(injection, where) || std::exchange(last_fired_[i], now) == now) continue;
    switch (injection.fault) {
      case Fault::segv:
        write_to_nowhere();
        break;
      case Fault::kill:
        std::raise(SIGKILL);
        break;
      case Fault::hang:
        while (true) pause();
      case Fault::delay:
        std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(injection.value));
        break;
      case Fault::oom:
        // More than a process can address.
        leaked_.push_back(device.allocate(kernels::DType::u8, int64_t{1} << 28, int64_t{1} << 29));
        break;
      case Fault::leak:
        leaked_.push_back(
            device.allocate(kernels::DType::u8, static_cast<int64_t>(injection.value * 0x1p20), 1));
        break;
      default:
        break;
    }
  }
}

void Faults::on_input(const RankscopeWhere& where, std::string_view name,
                      const kernels::Tensor& tensor, const Placement& placement) const {
  if (name == trace::tensor_names::loss_mask && planted(Fault::garbage, where)) {
    corrupt({.fault = Fault::garbage}, tensor, placement, fresh_);
  }
}

void Faults::on_output(const RankscopeWhere& where, std::string_view name,
                       const kernels::Tensor& tensor, const Placement& placement) {
  for (size_t i = 0; i < injections_.size(); ++i) {
    const Injection& injection = injections_[i];
    if (!acts_on_outputs(injection) || !fires(injection, where)) continue;
    const bool swaps_tokens = injection.fault == Fault::swap_rows && injection.phase == Phase::data;
    if (swaps_tokens ? name != trace::tensor_names::tokens : kernels::is_integer(tensor.dtype()))
      continue;
    const auto before = kernels::download<std::byte>(tensor);
    corrupt(at_step(injection, where.step), tensor, placement, fresh_);
    if (kernels::download<std::byte>(tensor) != before) ineffective_[i] = false;
  }
}

std::vector<Injection> Faults::without_effect(int world_size) const {
  std::vector<Injection> result;
  for (size_t i = 0; i < injections_.size(); ++i) {
    if (ineffective_[i] && (world_size == 1 || injections_[i].rank == rank_))
      result.push_back(injections_[i]);
  }
  return result;
}

void Faults::on_boundaries(const RankscopeWhere& where, const Microbatch& batch,
                           Boundaries& boundaries) const {
  if (planted(Fault::local_boundaries, where)) boundaries = boundaries_from_positions(batch);
  if (planted(Fault::merge_sequences, where)) {
    boundaries = {{0, boundaries.real.back()}, {0, boundaries.padded.back()}};
  }
}

}  // namespace rankscope::runtime
