// Every rank in its place in the parallel layout, coloured by its state at the cursor.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/gui/data/rank_layout.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

constexpr Health legend_order[] = {Health::healthy, Health::non_finite, Health::diverged,
                                   Health::waiting, Health::dead,       Health::unrecorded};

const RankState& state_of(const State& state, int64_t rank) {
  static const RankState unknown;
  return rank < std::ssize(state.ranks) ? state.ranks[rank] : unknown;
}

// Each state has a shape too, for those who cannot tell the colours apart.
void draw_mark(Health health, ImVec2 centre, float radius, ImU32 ink) {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  const float weight = std::max(1.0F, radius * 0.45F);
  const auto line = [&](float x0, float y0, float x1, float y1) {
    list.AddLine({centre.x + x0 * radius - 0.5F, centre.y + y0 * radius - 0.5F},
                 {centre.x + x1 * radius - 0.5F, centre.y + y1 * radius - 0.5F}, ink, weight);
  };
  if (health == Health::dead) {
    line(-1, -1, 1, 1);
    line(-1, 1, 1, -1);
  } else if (health == Health::waiting) {
    line(-0.5F, -1, -0.5F, 1);
    line(0.5F, -1, 0.5F, 1);
  } else if (health == Health::non_finite) {
    list.AddTriangleFilled({centre.x, centre.y - radius}, {centre.x + radius, centre.y + radius},
                           {centre.x - radius, centre.y + radius}, ink);
  } else if (health == Health::diverged) {
    list.AddNgonFilled(centre, radius * 1.2F, ink, 4);
  }
}

// The ranks that the open finding blames. A rank can be at fault, and yet look healthy.
const analysis::Ranks& blamed_ranks(const Frame& frame) {
  static const analysis::Ranks none;
  const std::optional<size_t> index = frame.state.open_finding;
  if (!index || frame.shows_reference()) return none;
  return frame.session->report.findings.at(*index).ranks;
}

void draw_blame(const Theme& theme, ImVec2 min, float size) {
  const float leg = std::max(size * 0.4F, std::min(size, em(0.4F)));
  for (const auto& [length, colour] :
       {std::pair{leg + em(0.14F), theme.background}, {leg, theme.error}}) {
    ImGui::GetWindowDrawList()->AddTriangleFilled(min, {min.x + length, min.y},
                                                  {min.x, min.y + length}, colour);
  }
}

struct Arrangement {
  float cell = 0;  // from one rank to the next
  ImVec2 block;    // from one block to the next
  size_t per_line = 1;
  bool named = false;
  float height = 0;
  bool fits = false;
};

// The largest cells that fit, or else the smallest that can still be hit.
Arrangement fit(const RankLayout& layout, ImVec2 room, bool named) {
  int columns = 1;
  int rows = 1;
  for (const RankBlock& block : layout.blocks) {
    columns = std::max(columns, block.columns);
    rows = std::max(rows, block.rows);
  }
  const float name_width = named ? std::max(text_size(layout.blocks.front().name).x,
                                            text_size(layout.blocks.back().name).x)
                                 : 0;
  Arrangement best{.named = named};
  for (auto size = static_cast<int>(em(3)); size >= std::max(em(0.25F), 2.0F) && !best.fits;
       --size) {
    best.cell = static_cast<float>(size);
    const float gap = named ? em(0.6F) : std::floor(best.cell / 2);
    best.block = {std::max(columns * best.cell, name_width) + gap,
                  rows * best.cell + (named ? em(1.35F) : gap)};
    best.per_line =
        std::max<size_t>(1, static_cast<size_t>(std::max(room.x + gap, 0.0F) / best.block.x));
    if (best.per_line > layout.period) best.per_line -= best.per_line % layout.period;
    const size_t lines = (layout.blocks.size() + best.per_line - 1) / best.per_line;
    best.height = lines * best.block.y - (named ? em(0.2F) : gap);
    best.fits = best.height <= room.y && best.block.x - gap <= room.x;
  }
  return best;
}

// Blocks have names unless those would leave much smaller cells.
Arrangement fit(const RankLayout& layout, ImVec2 room) {
  const Arrangement plain = fit(layout, room, false);
  if (layout.blocks.size() < 2) return plain;
  const Arrangement named = fit(layout, room, true);
  return named.fits && named.cell >= std::min(em(0.9F), 0.6F * plain.cell) ? named : plain;
}

