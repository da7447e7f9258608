#include "viewer/model/updates.h"

#include <utility>

#include "formats/trace/conventions.h"

namespace rankscope::analysis {
namespace {

// At the last dot.
std::pair<std::string, std::string> split_name(const std::string& name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos) return {name, ""};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

bool is_state_of_weight(const WholeTensor& tensor) {
  return role_of(tensor) == trace::TENSOR_ROLE_OPTIMIZER_STATE &&
         tensor.key.name != trace::tensor_names::grad_norm;
}

}  // namespace

const WholeTensor* Update::weight() const {
  return result != nullptr && role_of(*result) == trace::TENSOR_ROLE_PARAMETER ? result : before;
}

const WholeTensor* Update::gradient() const {
  return received != nullptr ? received : reduced != nullptr ? reduced : terms;
}

const WholeTensor* Update::state_of(std::string_view kind) const {
  const auto found = state.find(kind);
  return found == state.end() ? nullptr : found->second;
}

std::optional<Value> Update::setting(std::string_view key) const {
  return result == nullptr ? std::nullopt : find_value(settings_of(result->first()), key);
}

std::optional<double> Update::number(std::string_view key) const {
  const std::optional<Value> value = setting(key);
  if (const auto* real = value ? std::get_if<double>(&*value) : nullptr) return *real;
  if (const auto* integer = value ? std::get_if<int64_t>(&*value) : nullptr)
    return static_cast<double>(*integer);
  return std::nullopt;
}

std::vector<Update> updates_of(const Assembly& assembly) {
  std::map<std::pair<std::string, std::string>, Update> found;
  for (const auto& [key, tensor] : assembly.tensors()) {
    if (key.call != 0) continue;
    const trace::TensorRole role = role_of(tensor);
    if (role == trace::TENSOR_ROLE_PARAMETER) {
      Update& update = found[{key.site, key.name}];
      (key.phase == Phase::optimizer ? update.result : update.before) = &tensor;
    } else if (role == trace::TENSOR_ROLE_UPDATE) {
      found[split_name(split_name(key.name).first)].result = &tensor;
    } else if (role == trace::TENSOR_ROLE_PARAMETER_GRADIENT) {
      Update& update = found[{key.site, split_name(key.name).first}];
      (key.phase == Phase::optimizer              ? update.received
       : key.reduction == trace::REDUCTION_BEFORE ? update.terms
                                                  : update.reduced) = &tensor;
    } else if (is_state_of_weight(tensor)) {
      auto [weight, kind] = split_name(key.name);
      found[{key.site, std::move(weight)}].state[std::move(kind)] = &tensor;
    }
  }
  std::vector<Update> updates;
  updates.reserve(found.size());
  for (auto& [names, update] : found) {
    std::tie(update.site, update.name) = names;
    updates.push_back(std::move(update));
  }
  return updates;
}

const Attributes& settings_of(const Event& piece) {
  const Record* operation = piece.operation();
  return (operation == nullptr ? Record::default_instance() : *operation)
      .scope_begin()
      .attributes();
}

bool is_auxiliary(const WholeTensor& tensor) {
  return is_state_of_weight(tensor) || role_of(tensor) == trace::TENSOR_ROLE_BUFFER ||
         tensor.key.name == trace::tensor_names::sample_losses;
}

bool is_received_gradient(const WholeTensor& tensor) {
  return role_of(tensor) == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
         tensor.key.phase == Phase::optimizer;
}

}  // namespace rankscope::analysis
