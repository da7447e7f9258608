// The faults that --inject knows, and what each needs in order to have any effect.
#pragma once

#include <optional>
#include <string_view>

#include "runtime/inject/injection.h"

namespace rankscope::runtime {

struct FaultRequest {
  const Injection& injection;
  const Site& site;
  const InjectionTargets& run;
};

struct FaultKind {
  std::string_view name;
  Fault fault;
  // Returns what the fault needs and the run lacks, or null.
  const char* (*unmet_need)(const FaultRequest&) = nullptr;
  // If it makes sense at one site or in one phase only: how the site's name ends, and the phase.
  std::string_view site;
  std::optional<Phase> phase;
  // What value=V means, if it takes one, and its default, if it has one.
  std::string_view value;
  std::optional<double> default_value;
};

// Throws InputError.
const FaultKind& find_fault_kind(std::string_view name);

}  // namespace rankscope::runtime
