#include "runtime/parallel/layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "formats/base/input_error.h"

namespace rankscope::runtime {
namespace {

constexpr int64_t max_world_size = 1 << 20;

struct GroupKind {
  const char* name;
  // The coordinates that its members have in common.
  std::vector<int Coordinates::*> shared;
};

const GroupKind& kind_of(Group group) {
  using C = Coordinates;
  static const std::array<GroupKind, group_count> kinds = {{
      {"self", {&C::tp, &C::cp, &C::dp, &C::pp}},
      {"world", {}},
      {"tp", {&C::cp, &C::dp, &C::pp}},
      {"cp", {&C::tp, &C::dp, &C::pp}},
      {"dp", {&C::tp, &C::cp, &C::pp}},
      {"pp", {&C::tp, &C::cp, &C::dp}},
      {"tp-cp", {&C::dp, &C::pp}},
      {"dp-cp", {&C::tp, &C::pp}},
      {"tp-dp-cp", {&C::pp}},
      {"tp-pp", {&C::cp, &C::dp}},
      {"ep", {&C::edp, &C::pp}},
      {"edp", {&C::ep, &C::pp}},
      {"embedding-dp-cp", {&C::tp}},
  }};
  return kinds.at(static_cast<size_t>(group));
}

bool together(Group group, const Coordinates& a, const Coordinates& b, int stages) {
  const auto at_an_end = [stages](int stage) { return stage == 0 || stage == stages - 1; };
  if (group == Group::embedding_dp_cp && !(at_an_end(a.pp) && at_an_end(b.pp))) return false;
  return std::ranges::all_of(kind_of(group).shared, [&](auto axis) { return a.*axis == b.*axis; });
}

}  // namespace

const char* name_of(Group group) { return kind_of(group).name; }

Layout Layout::resolve(const LayoutOptions& options, std::optional<int> world_size) {
  const int64_t model_ranks = int64_t{options.tp} * options.cp * options.pp;
  const std::string product =
      fmt::format("--tp {} x --cp {} x --pp {}", options.tp, options.cp, options.pp);
  if (model_ranks > max_world_size || model_ranks * options.dp.value_or(1) > max_world_size) {
    throw InputError(fmt::format("{} x --dp {} is more than the limit of {} ranks", product,
                                 options.dp.value_or(1), max_world_size));
  }
  if (world_size && options.dp && model_ranks * *options.dp != *world_size) {
    throw InputError(fmt::format("{} x --dp {} needs {} ranks, but the launcher started {}",
                                 product, *options.dp, model_ranks * *options.dp, *world_size));
  }
  if (world_size && *world_size % model_ranks != 0) {
    throw InputError(fmt::format("{} needs a multiple of {} ranks, but the launcher started {}",
                                 product, model_ranks, *world_size));
  }
  return {.tp = options.tp,
          .cp = options.cp,
          .dp = world_size ? static_cast<int>(*world_size / model_ranks) : options.dp.value_or(1),
          .pp = options.pp,
          .ep = options.ep,
          // As in Megatron, it means nothing without TP.
          .sequence_parallel = options.sequence_parallel && options.tp > 1,
          .cp_comm = options.cp_comm};
}

Coordinates Layout::coordinates(int rank) const {
  const int in_stage = rank % stage_size();
  return {.tp = rank % tp,
          .cp = rank / tp % cp,
          .dp = in_stage / (tp * cp),
          .pp = rank / stage_size(),
          .ep = in_stage % ep,
          .edp = in_stage / ep};
}

std::vector<int> Layout::members(Group group, int rank) const {
  const Coordinates own = coordinates(rank);
  std::vector<int> result;
  for (int other = 0; other < world_size(); ++other) {
    if (other == rank || together(group, own, coordinates(other), pp)) result.push_back(other);
  }
  return result;
}

std::string Layout::describe() const {
  if (world_size() == 1) return "1 rank";
  std::vector<std::string> parts;
  for (const auto& [name, size] :
       {std::pair{"tp", tp}, {"cp", cp}, {"dp", dp}, {"pp", pp}, {"ep", ep}}) {
    if (size > 1) parts.push_back(fmt::format("{} {}", name, size));
  }
  if (sequence_parallel) parts.emplace_back("sp");
  return fmt::format("{} ranks ({})", world_size(), fmt::join(parts, ", "));
}

Share share_of(int64_t total, int parts, int index) {
  const int64_t start = total * index / parts;
  return {start, total * (index + 1) / parts - start};
}

}  // namespace rankscope::runtime
