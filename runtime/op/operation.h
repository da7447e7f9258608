// The one path of every operation. While an Operation lives, each kernel's launch is planned,
// checked and recorded under it. Its results leave through output(), where faults are planted and
// fingerprints taken.
#pragma once

#include <exception>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/op/context.h"

namespace rankscope::runtime {

struct OutputTraits {
  // By default an activation, or in the backward pass its gradient.
  std::optional<int32_t> role;
  bool row_projections = false;
  // It describes the site's result without being it, so a fault planted at the site spares it.
  bool by_product = false;
  // Where it belongs, if not at the operation's site.
  const char* site = nullptr;
};

struct Candidate {
  std::string name;
  std::vector<std::string> refusals;
};

struct Preference {
  std::string requested;  // empty to leave the choice open
  bool may_fall_back = false;
};

struct OperationKind {
  // Implicit, since most operations need only their name.
  OperationKind(const char* its_name, int32_t its_class = RANKSCOPE_CLASS_OTHER)
      : name(its_name), operation_class(its_class) {}

  const char* name;
  int32_t operation_class;
};

class Operation {
 public:
  // `inputs` is all that it reads; undefined values without a record are skipped.
  // `reduction_length` is the most terms that it sums into one element.
  Operation(Context& context, const char* site, OperationKind kind, Values inputs,
            int64_t reduction_length = 0, std::span<const RankscopeAttribute> attributes = {});
  ~Operation();

  // `name` must outlive the value.
  Value output(const char* name, Tensor data, Placement placement, const OutputTraits& traits = {});

  // Records an input again as this operation reads it, which shows where it was last intact.
  void record_input(const Value& input) const;

  // Returns the index of the requested candidate, or if the preference allows, of the first usable
  // one. Throws TrainingFailure if there is none.
  size_t choose(const char* subject, const Preference& preference,
                std::span<const Candidate> candidates,
                std::span<const RankscopeAttribute> facts) const;

  // Reports a broken contract, and throws TrainingFailure.
  [[noreturn]] void fail_check(const char* rule, const char* tensor, const std::string& message,
                               std::span<const RankscopeAttribute> evidence) const;

 private:
  void capture_inputs();
  void require_written(const Value& output) const;

  Context& context_;
  Values inputs_;
  ScopeGuard place_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace rankscope::runtime
