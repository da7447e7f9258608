#include "runtime/inject/injection.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <vector>

#include "formats/input_error.h"

namespace rankscope::runtime {
namespace {

struct Kind {
  std::string_view name;
  Fault fault;
  bool takes_value;
};

constexpr std::array kinds = {
    Kind{"nan", Fault::nan, false},
    Kind{"inf", Fault::inf, false},
    Kind{"scale", Fault::scale, true},
};

constexpr std::array<std::string_view, 12> reserved_kinds = {
    "bitflip", "swap-rows", "garbage", "skip-collective", "double-collective", "bad-grid",
    "segv",    "kill",      "hang",    "delay",           "local-boundaries",  "local-mean"};

using Settings = std::map<std::string_view, std::string_view>;

const Kind& find_kind(std::string_view name) {
  const auto* kind = std::ranges::find(kinds, name, &Kind::name);
  if (kind != kinds.end()) return *kind;
  std::vector<std::string_view> names(kinds.size());
  std::ranges::transform(kinds, names.begin(), &Kind::name);
  const bool reserved = std::ranges::find(reserved_kinds, name) != reserved_kinds.end();
  throw InputError(fmt::format("the fault '{}' is {}; the faults are {}", name,
                               reserved ? "not implemented" : "unknown", fmt::join(names, ", ")));
}

// `text` is empty or starts with a comma.
Settings split_settings(std::string_view text) {
  Settings settings;
  while (!text.empty()) {
    text.remove_prefix(1);
    const std::string_view setting = text.substr(0, text.find(','));
    text.remove_prefix(setting.size());
    const size_t equals = setting.find('=');
    const std::string_view key = setting.substr(0, equals);
    if (equals == std::string_view::npos ||
        (key != "rank" && key != "step" && key != "phase" && key != "value")) {
      throw InputError(fmt::format("'{}' is not one of rank=R, step=S, phase=P, value=V", setting));
    }
    if (!settings.emplace(key, setting.substr(equals + 1)).second) {
      throw InputError(fmt::format("{} is given twice; repeat --inject for a second fault", key));
    }
  }
  return settings;
}

template <typename Number>
std::optional<Number> find_number(const Settings& settings, std::string_view key) {
  const auto found = settings.find(key);
  if (found == settings.end()) return std::nullopt;
  const std::string_view text = found->second;
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || stop != text.data() + text.size() || !std::isfinite(value)) {
    throw InputError(fmt::format("{} needs a {} number, not '{}'", key,
                                 std::is_integral_v<Number> ? "whole" : "finite", text));
  }
  return value;
}

// The first is the default.
std::vector<Phase> phases_of(std::string_view site) {
  if (site == "batch") return {Phase::data};
  if (site == "optimizer") return {Phase::optimizer};
  return {Phase::forward, Phase::backward};
}

Phase find_phase(const Settings& settings, std::string_view site) {
  const std::vector<Phase> phases = phases_of(site);
  const auto found = settings.find("phase");
  if (found == settings.end()) return phases.front();
  std::vector<std::string_view> names;
  for (const Phase phase : phases) {
    if (found->second == names.emplace_back(name_of(phase))) return phase;
  }
  throw InputError(fmt::format("{} runs only in phase {}, not in '{}'", site,
                               fmt::join(names, " or "), found->second));
}

const Site& find_site(std::string_view name, std::span<const Site> sites) {
  const auto site = std::ranges::find(sites, name, &Site::name);
  if (site != sites.end()) return *site;
  // One layer stands for all of them.
  constexpr std::string_view prefix = "layers.";
  std::vector<std::string> shown;
  std::string last_layer;
  for (const Site& each : sites) {
    std::string pattern = each.name;
    if (pattern.starts_with(prefix)) {
      last_layer = pattern.substr(prefix.size(), pattern.find('.', prefix.size()) - prefix.size());
      pattern.replace(prefix.size(), last_layer.size(), "N");
    }
    if (std::ranges::find(shown, pattern) == shown.end()) shown.push_back(pattern);
  }
  throw InputError(fmt::format("this model has no site '{}'; with N from 0 to {}, it has {}", name,
                               last_layer, fmt::join(shown, ", ")));
}

void check_reach(const Injection& injection, const Site& site, const InjectionTargets& targets) {
  const Layout& layout = targets.layout;
  if (targets.first_step >= targets.end_step) throw InputError("the run has no steps");
  if (const auto step = injection.step;
      step && (*step < targets.first_step || *step >= targets.end_step)) {
    throw InputError(fmt::format("there is no step {}; the run has steps {} to {}", *step,
                                 targets.first_step, targets.end_step - 1));
  }
  if (!injection.rank) return;
  const int64_t rank = *injection.rank;
  if (rank < 0 || rank >= layout.world_size()) {
    throw InputError(fmt::format("there is no rank {}; the run has {}", rank, layout.describe()));
  }
  if (site.stage != Site::every_stage && rank / layout.stage_size() != site.stage) {
    const int first = site.stage * layout.stage_size();
    throw InputError(fmt::format("rank {} never runs {}, which is on stage {} (ranks {} to {})",
                                 rank, site.name, site.stage, first,
                                 first + layout.stage_size() - 1));
  }
}

Injection parse(std::string_view text, const InjectionTargets& targets) {
  const size_t at = text.find('@');
  if (at == std::string_view::npos) {
    throw InputError("the form is KIND@SITE[,rank=R][,step=S][,phase=P][,value=V]");
  }
  const Kind& kind = find_kind(text.substr(0, at));
  text.remove_prefix(at + 1);
  const Site& site = find_site(text.substr(0, text.find(',')), targets.sites);
  const Settings settings = split_settings(text.substr(site.name.size()));

  const std::optional<double> value = find_number<double>(settings, "value");
  if (value.has_value() != kind.takes_value) {
    throw InputError(fmt::format("{} {} value=V", kind.name, value ? "takes no" : "needs"));
  }
  Injection injection{.fault = kind.fault,
                      .site = site.name,
                      .phase = find_phase(settings, site.name),
                      .rank = find_number<int64_t>(settings, "rank"),
                      .step = find_number<int64_t>(settings, "step"),
                      .value = value.value_or(0)};
  check_reach(injection, site, targets);
  return injection;
}

}  // namespace

const char* name_of(Phase phase) {
  constexpr std::array names = {"none", "data", "forward", "backward", "optimizer"};
  return names.at(static_cast<size_t>(phase));
}

bool Injection::fires(int at_rank, int64_t at_step, Phase at_phase,
                      std::string_view at_site) const {
  return phase == at_phase && rank.value_or(at_rank) == at_rank &&
         step.value_or(at_step) == at_step && site == at_site;
}

Injection parse_injection(std::string_view text, const InjectionTargets& targets) {
  try {
    return parse(text, targets);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--inject {}: {}", text, error.what()));
  }
}

}  // namespace rankscope::runtime
