// The tensors of the step at the cursor, and five views of the selected one.
#include <fmt/format.h>

#include <limits>

#include "viewer/findings/phrases.h"
#include "viewer/gui/panes/inspector_heat_map.h"
#include "viewer/gui/panes/inspector_views.h"
#include "viewer/gui/widgets/table_view.h"

namespace rankscope::gui {
namespace {

using inspect::TensorDetail;

enum View { statistics, pieces, profile, values, batch };
constexpr const char* view_names[] = {"Statistics", "Pieces", "Token profile", "Values", "Batch"};

class InspectorPane final : public Pane {
 public:
  void update(Frame& frame) override {
    const analysis::Finding* finding = newly_selected_finding(frame, opened_);
    if (finding == nullptr) return;
    const bool of_batch = inspect::describes_batch(finding->place.tensor) ||
                          finding->kind == analysis::Kind::index_out_of_range;
    view_ = of_batch                                            ? batch
            : finding->kind == analysis::Kind::replica_mismatch ? pieces
                                                                : statistics;
  }

  void draw(Frame& frame) override {
    const int64_t step = step_in_view(frame);
    const std::optional<int64_t> rank = frame.state.selection.rank;
    // A list that covers the rank is kept.
    const auto& known = catalogs_.last();
    if (known && rank && !known->every_rank && !analysis::has_rank(known->ranks, *rank)) {
      listed_rank_ = rank;
    }
    if (!known) listed_rank_ = listed_rank_ ? listed_rank_ : rank;
    const auto catalog =
        latest(frame, "inspector.empty", catalogs_,
               fmt::format("{}{} {}", frame.run_key(), step, listed_rank_.value_or(-1)),
               [source = source_of(frame.run()), step, around = listed_rank_](Job& job) {
                 return inspect::list_tensors(source, step, around, effort_of(job));
               });
    if (!catalog) return;
    if (catalog->entries.empty()) {
      details_shown_ = nullptr;
      empty_state(frame, "inspector.empty", catalog->why_empty);
      return;
    }
    follow_selection(frame, catalog);
    const float width = std::clamp(ImGui::GetContentRegionAvail().x * 0.35F, em(12), em(27));
    if (ImGui::BeginChild("list", {width, 0})) draw_list(frame);
    ImGui::EndChild();
    ImGui::SameLine(0, em(0.7F));
    if (ImGui::BeginChild("tensor")) draw_tensor(frame);
    ImGui::EndChild();
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    if (!details_shown_) return "";
    const TensorDetail& detail = *details_shown_;
    std::string text = fmt::format("{}\n{}\n", detail.query.tensor.title(), subtitle(detail));
    if (const std::string alert = alert_of(detail); !alert.empty()) text += alert + "\n";
    for (const Figure& figure : figures_of(detail.statistics)) {
      text += fmt::format("{}\t{}\n", figure.name, figure.text);
    }
    if (view_ == batch && batches_.last()) {
      for (const inspect::Lane& lane : batches_.last()->lanes) {
        text += fmt::format("{}\t{}\n", lane.name, lane.summary);
      }
    }
    return text + "\n" + table_text(piece_table_);
  }

  [[nodiscard]] std::vector<Shortcut> shortcuts() const override {
    return {{"Wheel, drag", "Zoom and pan a heat map or the batch"},
            {"Shift, Ctrl + wheel", "Zoom a heat map only across, or only down"},
            {"Double click", "Show all of it again"}};
  }

 private:
  static std::string subtitle(const TensorDetail& detail) {
    return moment_of(detail.query.tensor, detail.query.step) + "; " + detail.kind;
  }

