#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "formats/trace/conventions.h"
#include "viewer/gui/data/inspect/batch.h"
#include "viewer/model/records.h"
#include "viewer/model/whole_values.h"

namespace rankscope::inspect {

inline constexpr uint64_t most_slots = uint64_t{1} << 21;

// Under the trainer's name, where a model's keyword is another.
inline std::string_view plain_name(std::string_view name) {
  if (name == "input_ids") return trace::tensor_names::tokens;
  return name == "position_ids" ? trace::tensor_names::positions : name;
}

// What one rank recorded of one microbatch.
struct BatchShare {
  const analysis::RankStep* rank_step = nullptr;
  int64_t microbatch = 0;

  [[nodiscard]] std::vector<analysis::Event> all(std::string_view name) const {
    std::vector<analysis::Event> found;
    for (const trace::Record& record : rank_step->records()) {
      if (record.has_tensor() && record.microbatch() == microbatch &&
          plain_name(record.tensor().name()) == name) {
        found.push_back({rank_step, &record});
      }
    }
    return found;
  }

  // Of the first tensor of that name that has `count` values.
  [[nodiscard]] std::vector<double> values(std::string_view name, size_t count) const {
    for (const analysis::Event& event : all(name)) {
      std::vector<double> values = analysis::piece_values(event, {most_slots}).values;
      if (values.size() == count) return values;
    }
    return {};
  }

  // The last is the one that a kernel was given.
  [[nodiscard]] std::optional<std::vector<int64_t>> offsets(std::string_view name) const {
    const std::vector<analysis::Event> events = all(name);
    if (events.empty()) return std::nullopt;
    if (events.back().tensor().has_fingerprint() && events.back().fingerprint().count() == 0) {
      return std::vector<int64_t>();
    }
    return rank_step->integers(*events.back().record);
  }
};

inline bool is_valid_mask(const analysis::Event& mask) {
  return analysis::count_non_finite(mask.tensor()) == 0 && analysis::is_binary(mask.fingerprint());
}

// From the strip's slots. `starts` holds the first slot of each sequence.
void add_lanes(BatchStrip& strip, const std::vector<BatchShare>& shares,
               const std::vector<size_t>& starts);

}  // namespace rankscope::inspect
