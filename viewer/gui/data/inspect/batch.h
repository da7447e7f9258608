// One microbatch on one strip: its sequences, padding, loss mask and context-parallel split.
#pragma once

#include <string_view>
#include <vector>

#include "viewer/gui/data/inspect/source.h"

namespace rankscope::inspect {

enum class Ink {
  series,   // one of several alike, told apart by `Span::series`
  counted,  // in the loss
  ignored,
  unknown,
  padding,
  wrong,  // never hidden, however narrow
};

// Slots `begin` up to `end` of the strip.
struct Span {
  size_t begin = 0;
  size_t end = 0;
  Ink ink = Ink::series;
  int64_t series = 0;
  std::string text;
  std::optional<int64_t> rank;  // that it belongs to
};

struct Lane {
  std::string name;
  std::string summary;  // "12 of 128 tokens count"
  std::vector<Span> spans;
};

// A token, or one of padding.
struct Slot {
  int64_t key = -1;  // negative for padding that has none
  int64_t rank = 0;
  bool padding = false;
  std::optional<int64_t> id;
  std::optional<int64_t> label;
  std::optional<int64_t> position;
  std::optional<double> mask;
  std::optional<bool> counts;  // in the loss

  // A few lines.
  [[nodiscard]] std::string describe() const;
};

struct BatchStrip {
  std::string problem;
  std::string caption;
  analysis::Ranks absent;  // members of the group whose shares are not in the trace
  int64_t microbatch = 0;
  std::vector<int64_t> microbatches;  // those of the step
  // As before the split, with each sequence's padding after it.
  std::vector<Slot> slots;
  std::vector<Lane> lanes;
};

// Tensors of this name are drawn on the strip.
bool describes_batch(std::string_view name);

// Of the rank's context-parallel group, or of the nearest that recorded its batch.
BatchStrip load_batch(const Source& source, int64_t step, std::optional<int64_t> rank,
                      std::optional<int64_t> microbatch, const Effort& effort);

}  // namespace rankscope::inspect
