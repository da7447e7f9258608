// Every rank in its place in the parallel layout, coloured by its state at the cursor.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "viewer/analysis/words.h"
#include "viewer/gui/rank_layout.h"
#include "viewer/gui/widgets.h"

namespace rankscope::gui {
namespace {

constexpr size_t health_count = 6;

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

struct Arrangement {
  float cell = 0;  // from one rank to the next
  ImVec2 block;    // from one block to the next
  size_t per_line = 1;
  bool named = false;
  float height = 0;
};

// The largest cells that fit. Blocks lose their names before cells become too small to hit.
Arrangement fit(const RankLayout& layout, ImVec2 room) {
  int columns = 1;
  int rows = 1;
  float name_width = 0;
  for (const RankBlock& block : layout.blocks) {
    columns = std::max(columns, block.columns);
    rows = std::max(rows, block.rows);
  }
  if (layout.blocks.size() > 1) {
    for (const RankBlock* block : {&layout.blocks.front(), &layout.blocks.back()})
      name_width = std::max(name_width, text_size(block->name).x);
  }
  Arrangement best;
  for (const bool named : {name_width > 0, false}) {
    const auto smallest = static_cast<int>(em(named ? 0.9F : 0.35F));
    for (auto size = static_cast<int>(em(3)); size >= smallest; --size) {
      const auto cell = static_cast<float>(size);
      const float gap = named ? em(0.6F) : std::floor(cell / 2);
      best = {cell,
              {std::max(columns * cell, named ? name_width : 0) + gap,
               rows * cell + (named ? em(1.35F) : gap)},
              1,
              named};
      best.per_line = std::max<size_t>(1, static_cast<size_t>((room.x + gap) / best.block.x));
      if (best.per_line > layout.period) best.per_line -= best.per_line % layout.period;
      const size_t lines = (layout.blocks.size() + best.per_line - 1) / best.per_line;
      best.height = lines * best.block.y - (named ? 0 : gap);
      if (best.height <= room.y && best.block.x - gap <= room.x) return best;
    }
  }
  return best;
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
    draw_map(frame);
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
    heading(frame, "Ranks");
    if (!experts) {
      view_ = 0;
      return;
    }
    ImGui::SameLine();
    choice(frame, "ranks.view", std::array{"Dense", "Experts"}, view_);
    hint("Arrange the ranks by TP, CP and DP, or by EP");
  }

  static void draw_legend(Frame& frame) {
    std::array<analysis::Ranks, health_count> ranks;
    for (int64_t rank = 0; rank < std::ssize(frame.state.ranks); ++rank)
      ranks.at(static_cast<size_t>(frame.state.ranks[rank].health)).push_back(rank);
    label("");
    for (size_t i = 0; i < health_count; ++i) {
      if (ranks[i].empty()) continue;
      const auto health = static_cast<Health>(i);
      const std::string text = fmt::format("{} {}", ranks[i].size(), name_of(health));
      const float width = em(1.5F) + text_size(text).x;
      if (ImGui::GetItemRectSize().x == 0) {
        ImGui::SameLine(0, 0);
      } else {
        same_line_if_fits(width);
      }
      const ImVec2 at = ImGui::GetCursorScreenPos();
      const ImU32 fill = frame.theme.of(health);
      ImGui::GetWindowDrawList()->AddRectFilled(at, {at.x + em(), at.y + em()}, fill, em(0.15F));
      draw_mark(health, {at.x + em(0.5F), at.y + em(0.5F)}, em(0.25F), ink_on(fill));
      draw_text({at.x + em(1.25F), at.y}, frame.theme.faint, text);
      ImGui::Dummy({width, em()});
      if (ImGui::IsItemHovered()) tooltip(analysis::name_ranks(ranks[i]));
      if (frame.probe.enabled)
        frame.probe.show(fmt::format("ranks.{}", name_of(health)), analysis::list_of(ranks[i]));
    }
  }

  void draw_map(Frame& frame) const {
    const ImVec2 origin = ImGui::GetCursorScreenPos();
    const Arrangement at = fit(layout_, ImGui::GetContentRegionAvail());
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
                  {corner.x + cell.column * at.cell, corner.y + cell.row * at.cell}, at.cell);
      }
    }
    ImGui::Dummy({right - origin.x, at.height});
  }

  static void draw_rank(Frame& frame, int64_t rank, ImVec2 min, float pitch) {
    const float size = pitch - (pitch > em() ? std::floor(em(0.15F)) : 1);
    const ImVec2 max{min.x + size, min.y + size};
    const RankState& state = state_of(frame.state, rank);
    const ImU32 fill = frame.theme.of(state.health);
    const bool roomy = size >= em(1.2F);
    ImDrawList& list = *ImGui::GetWindowDrawList();
    list.AddRectFilled(min, max, fill, roomy ? em(0.2F) : 0);
    const bool marked = state.health != Health::healthy && state.health != Health::unrecorded;
    const std::string number = roomy ? std::to_string(rank) : "";
    const float number_width = text_size(number).x;
    const bool both = marked && size >= em(1.9F) && number_width < size;
    const float middle = min.x + size / 2;
    if (roomy && number_width < size && (both || !marked)) {
      draw_text({middle - number_width / 2, min.y + (size - em(both ? 1.6F : 1)) / 2},
                state.health == Health::unrecorded ? frame.theme.faint : ink_on(fill), number);
    }
    if (marked && size >= em(0.5F)) {
      draw_mark(state.health, {middle, min.y + size / 2 + (both ? em(0.55F) : 0)},
                both ? em(0.22F) : size / 4, ink_on(fill));
    }
    const bool hovered =
        ImGui::IsWindowHovered() && ImGui::IsMouseHoveringRect(min, {min.x + pitch, min.y + pitch});
    if (frame.state.selection.rank == rank || hovered) {
      const float weight = std::max(1.0F, std::floor(em(roomy ? 0.14F : 0.07F)));
      const auto ring = [&](float inset, ImU32 colour) {
        list.AddRect({min.x + inset, min.y + inset}, {max.x - inset, max.y - inset}, colour,
                     roomy ? em(0.15F) : 0, 0, weight);
      };
      if (roomy) ring(weight, frame.theme.background);
      ring(0, frame.state.selection.rank == rank ? frame.theme.cursor : frame.theme.accent);
    }
    if (frame.probe.enabled) frame.probe.area(fmt::format("ranks.cell.{}", rank), min, max);
    if (!hovered) return;
    const RankInfo& info = frame.run().ranks[rank];
    const std::string text =
        fmt::format("{}{}{}\n{}{}{}", info.name, info.host.empty() ? "" : " on ", info.host,
                    name_of(state.health), state.doing.empty() ? "" : ": ", state.doing);
    tooltip(text);
    frame.probe.show("ranks.tooltip", text);
    if (ImGui::IsMouseClicked(ImGuiMouseButton_Left)) frame.state.select_rank(rank);
  }

  int view_ = 0;
  RankLayout layout_;
  std::string laid_out_for_;
};

}  // namespace

std::unique_ptr<Pane> make_rank_map_pane() { return std::make_unique<RankMapPane>(); }

}  // namespace rankscope::gui
