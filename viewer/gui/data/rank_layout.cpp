#include "viewer/gui/data/rank_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace rankscope::gui {
namespace {

constexpr int64_t longest_row = 32;

// Indices of the dimensions in use, innermost first.
std::vector<size_t> axes_of(const OpenRun& run, bool by_experts) {
  constexpr std::array<std::string_view, 3> inner{"tp", "cp", "dp"};
  std::vector<size_t> axes;
  for (size_t i = 0; i < run.dimensions.size(); ++i) {
    const std::string& name = run.dimensions[i].name;
    if (by_experts ? name == "ep" || name == "pp" : name != "ep") axes.push_back(i);
  }
  std::ranges::stable_sort(axes, {}, [&](size_t axis) {
    const std::string& name = run.dimensions[axis].name;
    return std::pair(name == "pp", std::ranges::find(inner, name) - inner.begin());
  });
  return axes;
}

// In rank order, in rows whose length is a power of two.
void wrap(RankBlock& block) {
  int length = 8;
  while (length < longest_row && length * length < std::ssize(block.cells)) length *= 2;
  for (int i = 0; i < std::ssize(block.cells); ++i)
    block.cells[i] = {block.cells[i].rank, i % length, i / length};
}

// Ranks with equal coordinates, such as the replicas of an expert, go below one another.
void separate(RankBlock& block) {
  std::set<std::pair<int, int>> taken;
  for (RankCell& cell : block.cells) {
    while (!taken.emplace(cell.column, cell.row).second) ++cell.row;
    block.columns = std::max(block.columns, cell.column + 1);
    block.rows = std::max(block.rows, cell.row + 1);
  }
}

}  // namespace

RankLayout lay_out_ranks(const OpenRun& run, bool by_experts) {
  const std::vector<size_t> axes = axes_of(run, by_experts);
  const auto dimension = [&](size_t axis) { return run.dimensions[axes[axis]]; };
  const bool wrapped = axes.empty() || dimension(0).size > longest_row;
  const bool has_rows =
      !wrapped && !by_experts && axes.size() > 1 && dimension(1).size <= longest_row;
  const size_t inner = std::min<size_t>(axes.size(), has_rows ? 2 : 1);

  std::map<std::vector<int64_t>, RankBlock> blocks;
  RankBlock unplaced;
  for (int64_t rank = 0; rank < std::ssize(run.ranks); ++rank) {
    const std::vector<int64_t>& at = run.ranks[rank].coordinates;
    const auto known = [&](size_t axis) {
      return axis < at.size() && at[axis] >= 0 && at[axis] < run.dimensions[axis].size;
    };
    if (!std::ranges::all_of(axes, known)) {
      unplaced.cells.push_back({rank});
      continue;
    }
    std::vector<int64_t> key;
    for (size_t i = axes.size(); i > inner; --i) key.push_back(at[axes[i - 1]]);
    RankBlock& block = blocks[key];
    for (size_t i = inner; block.cells.empty() && i < axes.size(); ++i)
      block.name += fmt::format("{}{} {}", i > inner ? ", " : "", dimension(i).name, at[axes[i]]);
    block.cells.push_back({rank, wrapped ? 0 : static_cast<int>(at[axes[0]]),
                           has_rows ? static_cast<int>(at[axes[1]]) : 0});
  }

  RankLayout layout;
  if (!axes.empty()) layout.across = dimension(0).name;
  if (has_rows) layout.down = dimension(1).name;
  if (axes.size() > inner + 1) layout.period = dimension(inner).size;
  for (auto& [key, block] : blocks) {
    if (wrapped) wrap(block);
    layout.blocks.push_back(std::move(block));
  }
  // The pane is wider than it is tall.
  if (has_rows && dimension(1).size > std::max<int64_t>(dimension(0).size, 4)) {
    std::swap(layout.across, layout.down);
    for (RankBlock& block : layout.blocks) {
      for (RankCell& cell : block.cells) std::swap(cell.column, cell.row);
    }
  }
  if (!unplaced.cells.empty()) {
    unplaced.name = "unplaced";
    wrap(unplaced);
    layout.blocks.push_back(std::move(unplaced));
  }
  for (RankBlock& block : layout.blocks) separate(block);
  return layout;
}

}  // namespace rankscope::gui
