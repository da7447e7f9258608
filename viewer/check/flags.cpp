#include "viewer/check/flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <algorithm>

namespace rankscope::check {
namespace {

constexpr std::pair<std::string_view, std::string_view> aliases[] = {
    {"tp", "tensor-model-parallel-size"},
    {"pp", "pipeline-model-parallel-size"},
    {"cp", "context-parallel-size"},
    {"ep", "expert-model-parallel-size"},
    {"etp", "expert-tensor-parallel-size"},
    {"vpp", "num-virtual-stages-per-pipeline-rank"},
    {"dp", "data-parallel-size"},
    {"sp", "sequence-parallel"},
    {"virtual-pipeline-model-parallel-size", "num-virtual-stages-per-pipeline-rank"},
    {"moe-expert-parallel-size", "expert-model-parallel-size"},
    {"ds-sequence-parallel-size", "context-parallel-size"},
    {"num-key-value-heads", "num-query-groups"},
    {"num-moe-experts", "num-experts"},
    {"max-length", "seq-length"}};

// An unknown word after a flag is its value, unless it is named like $EXTRA_ARGS.
bool may_hold_flags(const shell::Unknown& unknown) {
  return std::ranges::any_of(unknown.names, [](const std::string& name) {
    const std::string lower = absl::AsciiStrToLower(name);
    constexpr std::string_view endings[] = {"args", "opts", "options", "option", "flags", "params"};
    return std::ranges::any_of(endings, [&](auto ending) { return lower.ends_with(ending); });
  });
}

// Megatron's switches take no value, so what follows one is more flags. ms-swift's, spelt with _,
// do.
bool is_switch(std::string_view spelling) {
  constexpr std::string_view starts[] = {"--no-",     "--use-",     "--disable-",
                                         "--enable-", "--overlap-", "--untie-"};
  static const Names others = {"--bf16",
                               "--fp16",
                               "--swiglu",
                               "--sequence-parallel",
                               "--sp",
                               "--group-query-attention",
                               "--qk-layernorm",
                               "--add-qkv-bias",
                               "--mock-data",
                               "--finetune",
                               "--log-throughput",
                               "--moe-grouped-gemm",
                               "--recompute-activations",
                               "--attention-softmax-in-fp32"};
  return others.contains(std::string(spelling)) ||
         std::ranges::any_of(starts, [&](auto start) { return spelling.starts_with(start); });
}

}  // namespace

Size operator*(const Size& a, const Size& b) {
  if (a.value == 1) return b;
  if (b.value == 1) return a;
  Size product{{}, a.label + " x " + b.label, a.needs};
  product.needs.insert(b.needs.begin(), b.needs.end());
  int64_t value = 0;
  if (a.value && b.value) {
    product.value = __builtin_mul_overflow(*a.value, *b.value, &value) ? INT64_MAX : value;
  }
  return product;
}

std::string flag_name(std::string_view word) {
  word = word.substr(0, word.find('='));
  std::string name(word.substr(std::min(word.find_first_not_of('-'), word.size())));
  std::ranges::replace(name, '_', '-');
  for (const auto& [alias, full] : aliases) {
    if (name == alias) return std::string(full);
  }
  return name;
}

void Flags::add(const Words& words, bool typed) {
  Flag* current = nullptr;
  for (const std::string& word : words) {
    const shell::Unknown unknown = shell::unknown_in(word);
    if (shell::is_flag(word)) {
      const size_t sign = word.find('=');
      current = &(flags_[flag_name(word)] = {word.substr(0, sign), {}, {}, typed});
      if (sign != std::string::npos) current->values.push_back(word.substr(sign + 1));
      underscores_ = underscores_ || current->spelling.ends_with("_size");
    } else if (!unknown.flags.empty()) {
      for (const std::string& flag : unknown.flags)
        flags_[flag_name(flag)] = {flag, {}, unknown.names};
      current = nullptr;
    } else if (shell::is_only_marks(word) &&
               (current == nullptr || may_hold_flags(unknown) ||
                (is_switch(current->spelling) && !underscores_) ||
                (!current->values.empty() && !absl::StrContains(current->spelling, "data")))) {
      loose_.push_back(unknown);
    } else if (current != nullptr) {
      current->values.push_back(word);
    }
  }
}

void Flags::set_default(const std::string& name, const std::string& value) {
  flags_.try_emplace(name, Flag{spelling(name), {value}, {}, false, true});
}

const Flags::Flag* Flags::find(std::string_view name) const {
  const auto found = flags_.find(name);
  return found == flags_.end() ? nullptr : &found->second;
}

bool Flags::has(std::string_view name) const {
  const Flag* flag = find(name);
  return flag != nullptr && flag->depends_on.empty() && !flag->is_default;
}

bool Flags::has_any(std::initializer_list<std::string_view> names) const {
  return std::ranges::any_of(names, [&](auto name) { return has(name); });
}

bool Flags::typed(std::string_view name) const { return has(name) && find(name)->typed; }

bool Flags::on(std::string_view name) const {
  if (find(name) == nullptr || !find(name)->depends_on.empty()) return false;
  const std::string value = absl::AsciiStrToLower(text(name));
  return value != "false" && value != "0" && value != "no" && value != "none";
}

std::string Flags::text(std::string_view name) const {
  const Flag* flag = find(name);
  return flag == nullptr || flag->values.empty() || !needs(name).empty() ? "" : flag->values[0];
}

Names Flags::needs(std::string_view name) const {
  const Flag* flag = find(name);
  if (flag == nullptr) return {};
  return flag->values.empty() ? flag->depends_on : shell::unknown_in(flag->values[0]).names;
}

std::string Flags::spelling(std::string_view name) const {
  if (const Flag* flag = find(name)) return shell::readable(flag->spelling);
  std::string spelt(name);
  if (underscores_) std::ranges::replace(spelt, '-', '_');
  return "--" + spelt;
}

std::string listed(const Names& names) {
  std::string text;
  size_t left = names.size();
  for (const std::string& name : names)
    text += name + (--left > 1 ? ", " : left == 1 ? " and " : "");
  return text;
}

}  // namespace rankscope::check
