#include "viewer/explain/history/origins.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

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
const Track* first_origin(const Sizes& sizes, const Change& change,
                          const std::function<bool(const Track&, double own)>& counts) {
  std::vector<std::pair<const Track*, double>> found;
  double largest = 0;
  for (const Track* track : sizes.current()) {
    const auto own = track->is_settled() ? own_change(sizes, *track, change) : std::nullopt;
    if (!own || !counts(*track, *own)) continue;
    found.emplace_back(track, *own);
    largest = std::max(largest, *own);
  }
  const auto first =
      std::ranges::find_if(found, [&](auto one) { return one.second >= largest / 3; });
  return first == found.end() ? nullptr : first->first;
}

double sudden_change(const Track& track) {
  if (!track.is_settled()) return 0;
  const double up = *track.level - track.usual;
  // The smallest of many pieces always lies below the usual largest, and gradients vary widely.
  const double down = is_forward(track) ? track.lowest - track.usual : 0;
  return -down > std::max(up, std::log(3.0)) ? down : up;
}

double growth_over(const Track& track, int64_t marks) {
  return track.level ? track.lately - track.earlier(marks).value_or(track.lately) : 0;
}

// The growth reaches an attention, and does not come out of it.
bool ends_in_softmax(const Sizes& sizes, const Track& origin, int64_t marks) {
  const double half = growth_over(origin, marks) / 2;
  std::set<TensorKey> grown{origin.tensor->key};
  for (const Track* track : sizes.current()) {
    const WholeTensor& tensor = *track->tensor;
    if (!is_forward_activation(*track) ||
        std::ranges::none_of(tensor.inputs, [&](const auto& key) { return grown.contains(key); }))
      continue;
    const Record* operation = tensor.shards.front().operation;
    if (growth_over(*track, marks) >= half) {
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
  const Track* origin = first_origin(sizes, sudden_change, [&](const Track& track, double own) {
    if (is_forward(track) != forward) return false;
    return forward ? own > std::log(1.5) && std::abs(sudden_change(track)) > 6 * track.noise
                   : own > std::log(5.0) && sudden_change(track) > 0;
  });
  if (origin == nullptr) return std::nullopt;
  const double change = sudden_change(*origin);
  Jump jump{origin, std::exp(change)};
  for (const Event& piece : origin->tensor->copies()) {
    const auto level = level_of(piece);
    if (level && (*level - origin->usual) / change > 0.6) jump.pieces.push_back(piece);
  }
  jump.on_some_ranks = ranks_of(jump.pieces) != origin->tensor->holders();
  return jump;
}

bool has_wild_activation(const Sizes& sizes) {
  return std::ranges::any_of(sizes.current(), [](const Track* track) {
    return is_forward(*track) && track->is_settled() &&
           *track->level - track->usual > std::max(std::log(10.0), 12 * track->noise);
  });
}

std::optional<Growth> find_growth(const Sizes& sizes) {
  for (const int64_t marks : {2, 4, 8, 15}) {
    const auto growth = [&](const Track& track) { return growth_over(track, marks); };
    const Track* origin = first_origin(sizes, growth, [&](const Track& track, double own) {
      const auto start = track.earlier(marks);
      // Healthy activations grow most at first, and then ever more slowly.
      const auto before = track.earlier(std::min(2 * marks, (track.steps - 1) / Track::interval));
      return is_forward_activation(track) && start && before && own > std::log(2.0) &&
             track.steps > (marks + 2) * Track::interval &&
             growth(track) > 2 * (*start - *before) && growth(track) > 0;
    });
    if (origin == nullptr) continue;
    // It may have gone on for longer than it took to notice.
    int64_t span = marks;
    const double pace = growth(*origin) / static_cast<double>(marks);
    while (origin->earlier(span + 1) &&
           *origin->earlier(span) - *origin->earlier(span + 1) > pace / 2)
      ++span;
    Growth found{origin, span * Track::interval + (origin->steps - 1) % Track::interval + 1,
                 std::exp(*origin->level - *origin->earlier(span))};
    for (int64_t back = span; back > 0; back -= (span + 4) / 5)
      found.sizes.push_back(std::exp(*origin->earlier(back)));
    found.sizes.push_back(std::exp(*origin->level));
    found.ends_in_softmax = ends_in_softmax(sizes, *origin, marks);
    return found;
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
