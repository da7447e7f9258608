// The inspector's tables and plots of one tensor.
#pragma once

#include "viewer/gui/data/inspect/batch.h"
#include "viewer/gui/data/inspect/catalog.h"
#include "viewer/gui/data/inspect/tensor.h"
#include "viewer/gui/panes/common.h"

namespace rankscope::gui {

struct Figure {
  std::string name;
  std::string text;
  Tone tone = Tone::plain;
};

std::vector<Figure> figures_of(const inspect::Statistics& statistics);
void draw_figures(Frame& frame, const inspect::Statistics& statistics, float width);

// What is wrong with the tensor, in a sentence; empty if nothing is.
std::string alert_of(const inspect::TensorDetail& detail);

Table table_of(const inspect::Catalog& catalog);
Table table_of(const std::vector<inspect::ShardRow>& pieces);

// Returns the step that was clicked. With `fit`, the axes are set to show everything.
std::optional<int64_t> draw_history(Frame& frame, const inspect::History& history, int64_t step,
                                    ImVec2 size, bool fit);

// Returns the piece that was clicked.
std::optional<size_t> draw_areas(Frame& frame, const inspect::TensorDetail& detail, float height);

void draw_histogram(Frame& frame, const inspect::Histogram& histogram, ImVec2 size);

// A microbatch's lanes over one axis of tokens. Returns the rank of the span that was clicked.
std::optional<int64_t> draw_strip(Frame& frame, const inspect::BatchStrip& strip,
                                  inspect::Window& window);

}  // namespace rankscope::gui
