#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/optimizer/inputs.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

namespace keys = trace::scope_keys;

constexpr char momentum[] = "momentum";
constexpr char decoupled[] = "decoupled_weight_decay";

struct Setting {
  std::string_view key;
  std::string_view words;
  // It has no effect while this other setting is 0.
  std::string_view needs;
};

// The likeliest mistakes come first.
constexpr Setting known_settings[] = {{keys::lr, "the learning rate"},
                                      {keys::weight_decay, "the weight decay"},
                                      {keys::beta1, "the optimizer's beta1"},
                                      {keys::beta2, "the optimizer's beta2"},
                                      {keys::epsilon, "the optimizer's epsilon"},
                                      {momentum, "the momentum"},
                                      {decoupled, "", keys::weight_decay},
                                      {"dampening", "", momentum},
                                      {"nesterov", "", momentum},
                                      {"maximize"},
                                      {"amsgrad"},
                                      {"bias_correction"},
                                      {"alpha"},
                                      {"centered"},
                                      {"rho"},
                                      {"lr_decay"},
                                      {"momentum_decay"},
                                      {"ns_steps"}};

// Any other class may be a wrapper, a subclass or a faster kernel of one of these.
constexpr std::string_view algorithms[] = {"Adadelta", "Adafactor", "Adagrad", "Adam",  "Adamax",
                                           "ASGD",     "LBFGS",     "Muon",    "NAdam", "RAdam",
                                           "RMSprop",  "Rprop",     "SGD"};

std::string class_in(const Attributes& settings) {
  const auto name = find_value(settings, keys::optimizer);
  return name ? text_of(*name) : "";
}

std::string algorithm_of(const std::string& name) { return name == "AdamW" ? "Adam" : name; }

bool is_known(const std::string& name) {
  return std::ranges::count(algorithms, algorithm_of(name)) > 0;
}

// Older releases of PyTorch say by the class alone how the weights decay.
std::optional<double> setting_in(const Attributes& settings, std::string_view key) {
  const std::optional<double> stated = number_in(settings, key);
  if (stated || key != decoupled) return stated;
  const std::string name = class_in(settings);
  return algorithm_of(name) == "Adam" ? std::optional(name == "AdamW" ? 1.0 : 0.0) : std::nullopt;
}

// One run may keep a setting, or compute its schedule, in fp32.
bool differ(std::optional<double> a, std::optional<double> b) {
  return a && b && std::abs(*a - *b) > 1e-6 * std::max(std::abs(*a), std::abs(*b));
}

struct Difference {
  std::string key;
  std::string words;
  Value a;
  Value b;

  [[nodiscard]] std::string text(const std::string& name_of_b) const {
    const auto [in_a, in_b] = std::holds_alternative<double>(a)
                                  ? tell_apart(std::get<double>(a), std::get<double>(b))
                                  : std::pair(text_of(a), text_of(b));
    std::string subject = words.empty() ? "the optimizer's " + key : words;
    subject.front() = absl::ascii_toupper(subject.front());
    return fmt::format("{} is {} in A and {} in {}", subject, in_a, in_b, name_of_b);
  }
};

bool are_equal(const Attributes& a, const Attributes& b) {
  return std::ranges::equal(a, b, [](const auto& one, const auto& other) {
    return one.key() == other.key() &&
           (one.key() == keys::grad_factor || value_of(one) == value_of(other));
  });
}

std::vector<Difference> effective_differences(const Attributes& a, const Attributes& b) {
  if (are_equal(a, b)) return {};
  const auto is_off = [&](std::string_view key) {
    return number_in(a, key) == 0 && number_in(b, key) == 0;
  };
  // What the other settings do to the state shows once the weights move.
  if (is_off(keys::lr)) return {};
  if (const std::string in_a = class_in(a), in_b = class_in(b);
      is_known(in_a) && is_known(in_b) && algorithm_of(in_a) != algorithm_of(in_b))
    return {{keys::optimizer, "the optimizer", in_a, in_b}};
  std::vector<Difference> found;
  for (const auto& [key, words, needs] : known_settings) {
    const auto in_a = setting_in(a, key);
    const auto in_b = setting_in(b, key);
    if (!differ(in_a, in_b) || is_off(needs)) continue;
    if (key == decoupled) {
      const auto way = [](double is_decoupled) {
        return std::string(is_decoupled != 0 ? "the weight (AdamW)" : "the gradient (Adam)");
      };
      found.push_back(
          {decoupled, "the weight decay", "applied to " + way(*in_a), "to " + way(*in_b)});
    } else {
      found.push_back({std::string(key), std::string(words), *in_a, *in_b});
    }
  }
  return found;
}

