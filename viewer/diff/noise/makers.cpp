#include "viewer/diff/noise/makers.h"

#include <algorithm>
#include <cctype>

#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

bool has_mark(std::string name, std::initializer_list<const char*> marks) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::any_of(
      marks, [&](const char* mark) { return name.find(mark) != std::string::npos; });
}

}  // namespace

const Record* hooked_maker(const WholeTensor& tensor) {
  const Record* operation = tensor.shards.front().operation;
  const bool of_weight = tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
  return operation != nullptr && has_inferred_inputs(*operation) && !of_weight ? operation
                                                                               : nullptr;
}

bool is_named(const WholeTensor& tensor, std::initializer_list<const char*> marks) {
  const Record* operation = tensor.shards.front().operation;
  const std::string& site = hooked_maker(tensor) != nullptr ? operation->site() : tensor.key.site;
  std::string name = site.substr(site.rfind('.') + 1);
  if (operation != nullptr) name += " " + operation->scope_begin().name();
  return has_mark(std::move(name), marks);
}

bool holds_softmax(const WholeTensor& tensor) {
  return is_named(tensor, {"attention", "softmax", "entropy", "loss", "route"}) &&
         !is_named(tensor, {"norm"});
}

bool may_hold_key_bias(const WholeTensor& weight) {
  return weight.key.name.ends_with("bias") && has_mark(weight.key.site + " " + weight.key.name,
                                                       {"qkv", "kv_", "c_attn", "in_proj", "key"});
}

bool holds_attention(const WholeTensor& tensor) {
  return is_named(tensor, {"attention"}) && holds_softmax(tensor);
}

}  // namespace rankscope::analysis