  void follow_selection(const Frame& frame,
                        const std::shared_ptr<const inspect::Catalog>& catalog) {
    if (catalog == catalog_ && frame.state.revision == revision_) return;
    if (catalog != catalog_) {
      catalog_ = catalog;
      list_table_ = table_of(*catalog);
    }
    revision_ = frame.state.revision;
    const Selection& selection = frame.state.selection;
    // A place does not tell the two sides of a reduction apart.
    const auto same = std::ranges::find(catalog->entries, query_.tensor, &inspect::Entry::tensor);
    const bool kept = same != catalog->entries.end() && same->tensor.is_at(selection.place) &&
                      selection.record == 0 && !selection.finding;
    entry_ = kept ? same - catalog->entries.begin()
                  : *catalog->find(selection.place, selection.rank, selection.record);
    const inspect::Entry& entry = catalog->entries[entry_];
    const inspect::Holder& holder = entry.holder(selection.rank, selection.place.microbatch);
    if (entry.tensor != query_.tensor) {
      heat_view_ = profile_view_ = column_view_ = {};
      every_rank_ = every_step_ = false;
    }
    query_ = {entry.tensor, catalog->step, holder.rank, holder.microbatch};
  }

  void select(Frame& frame, int64_t rank, int64_t microbatch, uint64_t record) const {
    frame.state.select({rank, place_of(query_.tensor, query_.step, microbatch), record});
  }

  void draw_list(Frame& frame) {
    const auto clicked = list_.draw(frame, "inspector.list", list_table_, {.selected = entry_});
    if (!clicked) return;
    const inspect::Entry& entry = catalog_->entries[*clicked];
    const Selection& now = frame.state.selection;
    const inspect::Holder& holder = entry.holder(now.rank, now.place.microbatch);
    frame.state.select(
        {holder.rank, place_of(entry.tensor, catalog_->step, holder.microbatch), holder.record});
    if (view_ == batch && !entry.is_batch) view_ = statistics;
  }

  [[nodiscard]] std::string tensor_key(const Frame& frame) const {
    return fmt::format("{}{} {}", frame.run_key(), every_rank_, key_of(query_));
  }

  [[nodiscard]] uint64_t bytes_to_read() const {
    return every_rank_ ? std::numeric_limits<uint64_t>::max() : inspect::Effort().bytes;
  }

  void draw_tensor(Frame& frame) {
    const std::string key = tensor_key(frame);
    const auto work = [source = source_of(frame.run()), query = query_,
                       bytes = bytes_to_read()](Job& job) {
      return inspect::describe_tensor(source, query, effort_of(job, bytes));
    };
    // Reading every rank can take long, so it ends when the selection moves on.
    if (every_rank_key_ != key && !std::exchange(every_rank_key_, "").empty()) details_.reset();
    if (every_rank_) every_rank_key_ = key;
    const auto shown = latest(frame, "inspector.empty", details_, key, work);
    if (!shown) return;
    if (shown != details_shown_) {
      details_shown_ = shown;
      piece_table_ = table_of(shown->pieces);
    }
    const TensorDetail& detail = *shown;
    if (!detail.problem.empty()) return empty_state(frame, "inspector.empty", detail.problem);
    draw_heading(frame, detail);
    if (view_ == statistics) draw_statistics(frame, detail);
    if (view_ == pieces) draw_pieces(frame, detail);
    if (view_ == profile) draw_profile(frame, detail);
    if (view_ == values) draw_values(frame);
    if (view_ == batch) draw_batch(frame);
  }