class RankMapPane : public Pane {
 public:
  void draw(Frame& frame) override {
    const OpenRun& run = frame.run();
    heading_row(frame);
    if (const std::string key = frame.run_key() + std::to_string(view_) + run.layout;
        key != laid_out_for_) {
      layout_ = lay_out_ranks(run, view_ == 1);
      laid_out_for_ = key;
    }
    std::string axes = layout_.across.empty() ? "" : layout_.across + " across";
    if (!layout_.down.empty()) axes += ", " + layout_.down + " down";
    ImGui::SameLine();
    fitted(axes, frame.theme.faint);
    frame.probe.show("ranks.axes", axes);

    draw_legend(frame);
    ImGui::BeginChild("map", {}, 0, ImGuiWindowFlags_HorizontalScrollbar);
    ImGui::GetWindowDrawList()->ChannelsSplit(2);
    draw_map(frame);
    ImGui::GetWindowDrawList()->ChannelsMerge();
    ImGui::EndChild();
  }

  [[nodiscard]] std::string as_text(const Frame& frame) const override {
    Table table{{{"Rank"}, {"Host"}, {"State"}, {"Doing"}}};
    for (int64_t rank = 0; rank < std::ssize(frame.run().ranks); ++rank) {
      const RankInfo& info = frame.run().ranks[rank];
      const RankState& state = state_of(frame.state, rank);
      table.rows.push_back(
          {{info.name}, {info.host}, {std::string(name_of(state.health))}, {state.doing}});
    }
    return table_text(table);
  }

 private:
  void heading_row(Frame& frame) {
    const auto& dimensions = frame.run().dimensions;
    const bool experts = std::ranges::find(dimensions, "ep", &Dimension::name) != dimensions.end();
    if (experts) ImGui::AlignTextToFramePadding();
    heading(frame.theme, "Ranks");
    if (!experts) {
      view_ = 0;
      return;
    }
    ImGui::SameLine();
    choice(frame, "ranks.view", std::array{"Dense", "Experts"}, view_);
    hint("Arrange the ranks by TP, CP and DP, or by EP");
  }

  static void draw_legend(Frame& frame) {
    const float top = ImGui::GetCursorPosY();
    std::map<Health, analysis::Ranks> ranks;
    for (int64_t rank = 0; rank < std::ssize(frame.state.ranks); ++rank)
      ranks[frame.state.ranks[rank].health].push_back(rank);
    label("");
    const auto entry = [&](std::string_view name, const analysis::Ranks& members) {
      const std::string text = fmt::format("{} {}", members.size(), name);
      const float width = em(1.4F) + text_size(text).x;
      if (ImGui::GetItemRectSize().x == 0) {
        ImGui::SameLine(0, 0);
      } else {
        same_line_if_fits(width);
      }
      const ImVec2 at = ImGui::GetCursorScreenPos();
      draw_text({at.x + em(1.25F), at.y}, frame.theme.faint, text);
      ImGui::Dummy({width, em()});
      if (ImGui::IsItemHovered()) tooltip(analysis::name_ranks(members));
      if (frame.probe.enabled)
        frame.probe.show(fmt::format("ranks.{}", name), analysis::list_of(members));
      return at;
    };
    if (const analysis::Ranks& blamed = blamed_ranks(frame); !blamed.empty()) {
      const ImVec2 at = entry("at fault", blamed);
      draw_blame(frame.theme, {at.x + em(0.1F), at.y + em(0.1F)}, em(2.2F));
    }
    for (const Health health : legend_order) {
      if (!ranks.contains(health)) continue;
      const ImVec2 at = entry(name_of(health), ranks[health]);
      const ImU32 fill = frame.theme.of(health);
      ImGui::GetWindowDrawList()->AddRectFilled(at, {at.x + em(), at.y + em()}, fill, em(0.15F));
      draw_mark(health, {at.x + em(0.5F), at.y + em(0.5F)}, em(0.25F), ink_on(fill));
    }
    // Two lines are kept for it, so that the map does not jump about during a replay.
    ImGui::SetCursorPosY(
        std::max(ImGui::GetCursorPosY(), top + 2 * ImGui::GetTextLineHeightWithSpacing()));
  }

