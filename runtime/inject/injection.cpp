#include "runtime/inject/injection.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <vector>

#include "formats/base/input_error.h"
#include "runtime/inject/kinds.h"

namespace rankscope::runtime {
namespace {

using Settings = std::map<std::string_view, std::string_view>;

Settings parse_settings(std::span<const std::string_view> items) {
  constexpr auto keys =
      std::to_array<std::string_view>({"rank", "step", "from", "phase", "pass", "value"});
  Settings settings;
  for (const std::string_view setting : items) {
    const size_t equals = setting.find('=');
    const std::string_view key = setting.substr(0, equals);
    if (equals == std::string_view::npos || std::ranges::find(keys, key) == keys.end()) {
      throw InputError(fmt::format(
          "'{}' is not one of rank=R, step=S, from=S, phase=P, pass=N, value=V", setting));
    }
    if (!settings.emplace(key, setting.substr(equals + 1)).second) {
      throw InputError(fmt::format("{} is given twice; repeat --inject for a second fault", key));
    }
  }
  if (settings.contains("step") && settings.contains("from")) {
    throw InputError("give step=S for one step, or from=S for that and all later ones");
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
std::vector<Phase> phases_of(const FaultKind& kind, std::string_view site) {
  if (kind.phase) return {*kind.phase};
  if (site == "batch") return {Phase::data};
  if (site == "optimizer") return {Phase::optimizer};
  return {Phase::forward, Phase::backward};
}

Phase find_phase(const Settings& settings, const FaultKind& kind, std::string_view site) {
  const std::vector<Phase> phases = phases_of(kind, site);
  const auto found = settings.find("phase");
  if (found == settings.end()) return phases.front();
  std::vector<std::string_view> names;
  for (const Phase phase : phases) {
    if (found->second == names.emplace_back(name_of(phase))) return phase;
  }
  throw InputError(fmt::format("{} runs only in phase {}, not in '{}'",
                               kind.phase ? kind.name : site, fmt::join(names, " or "),
                               found->second));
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
  if (const int64_t step = injection.first_step();
      step < targets.first_step || step >= targets.end_step) {
    throw InputError(fmt::format("there is no step {}; the run has steps {} to {}", step,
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

void check_sense(const FaultKind& kind, const Injection& injection, const Site& site,
                 const InjectionTargets& targets) {
  if (!site.name.ends_with(kind.site)) {
    throw InputError(fmt::format("{} acts only at {}", kind.name, kind.site));
  }
  const char* need =
      kind.unmet_need == nullptr ? nullptr : kind.unmet_need({injection, site, targets});
  if (need != nullptr) {
    throw InputError(fmt::format("{} needs {}", kind.name, need));
  }
  const bool recomputed =
      targets.recompute && injection.phase == Phase::forward && site.name.starts_with("layers.");
  if (injection.pass.value_or(0) != 0 && !(injection.pass == 1 && recomputed)) {
    throw InputError(
        "pass is 0, or 1 for a layer's forward pass under --recompute-granularity full");
  }
}

Injection parse(std::string_view text, const InjectionTargets& targets) {
  const size_t at = text.find('@');
  if (at == std::string_view::npos) {
    throw InputError("the form is KIND@SITE[,rank=R][,step=S|from=S][,phase=P][,pass=N][,value=V]");
  }
  const FaultKind& kind = find_fault_kind(text.substr(0, at));
  const std::vector<std::string_view> items = absl::StrSplit(text.substr(at + 1), ',');
  const Site& site = find_site(items.front(), targets.sites);
  const Settings settings = parse_settings(std::span(items).subspan(1));

  std::optional<double> value = find_number<double>(settings, "value");
  if (value && kind.value.empty()) throw InputError(fmt::format("{} takes no value", kind.name));
  if (!value) value = kind.default_value;
  if (!value && !kind.value.empty()) {
    throw InputError(fmt::format("{} needs value=V, {}", kind.name, kind.value));
  }
  Injection injection{.fault = kind.fault,
                      .site = site.name,
                      .phase = find_phase(settings, kind, site.name),
                      .rank = find_number<int64_t>(settings, "rank"),
                      .step = find_number<int64_t>(settings, "step"),
                      .from = find_number<int64_t>(settings, "from").value_or(targets.first_step),
                      .pass = find_number<int64_t>(settings, "pass"),
                      .value = value.value_or(0)};
  check_reach(injection, site, targets);
  check_sense(kind, injection, site, targets);
  return injection;
}

}  // namespace

bool Injection::fires(int at_rank, int64_t at_step, Phase at_phase, std::string_view at_site,
                      int64_t at_pass) const {
  return phase == at_phase && rank.value_or(at_rank) == at_rank &&
         step.value_or(at_step) == at_step && at_step >= from &&
         pass.value_or(at_pass) == at_pass && site == at_site;
}

Injection parse_injection(std::string_view text, const InjectionTargets& targets) {
  try {
    return parse(text, targets);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--inject {}: {}", text, error.what()));
  }
}

}  // namespace rankscope::runtime