  void draw_heading(Frame& frame, const TensorDetail& detail) {
    const std::string title = detail.query.tensor.title();
    heading(frame.theme, title);
    const std::string below = subtitle(detail);
    same_line_if_fits(text_size(below).x);
    fitted(below, frame.theme.faint);
    frame.probe.show("inspector.tensor", title);
    frame.probe.show("inspector.kind", below);
    if (const std::string alert = alert_of(detail); !alert.empty()) {
      fitted(alert, frame.theme.error);
      frame.probe.show("inspector.alert", alert);
    } else if (detail.pending) {
      fitted("The device never delivered some of its fingerprints.", frame.theme.warning);
    } else if (const auto rank = frame.state.selection.rank;
               rank && detail.query.rank == query_.rank && rank != query_.rank) {
      const std::string absent = fmt::format("Rank {} recorded no piece of it; it is on {}.", *rank,
                                             analysis::name_ranks(detail.ranks));
      fitted(absent, frame.theme.warning);
      frame.probe.show("inspector.alert", absent);
    }
    choice(frame, "inspector.view", view_names, view_);
    frame.probe.show("inspector.view", view_names[view_]);
    if (detail.ranks_read == detail.ranks_recorded || view_ == batch) return;
    const std::string share =
        every_rank_
            ? fmt::format("Reading all ranks… {:.0f}%", 100 * std::max(details_.progress(), 0.0F))
            : fmt::format("From {} of {} ranks", detail.ranks_read,
                          analysis::with_commas(detail.ranks_recorded));
    same_line_if_fits(text_size(share).x + em(5));
    ImGui::AlignTextToFramePadding();
    label(share, frame.theme.warning);
    frame.probe.show("inspector.share", share);
    ImGui::SameLine();
    if (button(frame, "inspector.every_rank", every_rank_ ? "Stop" : "Read all")) {
      every_rank_ = !every_rank_;
    }
  }

  void draw_statistics(Frame& frame, const TensorDetail& detail) {
    draw_figures(frame, detail.statistics, em(11.5F));
    ImGui::SameLine(0, em(0.8F));
    if (ImGui::BeginChild("history")) draw_history_of(frame, detail);
    ImGui::EndChild();
  }

  void draw_history_of(Frame& frame, const TensorDetail& detail) {
    // A history is kept while it holds the step and the rank in view.
    inspect::Query& from = history_query_;
    const inspect::History* known = histories_.last().get();
    if (from.tensor != detail.query.tensor ||
        (known != nullptr && (!std::ranges::binary_search(known->steps_read, detail.query.step) ||
                              (known->only_rank && known->only_rank != detail.query.rank)))) {
      from = detail.query;
    }
    const std::string key = fmt::format("{}{} {} {}", frame.run_key(), every_step_,
                                        analysis::list_of(detail.ranks), key_of(from));
    const inspect::History* history = histories_.get_afresh(
        frame.jobs, key,
        [source = source_of(frame.run()), from, ranks = detail.ranks, all = every_step_](Job& job) {
          const inspect::Effort effort = effort_of(job, 2 * inspect::Effort().bytes);
          return inspect::follow_tensor(source, from, ranks, all, effort);
        });
    if (history == nullptr) {
      if (every_step_ && button(frame, "inspector.every_step", "Stop")) every_step_ = false;
      return pending(frame, "inspector.history", histories_);
    }
    if (history->points.empty()) {
      return empty_state(frame, "inspector.history", "No step has statistics of this tensor.");
    }
    std::string caption = history->every_step
                              ? "Over " + analysis::counted(std::ssize(history->points), "step")
                              : fmt::format("Over {} of {} steps", history->steps_read.size(),
                                            analysis::with_commas(std::ssize(frame.run().steps)));
    if (history->only_rank) {
      caption += fmt::format(", on rank {} alone", *history->only_rank);
    } else if (detail.ranks_read < detail.ranks_recorded) {
      caption += ", on " + analysis::name_ranks(detail.ranks);
    }
    frame.probe.show("inspector.history", caption);
    const float below = history->every_step ? ImGui::GetTextLineHeightWithSpacing()
                                            : ImGui::GetFrameHeightWithSpacing();
    const bool fit = std::exchange(fitted_key_, key) != key;
    const ImVec2 room = ImGui::GetContentRegionAvail();
    if (const auto step = draw_history(frame, *history, detail.query.step,
                                       {room.x, std::max(room.y - below, em(5))}, fit)) {
      frame.state.select({query_.rank, place_of(query_.tensor, *step, *query_.microbatch)});
    }
    if (!history->every_step) {
      if (button(frame, "inspector.every_step", "Read all")) every_step_ = true;
      ImGui::SameLine();
    }
    fitted(caption, history->every_step ? frame.theme.faint : frame.theme.warning);
  }

