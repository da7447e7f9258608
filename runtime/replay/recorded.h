// The trainer's operations as a trace holds them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/dtype.h"
#include "kernels/reference/matrix.h"

namespace rankscope::replay {

using kernels::reference::Matrix;

struct RecordedTensor {
  std::string site;
  std::string name;
  kernels::DType dtype = kernels::DType::f32;
  // The global index of each row and column; negative for padding.
  std::vector<int64_t> rows{0};
  std::vector<int64_t> columns{0};
  std::optional<Matrix> values;

  // Of the fingerprint, without padding.
  struct Summary {
    uint64_t non_finite = 0;
    double norm = 0;
  };
  std::optional<Summary> summary;
};

struct RecordedOperation {
  std::string name;
  std::string site;
  std::string phase;
  int64_t rank = 0;
  int64_t step = 0;
  int64_t microbatch = 0;
  uint64_t unix_ns = 0;
  uint32_t recompute_pass = 0;
  uint64_t reduction_length = 0;
  // The header's numbers and the operation's own. A coordinate has `_rank` after its name.
  std::map<std::string, double> numbers;
  std::string backend;  // if it chose one
  bool captured = false;
  bool unfinished = false;  // it failed, or its process died in it
  std::string launch_error;
  // Absent unless the trace has the values of all.
  std::optional<std::vector<RecordedTensor>> inputs;
  // Its outputs, and the inputs that it recorded again as it read them.
  std::map<std::string, RecordedTensor> inside;

  // If it spans a group: itself on each member, in the group's order. Empty unless the trace has
  // the inputs of all of them.
  std::vector<RecordedOperation> members;

  // The group whose ranks' inputs its result depends on; empty if it needs only its own.
  [[nodiscard]] std::string group() const;
  // 0 if there is no such number.
  [[nodiscard]] double real(const std::string& key) const;
  [[nodiscard]] int64_t integer(const std::string& key) const;
};

struct Selection {
  std::string site;
  std::string phase;
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
};

// Visits each rank's selected operations in order, holding one step of one rank in memory, and
// its peers' part in the operations that span a group. A visit that returns false skips the rest of
// its rank. Throws InputError unless rankscope-train recorded the trace. Returns what was damaged
// in it.
std::vector<std::string> visit_operations(
    const std::filesystem::path& folder, const Selection& selection,
    const std::function<bool(const RecordedOperation&)>& visit);

}  // namespace rankscope::replay