  void draw_map(Frame& frame) const {
    const ImVec2 origin = ImGui::GetCursorScreenPos();
    const Arrangement at = fit(layout_, ImGui::GetContentRegionAvail());
    const float widest_number = text_size(std::to_string(std::ssize(frame.run().ranks) - 1)).x;
    float right = origin.x + 1;
    for (size_t i = 0; i < layout_.blocks.size(); ++i) {
      const RankBlock& block = layout_.blocks[i];
      const size_t line = i / at.per_line;
      ImVec2 corner{std::floor(origin.x + (i % at.per_line) * at.block.x),
                    std::floor(origin.y + line * at.block.y)};
      right = std::max(right, corner.x + block.columns * at.cell);
      if (!ImGui::IsRectVisible(corner, {corner.x + at.block.x, corner.y + at.block.y})) continue;
      if (at.named) {
        draw_fitted(corner, at.block.x, frame.theme.faint, block.name);
        corner.y += std::floor(em(1.15F));
      }
      for (const RankCell& cell : block.cells) {
        draw_rank(frame, cell.rank,
                  {corner.x + cell.column * at.cell, corner.y + cell.row * at.cell}, at.cell,
                  widest_number);
      }
    }
    ImGui::Dummy({right - origin.x, at.height});
  }

  static void draw_rank(Frame& frame, int64_t rank, ImVec2 min, float pitch, float widest_number) {
    const float size = pitch - (pitch > em() ? std::floor(em(0.15F)) : 1);
    const ImVec2 max{min.x + size, min.y + size};
    const RankState& state = state_of(frame.state, rank);
    const ImU32 fill = frame.theme.of(state.health);
    const bool roomy = size >= std::max(em(1.1F), widest_number);
    ImDrawList& list = *ImGui::GetWindowDrawList();
    list.AddRectFilled(min, max, fill, roomy ? em(0.2F) : 0);
    const bool marked = state.health != Health::healthy && state.health != Health::unrecorded;
    const std::string number = roomy ? std::to_string(rank) : "";
    const float number_width = text_size(number).x;
    const bool both = marked && size >= em(1.9F);
    const float middle = min.x + size / 2;
    if (roomy && (both || !marked)) {
      draw_text({middle - number_width / 2, min.y + (size - em(both ? 1.6F : 1)) / 2},
                state.health == Health::unrecorded ? frame.theme.faint : ink_on(fill), number);
    }
    if (marked && size >= em(0.5F)) {
      draw_mark(state.health, {middle, min.y + size / 2 + (both ? em(0.55F) : 0)},
                both ? em(0.22F) : size / 4, ink_on(fill));
    }
    const bool hovered =
        ImGui::IsWindowHovered() && ImGui::IsMouseHoveringRect(min, {min.x + pitch, min.y + pitch});
    const bool is_selected = frame.state.selection.rank == rank;
    const ImU32 outline = is_selected ? frame.theme.cursor : frame.theme.accent;
    const float weight = std::max(1.0F, std::floor(em(0.14F)));
    if ((is_selected || hovered) && size < em(0.9F)) {
      // An outline would hide so small a cell. The ring goes on top of its neighbours.
      list.ChannelsSetCurrent(1);
      list.AddCircle({middle, min.y + size / 2}, size + weight, outline, 0, weight);
      list.ChannelsSetCurrent(0);
    } else if (is_selected || hovered) {
      for (const auto& [inset, colour] :
           {std::pair{weight, frame.theme.background}, {0, outline}}) {
        list.AddRect({min.x + inset, min.y + inset}, {max.x - inset, max.y - inset}, colour,
                     em(0.15F), 0, weight);
      }
    }
    if (analysis::has_rank(blamed_ranks(frame), rank)) draw_blame(frame.theme, min, size);
    if (frame.probe.enabled) frame.probe.area(fmt::format("ranks.cell.{}", rank), min, max);
    if (!hovered) return;
    const RankInfo& info = frame.run().ranks[rank];
    const std::string text =
        fmt::format("{}{}{}\n{}{}{}", info.name, info.host.empty() ? "" : " on ", info.host,
                    name_of(state.health), state.doing.empty() ? "" : ": ", state.doing);
    const std::optional<int64_t> selected = frame.state.selection.rank;
    const bool comparable = selected && selected != rank && info.recorded;
    tooltip(comparable ? fmt::format("{}\nRight click compares it with rank {}.", text, *selected)
                       : text);
    frame.probe.show("ranks.tooltip", text);
    if (ImGui::IsMouseClicked(ImGuiMouseButton_Left)) frame.state.select_rank(rank);
    if (comparable && ImGui::IsMouseClicked(ImGuiMouseButton_Right))
      frame.state.compare_with = rank;
  }

  int view_ = 0;
  RankLayout layout_;
  std::string laid_out_for_;
};

}  // namespace

std::unique_ptr<Pane> make_rank_map_pane() { return std::make_unique<RankMapPane>(); }

}  // namespace rankscope::gui
