#include "viewer/explain/history/origins.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "viewer/explain/history/window.h"

namespace rankscope::analysis {
namespace {

// A change of level, or 0 if there is none to speak of.
using Change = std::function<double(const Track&)>;

bool is_forward(const Track& track) { return track.tensor->key.phase <= Phase::forward; }

bool is_forward_activation(const Track& track) {
  return role_of(*track.tensor) == trace::TENSOR_ROLE_ACTIVATION && is_forward(track);
}

// What its inputs of the same pass do not account for. Nothing for the first gradient, whose input
// is the loss.
std::optional<double> own_change(const Sizes& sizes, const Track& track, const Change& change) {
  const double sign = change(track) < 0 ? -1 : 1;
  std::optional<double> inherited;
  for (const TensorKey& key : track.tensor->inputs) {
    const Track* input = sizes.find(key);
    if (input != nullptr && input->level && is_forward(*input) == is_forward(track))
      inherited = std::max(inherited.value_or(0), sign * change(*input));
  }
  if (!inherited && !is_forward(track)) return std::nullopt;
  return sign * change(track) - inherited.value_or(0);
}

// A product of two changed tensors changes twice as much, so the largest need not be the origin.
const Track* first_origin(const Sizes& sizes, const Change& change, double least,
                          const std::function<bool(const Track&)>& counts) {
  std::vector<std::pair<const Track*, double>> found;
  double largest = 0;
  for (const Track* track : sizes.current()) {
    if (!track->is_settled() || !counts(*track) || std::abs(change(*track)) <= least) continue;
    const auto own = own_change(sizes, *track, change);
    if (!own || *own <= least) continue;
    found.emplace_back(track, *own);
    largest = std::max(largest, *own);
  }
  const auto first =
      std::ranges::find_if(found, [&](auto one) { return one.second >= largest / 3; });
  return first == found.end() ? nullptr : first->first;
}

// The slow average lags behind a growth, and the last level may be a spike's. A change must be
// one from both.
double sudden_change(const Track& track) {
  if (!track.is_settled()) return 0;
  const double up = track.earlier(0) - std::max(track.usual, track.earlier(1));
  // The smallest of many pieces always lies below the usual largest, and gradients vary widely.
  const double down =
      is_forward(track) ? std::min(track.usual, track.earlier(1)) - track.lowest : 0;
  return down > std::max(up, std::log(3.0)) ? -down : std::max(up, 0.0);
}

// The median of three levels, so that one wild step is no growth.
double steady_level(const Track& track, int64_t back) {
  const double a = track.earlier(back);
  const double b = track.earlier(back + 1);
  return std::clamp(track.earlier(back + 2), std::min(a, b), std::max(a, b));
}

double growth_over(const Track& track, int64_t steps) {
  if (!track.level || steps + 2 > track.depth_of_past()) return 0;
  return steady_level(track, 0) - steady_level(track, steps);
}

// How many steps ago it left the level that it had before. A healthy rise may precede that.
int64_t start_of_growth(const Track& track, int64_t steps) {
  constexpr int64_t stride = 8;
  const auto rise_until = [&](int64_t back) {
    return back + stride + 2 > track.depth_of_past()
               ? 0
               : steady_level(track, back) - steady_level(track, back + stride);
  };
  const double halfway = steady_level(track, 0) - growth_over(track, steps) / 2;
  int64_t middle = 0;
  while (middle < steps && steady_level(track, middle) > halfway) ++middle;
  constexpr double slight = 0.03;
  const double least = std::max(slight, rise_until(std::max<int64_t>(middle - stride / 2, 0)) / 6);
  int64_t foot = middle;
  while (rise_until(foot) > least) ++foot;
  double ceiling = -HUGE_VAL;
  for (int64_t back = foot; back <= std::min(foot + stride, track.depth_of_past()); ++back)
    ceiling = std::max(ceiling, track.earlier(back));
  int64_t since = std::max<int64_t>(std::min(middle, foot) - 1, 0);
  while (since + 1 < foot && track.earlier(since + 1) > ceiling + slight) ++since;
  return since;
}

// The growth reaches an attention, and does not come out of it.
bool ends_in_softmax(const Sizes& sizes, const Track& origin, int64_t steps) {
  // A sharper softmax averages fewer values, so its result grows a little too.
  const double most = 0.7 * growth_over(origin, steps);
  std::set<TensorKey> grown{origin.tensor->key};
  for (const Track* track : sizes.current()) {
    const WholeTensor& tensor = *track->tensor;
    if (!is_forward_activation(*track) ||
        std::ranges::none_of(tensor.inputs, [&](const auto& key) { return grown.contains(key); }))
      continue;
    const Record* operation = tensor.shards.front().operation;
    if (growth_over(*track, steps) >= most) {
      grown.insert(tensor.key);
    } else {
      return operation != nullptr &&
             operation->scope_begin().operation_class() == trace::OPERATION_CLASS_ATTENTION;
    }
  }
  return false;
}

}  // namespace

std::optional<Jump> find_jump(const Sizes& sizes, Phase pass) {
  const bool forward = pass == Phase::forward;
  const Track* origin =
      first_origin(sizes, sudden_change, std::log(forward ? 1.5 : 4), [&](const Track& track) {
        return is_forward(track) == forward &&
               (!forward || std::abs(sudden_change(track)) > 6 * track.noise);
      });
  if (origin == nullptr) return std::nullopt;
  const double change =
      (sudden_change(*origin) < 0 ? origin->lowest : origin->earlier(0)) - origin->usual;
  Jump jump{origin, std::exp(change)};
  for (const Event& piece : origin->tensor->copies()) {
    const auto level = level_of(piece);
    if (level && (*level - origin->usual) / change > 0.6) jump.pieces.push_back(piece);
  }
  jump.on_some_ranks = ranks_of(jump.pieces) != origin->tensor->holders();
  return jump;
}

std::optional<Growth> find_growth(const Sizes& sizes) {
  constexpr auto settled = static_cast<int64_t>(Window::settled);
  for (const int64_t steps : {8, 16, 32, 64, 120}) {
    const auto growth = [&](const Track& track) { return growth_over(track, steps); };
    const Track* origin = first_origin(sizes, growth, std::log(3.0), [&](const Track& track) {
      if (!is_forward_activation(track) || track.steps < steps + 2 * settled) return false;
      // Healthy activations grow most at first, and then ever more slowly.
      const int64_t longer = std::min(2 * steps, track.depth_of_past() - 2);
      const double before = (growth_over(track, longer) - growth(track)) *
                            static_cast<double>(steps) / static_cast<double>(longer - steps);
      return growth(track) > std::max(0.0, 2 * before);
    });
    if (origin == nullptr) continue;
    return Growth{origin, start_of_growth(*origin, steps), ends_in_softmax(sizes, *origin, steps)};
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
