// What a step recorded of each weight's update, from the trainer and from hooks alike.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "viewer/model/assembly.h"

namespace rankscope::analysis {

// Any of the tensors may be null.
struct Update {
  std::string site;
  std::string name;
  // The step's first record of the weight, if it made one before the update.
  const WholeTensor* before = nullptr;
  // What the optimizer's operation made: the new weight, or what is added to it.
  const WholeTensor* result = nullptr;
  // The gradient: its terms, their sum, and what the optimizer was given after any clipping.
  const WholeTensor* terms = nullptr;
  const WholeTensor* reduced = nullptr;
  const WholeTensor* received = nullptr;
  std::map<std::string, const WholeTensor*, std::less<>> state;  // as the update left it

  [[nodiscard]] std::string full_name() const { return site + "." + name; }
  // The last record of the weight itself. The trainer makes it as the next step begins.
  [[nodiscard]] const WholeTensor* weight() const;
  // The latest form that was recorded.
  [[nodiscard]] const WholeTensor* gradient() const;
  [[nodiscard]] const WholeTensor* state_of(std::string_view kind) const;
  // As the first rank has it.
  [[nodiscard]] std::optional<Value> setting(std::string_view key) const;
  [[nodiscard]] std::optional<double> number(std::string_view key) const;
};

// By site and name. They point into the assembly.
std::vector<Update> updates_of(const Assembly& assembly);

// Of the operation that made a piece of `Update::result`.
const Attributes& settings_of(const Event& piece);

// An optimizer's state for a weight, a buffer, or samples' losses: recorded to be audited, and no
// link in the chain from the batch to the weights.
bool is_auxiliary(const WholeTensor& tensor);
bool is_received_gradient(const WholeTensor& tensor);

}  // namespace rankscope::analysis