  void draw_pieces(Frame& frame, const TensorDetail& detail) {
    std::optional<size_t> clicked;
    if (detail.areas.empty()) {
      paragraph(
          "The trace does not say how these pieces fit together, so the statistics pool them.",
          frame.theme.faint);
    } else {
      clicked =
          draw_areas(frame, detail, std::max(ImGui::GetContentRegionAvail().y * 0.33F, em(2.5F)));
      fitted(
          fmt::format("Across: {}. Down: {}.", detail.tokens ? detail.row_axis : detail.column_axis,
                      detail.tokens ? detail.column_axis : detail.row_axis),
          frame.theme.faint);
    }
    const auto own = std::ranges::find_if(detail.pieces, [&](const inspect::ShardRow& piece) {
      return analysis::has_rank(piece.ranks, *query_.rank) && piece.microbatch == query_.microbatch;
    });
    TableView::Options options{.filter = false};
    if (own != detail.pieces.end()) options.selected = own - detail.pieces.begin();
    if (const auto row = piece_list_.draw(frame, "inspector.pieces", piece_table_, options)) {
      clicked = row;
    }
    if (!clicked) return;
    const inspect::ShardRow& piece = detail.pieces[*clicked];
    select(frame, piece.ranks.front(), piece.microbatch, piece.record);
  }

  void draw_profile(Frame& frame, const TensorDetail& detail) {
    const auto& rows = detail.rows.grid;
    const auto& columns = detail.columns.grid;
    if (!rows) return empty_state(frame, "inspector.empty", "This tensor has no fingerprint.");
    const inspect::Scale scale = inspect::Scale::of(*rows, 0);
    same_line_if_fits(em(rows->non_finite > 0 ? 19 : 11));
    draw_scale(frame, scale, rows.get());
    paragraph(detail.rows.caption, frame.theme.faint);
    frame.probe.show("inspector.caption", detail.rows.caption);
    const ImVec2 room = ImGui::GetContentRegionAvail();
    const float strip = columns ? em(2.8F) : 0;
    const float gutter = HeatMap::gutter_of(*rows);
    const float height = std::min(room.y - strip - ImGui::GetStyle().ItemSpacing.y,
                                  em(1.25F + 4 * static_cast<float>(rows->y.size)));
    profile_map_.draw(frame, "inspector.profile", rows, profile_view_, {{room.x, height}, scale});
    if (!columns) return;
    column_map_.draw(frame, "inspector.columns", columns, column_view_,
                     {{room.x, strip}, inspect::Scale::of(*columns, 0), gutter});
  }

  void draw_values(Frame& frame) {
    const auto read = [source = source_of(frame.run()), query = query_, whole = extent_ == 0,
                       bytes = bytes_to_read()](Job& job) {
      return inspect::load_values(source, query, whole, effort_of(job, bytes));
    };
    const inspect::Values* shown =
        values_.get_afresh(frame.jobs, fmt::format("{} {}", extent_, tensor_key(frame)), read);
    if (shown == nullptr) return pending(frame, "inspector.empty", values_);
    if (!shown->flags.empty()) {
      ImGui::Dummy({0, em()});
      paragraph(shown->problem, frame.theme.faint);
      return draw_capture_advice(frame, "inspector.capture", shown->flags, true);
    }
    constexpr const char* extents[] = {"Whole", "Piece"};
    constexpr const char* scales[] = {"Linear", "Log"};
    int extent = shown->whole || !shown->grid ? extent_ : 1;
    if (choice(frame, "inspector.extent", extents, extent)) {
      extent_ = extent;
      heat_view_ = {};
    }
    if (!shown->grid) return empty_state(frame, "inspector.empty", shown->problem);
    ImGui::SameLine(0, em(0.7F));
    choice(frame, "inspector.scale", scales, logarithmic_);
    ImGui::SameLine(0, em(0.7F));
    const inspect::Scale scale = inspect::Scale::of(*shown->grid, 6 * logarithmic_);
    draw_scale(frame, scale, shown->grid.get());
    const ImVec2 room = ImGui::GetContentRegionAvail();
    const float height = room.y - ImGui::GetTextLineHeightWithSpacing();
    const float side = std::clamp(room.x * 0.2F, em(9.5F), em(18));
    value_map_.draw(frame, "inspector.values", shown->grid, heat_view_,
                    {{room.x - side - em(0.8F), height}, scale});
    ImGui::SameLine(0, em(0.8F));
    draw_histogram(frame, shown->histogram, {side, std::max(height, em(3))});
    fitted(shown->caption, frame.theme.faint);
    frame.probe.show("inspector.caption", shown->caption);
  }

