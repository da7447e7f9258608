// Keeps the timeline's model, and moves the shared cursor over it.
#pragma once

#include <array>

#include "viewer/gui/data/timeline/model.h"
#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

class TimelineReplay {
 public:
  // Where a request led.
  struct Landing {
    std::optional<timeline::Item> item;
    timeline::Time time = 0;
    timeline::Time context = 0;  // how much to show around it; 0 keeps the zoom
    bool ran_out = false;
  };
  // Runs in the background. `stop` is set when a later one takes its place.
  using Query = std::function<Landing(const timeline::Model&, const std::atomic<bool>& stop)>;

  // Carries out the state's requests, and keeps its cursor and its ranks current.
  void update(Frame& frame);

  // Selects what the query finds, once it has.
  void pick(Query query);
  // Selects at once.
  void land(Frame& frame, const Landing& landing);

  // Null until the trace's outline has been read.
  [[nodiscard]] const std::shared_ptr<const timeline::Model>& model() const { return model_; }
  [[nodiscard]] const std::string& error() const { return error_; }
  [[nodiscard]] timeline::Time time() const { return time_; }
  [[nodiscard]] const timeline::Position& position() const { return position_; }
  [[nodiscard]] const std::optional<timeline::Item>& item() const { return item_; }
  [[nodiscard]] bool picking() const { return static_cast<bool>(pick_); }
  [[nodiscard]] bool found_nothing() const { return found_nothing_; }
  // The latest landing, once, for the view to follow.
  std::optional<Landing> take_landing() { return std::exchange(landing_, std::nullopt); }

 private:
  using Work = std::function<Landing(const timeline::Model&)>;

  // The request that is being carried out.
  struct Task {
    std::string key;
    Work work;
    uint64_t revision = 0;
    bool locates = false;
    std::optional<Cursor> seek;
    size_t moves = 0;
    std::optional<uint64_t> pick;
  };

  void follow_trace(Frame& frame);
  void start_task(Frame& frame);
  void finish_task(Frame& frame, const Task& task, const Landing& landing);
  void move_to(State& state, const Landing& landing);
  void update_ranks(Frame& frame);

  std::array<Lazy<std::shared_ptr<const timeline::Model>>, 2> models_;  // by side
  std::shared_ptr<const timeline::Model> model_;
  size_t side_ = 0;
  std::string error_;

  Lazy<Landing> answer_;
  std::optional<Task> task_;
  uint64_t tasks_ = 0;
  Work pick_;
  uint64_t picks_ = 0;
  std::shared_ptr<std::atomic<bool>> stop_;
  bool found_nothing_ = false;

  timeline::Time time_ = 0;
  timeline::Position position_;
  std::optional<timeline::Item> item_;
  std::optional<Landing> landing_;

  Lazy<std::optional<timeline::Item>> divergence_;
  std::string ranks_key_;
};

}  // namespace rankscope::gui