// Those of each rank that states some.
std::map<int64_t, const Attributes*> settings_by_rank(const Update& update) {
  std::map<int64_t, const Attributes*> settings;
  for (const Event& piece : update.result->copies()) {
    if (number_in(settings_of(piece), keys::lr)) settings[piece.rank()] = &settings_of(piece);
  }
  return settings;
}

std::string advise_on(const std::string& key, bool on_some_ranks) {
  if (on_some_ranks)
    return "Check that every rank makes, restores and steps its optimizer and scheduler alike.";
  if (key != keys::lr) return "Check the optimizer's arguments and its parameter groups.";
  return "Check the base rate, the schedule's length and warm-up, how often the scheduler steps, "
         "and that a resumed run restores it.";
}

}  // namespace

std::optional<Clue> compare_optimizer_settings(const UpdatePairs& updates) {
  // Each setting, with the values of the first weight in which it differs.
  std::vector<std::pair<Difference, Affected>> found;
  for (const UpdatePair& pair : updates.pairs) {
    // An optimizer leaves a weight without a gradient alone.
    if (pair.a.gradient() == nullptr && pair.b.gradient() == nullptr) continue;
    const auto references = settings_by_rank(pair.a);
    if (references.empty()) continue;
    for (const auto& [rank, settings] : settings_by_rank(pair.b)) {
      auto reference = updates.steps.pairing.same_layout ? references.find(rank) : references.end();
      if (reference == references.end()) reference = references.begin();
      for (Difference& difference : effective_differences(*reference->second, *settings)) {
        auto same =
            std::ranges::find(found, difference.key, [](const auto& one) { return one.first.key; });
        if (same == found.end()) same = found.emplace(same, std::move(difference), Affected());
        Affected& affected = same->second;
        if (affected.empty() || affected.weights.back() != &pair.b) affected.add(pair.b, {});
        add_rank(affected.ranks, rank);
      }
    }
  }
  if (found.empty()) return std::nullopt;
  const auto& [first, affected] = found.front();
  Clue clue = updates.clue(Kind::divergence, affected);
  Finding& finding = clue.finding;
  finding.message = first.text(updates.name_b(affected));
  for (const auto& [other, where] : found | std::views::drop(1)) {
    finding.details.push_back(fmt::format("{}, for {}.", other.text(updates.name_b(where)),
                                          counted(std::ssize(where.weights), "weight")));
    add_ranks(finding.ranks, where.ranks);
  }
  finding.evidence.insert(finding.evidence.end(),
                          {{"setting", first.key}, {"in_a", first.a}, {"in_b", first.b}});
  finding.advice = advise_on(first.key, updates.name_b(affected) != "B");
  return clue;
}

std::vector<std::string> describe_other_settings(const UpdatePair& pair) {
  std::vector<std::string> sentences;
  const std::string in_a = optimizer_of(pair.a);
  const std::string in_b = optimizer_of(pair.b);
  if (!in_a.empty() && !in_b.empty() && !have_one_algorithm(pair))
    sentences.push_back(Difference{"class", "", in_a, in_b}.text("B") + ".");
  for (const trace::Attribute& attribute : settings_of(pair.b.result->first())) {
    const std::string& key = attribute.key();
    if (key != keys::grad_factor && std::ranges::count(known_settings, key, &Setting::key) == 0 &&
        differ(pair.a.number(key), pair.b.number(key)))
      sentences.push_back(Difference{key, "", *pair.a.number(key), *pair.b.number(key)}.text("B") +
                          ".");
  }
  return sentences;
}

bool have_one_algorithm(const UpdatePair& pair) {
  return algorithm_of(optimizer_of(pair.a)) == algorithm_of(optimizer_of(pair.b));
}

double coupled_decay(const Update& update) {
  const Attributes& settings = settings_of(update.result->first());
  return setting_in(settings, decoupled) == 1 ? 0
                                              : number_in(settings, keys::weight_decay).value_or(0);
}

}  // namespace rankscope::analysis