  void draw_batch(Frame& frame) {
    const Selection& selection = frame.state.selection;
    const std::optional<int64_t> rank = selection.rank ? selection.rank : query_.rank;
    const std::optional<int64_t> microbatch =
        selection.place.microbatch ? selection.place.microbatch : query_.microbatch;
    const auto strip =
        latest(frame, "inspector.empty", batches_,
               fmt::format("{}{} {} {}", frame.run_key(), query_.step, *rank, *microbatch),
               [source = source_of(frame.run()), step = query_.step, rank, microbatch](Job& job) {
                 return inspect::load_batch(source, step, rank, microbatch, effort_of(job));
               });
    if (!strip) return;
    if (!strip->problem.empty()) return empty_state(frame, "inspector.empty", strip->problem);
    const auto at = std::ranges::find(strip->microbatches, strip->microbatch);
    same_line_if_fits(em(11));
    if (button(frame, "inspector.batch.previous", "<", at != strip->microbatches.begin())) {
      select(frame, *rank, at[-1], 0);
    }
    ImGui::SameLine();
    label(fmt::format("Microbatch {}", strip->microbatch));
    hint(strip->caption);
    ImGui::SameLine();
    if (button(frame, "inspector.batch.next", ">", at + 1 != strip->microbatches.end())) {
      select(frame, *rank, at[1], 0);
    }
    frame.probe.show("inspector.caption", strip->caption);
    if (!strip->absent.empty()) {
      fitted("Without the share of " + analysis::name_ranks(strip->absent), frame.theme.warning);
    }
    if (const auto clicked = draw_strip(frame, *strip, strip_window_)) {
      select(frame, *clicked, strip->microbatch, 0);
    }
  }

  int view_ = statistics;
  uint64_t opened_ = 0;  // the selection whose finding chose the view
  uint64_t revision_ = 0;

  Lazy<inspect::Catalog> catalogs_;
  std::optional<int64_t> listed_rank_;
  std::shared_ptr<const inspect::Catalog> catalog_;
  Table list_table_;
  TableView list_;
  size_t entry_ = 0;
  inspect::Query query_;

  Lazy<TensorDetail> details_;
  std::shared_ptr<const TensorDetail> details_shown_;
  bool every_rank_ = false;
  std::string every_rank_key_;
  Table piece_table_;
  TableView piece_list_;

  Lazy<inspect::History> histories_;
  inspect::Query history_query_;
  std::string fitted_key_;
  bool every_step_ = false;

  HeatMap profile_map_;
  HeatMap column_map_;
  HeatView profile_view_;
  HeatView column_view_;

  Lazy<inspect::Values> values_;
  HeatMap value_map_;
  HeatView heat_view_;
  int extent_ = 0;
  int logarithmic_ = 0;

  Lazy<inspect::BatchStrip> batches_;
  inspect::Window strip_window_;
};

}  // namespace

std::unique_ptr<Pane> make_inspector_pane() { return std::make_unique<InspectorPane>(); }

}  // namespace rankscope::gui
