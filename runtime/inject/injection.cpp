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

namespace rankscope::runtime {
namespace {

struct Kind {
  std::string_view name;
  Fault fault;
  // What value=V means, if it takes one, and its default, if it has one.
  std::string_view value;
  std::optional<double> default_value;
  // If it makes sense at one site or in one phase only: how the site's name ends, and the phase.
  std::string_view site;
  std::optional<Phase> phase;
};

constexpr std::array kinds = {
    Kind{"nan", Fault::nan},
    Kind{"inf", Fault::inf},
    Kind{"scale", Fault::scale, "a factor"},
    Kind{"bitflip", Fault::bitflip, "a bit number", 0},
    Kind{"swap-rows", Fault::swap_rows},
    Kind{"garbage", Fault::garbage},
    Kind{"nan-padding", Fault::nan_padding},
    Kind{"unwritten", Fault::unwritten},
    Kind{"bad-grid", Fault::bad_grid},
    Kind{"segv", Fault::segv},
    Kind{"kill", Fault::kill},
    Kind{"hang", Fault::hang},
    Kind{"delay", Fault::delay, "milliseconds", 100},
    Kind{"oom", Fault::oom},
    Kind{"leak", Fault::leak, "MiB", 1},
    Kind{"skip-collective", Fault::skip_collective},
    Kind{"double-collective", Fault::double_collective},
    Kind{"short-collective", Fault::short_collective},
    Kind{.name = "local-boundaries", .fault = Fault::local_boundaries, .site = "batch"},
    Kind{.name = "same-data", .fault = Fault::same_data, .site = "batch"},
    Kind{.name = "other-data", .fault = Fault::other_data, .site = "batch"},
    Kind{.name = "shift-labels", .fault = Fault::shift_labels, .site = "batch"},
    Kind{"merge-sequences", Fault::merge_sequences, {}, {}, "attn.core", Phase::forward},
    Kind{"local-positions", Fault::local_positions, {}, {}, "attn.rope", Phase::forward},
    Kind{"local-mean", Fault::local_mean, {}, {}, "loss", Phase::forward},
    Kind{.name = "wipe-accumulation", .fault = Fault::wipe_accumulation, .phase = Phase::backward},
    Kind{.name = "omit-from-norm", .fault = Fault::omit_from_norm, .phase = Phase::optimizer},
};

using Settings = std::map<std::string_view, std::string_view>;

const Kind& find_kind(std::string_view name) {
  const auto* kind = std::ranges::find(kinds, name, &Kind::name);
  if (kind != kinds.end()) return *kind;
  std::vector<std::string_view> names(kinds.size());
  std::ranges::transform(kinds, names.begin(), &Kind::name);
  throw InputError(
      fmt::format("the fault '{}' is unknown; the faults are {}", name, fmt::join(names, ", ")));
}

Settings parse_settings(std::span<const std::string_view> items) {
  Settings settings;
  for (const std::string_view setting : items) {
    const size_t equals = setting.find('=');
    const std::string_view key = setting.substr(0, equals);
    if (equals == std::string_view::npos ||
        (key != "rank" && key != "step" && key != "phase" && key != "pass" && key != "value")) {
      throw InputError(
          fmt::format("'{}' is not one of rank=R, step=S, phase=P, pass=N, value=V", setting));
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
std::vector<Phase> phases_of(const Kind& kind, std::string_view site) {
  if (kind.phase) return {*kind.phase};
  if (site == "batch") return {Phase::data};
  if (site == "optimizer") return {Phase::optimizer};
  return {Phase::forward, Phase::backward};
}

Phase find_phase(const Settings& settings, const Kind& kind, std::string_view site) {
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

// What the fault needs in order to have any effect, if the run lacks it.
const char* unmet_need(const Injection& injection, const Site& site,
                       const InjectionTargets& targets) {
  const Layout& layout = targets.layout;
  const auto unless = [](bool met, const char* need) { return met ? nullptr : need; };
  const double value = injection.value;
  switch (injection.fault) {
    case Fault::bitflip:
      return unless(value >= 0 && value < targets.element_bits && value == std::floor(value),
                    "a bit that the run's dtype has, counted from 0");
    case Fault::delay:
    case Fault::leak:
      return unless(value > 0 && value <= 1e9, "a value above 0 and up to 1e9");
    case Fault::nan_padding:
      return unless(site.name != "optimizer" && !site.name.ends_with("moe.experts"),
                    "a site whose rows include padding");
    case Fault::bad_grid:
      return unless(site.name != "batch", "a site that launches a kernel");
    case Fault::skip_collective:
    case Fault::double_collective:
    case Fault::short_collective:
      return unless(
          injection.phase == Phase::backward ? site.backward_collective : site.forward_collective,
          "a site that makes a collective in this phase and layout");
    case Fault::local_boundaries:
    case Fault::shift_labels:
      return unless(layout.cp > 1, "--cp above 1");
    case Fault::local_positions:
      return unless(injection.rank ? layout.coordinates(static_cast<int>(*injection.rank)).cp > 0
                                   : layout.cp > 1,
                    "a rank that is not the first of its CP group");
    case Fault::same_data:
      // The ranks of one replica must agree on the microbatch's shape.
      return unless(layout.dp > 1 && (!injection.rank || layout.dp == layout.world_size()),
                    "--dp above 1, and no rank=R unless DP is the only parallelism");
    case Fault::wipe_accumulation:
      return unless(site.has_parameters && targets.microbatches > 1,
                    "a site with parameters, and more than one microbatch on each rank");
    case Fault::omit_from_norm:
      return unless(site.has_parameters, "a site with parameters");
    default:
      return nullptr;
  }
}

void check_sense(const Kind& kind, const Injection& injection, const Site& site,
                 const InjectionTargets& targets) {
  if (!site.name.ends_with(kind.site)) {
    throw InputError(fmt::format("{} acts only at {}", kind.name, kind.site));
  }
  if (const char* need = unmet_need(injection, site, targets)) {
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
    throw InputError("the form is KIND@SITE[,rank=R][,step=S][,phase=P][,pass=N][,value=V]");
  }
  const Kind& kind = find_kind(text.substr(0, at));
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
         step.value_or(at_step) == at_step && pass.value_or(at_pass) == at_pass && site == at_site;
}

Injection parse_injection(std::string_view text, const InjectionTargets& targets) {
  try {
    return parse(text, targets);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--inject {}: {}", text, error.what()));
  }
}

}  // namespace rankscope::runtime
