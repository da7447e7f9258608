// What the inspector's questions are asked about, and how much an answer may cost.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "viewer/findings/report.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::inspect {

struct Source {
  std::shared_ptr<const trace::Reader> reader;
  uint32_t attempt = 0;
};

// Two runs, or with `ranks` two ranks of `a`.
struct Pair {
  Source a;
  Source b;
  std::optional<std::pair<int64_t, int64_t>> ranks;
  bool exact = false;
  // Steps have the numbers of b. Adding this gives a's, where one run resumed the other.
  int64_t shift = 0;
};

struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("cancelled") {}
};

struct Effort {
  // Of records to decode. An answer that would need more covers fewer ranks or steps, and says so.
  uint64_t bytes = uint64_t{96} << 20;
  const std::atomic<bool>* cancelled = nullptr;
  std::atomic<float>* progress = nullptr;

  void check() const {
    if (cancelled != nullptr && *cancelled) throw Cancelled();
  }
  void report(size_t done, size_t total) const {
    check();
    if (progress != nullptr) *progress = static_cast<float>(done) / static_cast<float>(total);
  }
};

// `analysis::TensorKey` without Protobuf, which the window does not include.
struct TensorName {
  analysis::Phase phase = analysis::Phase::none;
  std::string site;
  std::string name;
  uint32_t call = 0;
  uint32_t recompute_pass = 0;
  int reduction = 0;

  // "layers.0.mlp.fc2 output (unreduced)".
  [[nodiscard]] std::string title() const;
  [[nodiscard]] bool is_at(const analysis::Place& place) const;
  auto operator<=>(const TensorName&) const = default;
};

// Titles for a narrow list: without what precedes `layers.3` if that is the same for all layers, as
// `model.` is in most PyTorch jobs.
std::vector<std::string> short_titles(const std::vector<TensorName>& tensors);

// A tensor in one step, seen from one rank's piece of it.
struct Query {
  TensorName tensor;
  int64_t step = 0;
  std::optional<int64_t> rank;
  std::optional<int64_t> microbatch;
};

}  // namespace rankscope::inspect
