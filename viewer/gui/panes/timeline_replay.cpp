#include "viewer/gui/panes/timeline_replay.h"

#include <fmt/format.h>

#include <algorithm>

#include "viewer/findings/phrases.h"

namespace rankscope::gui {
namespace {

using analysis::Kind;
using timeline::Interval;
using timeline::Item;
using timeline::Model;
using timeline::Time;
using Landing = TimelineReplay::Landing;

// A trace without steps counts as one.
Interval span_of(const Model& model, const std::optional<timeline::StepTime>& step) {
  return step ? step->time : model.range();
}

// With a pipeline, steps overlap: the item says which of them is meant.
Cursor cursor_at(const Model& model, Time time, const std::optional<Item>& item) {
  auto step = item && item->place.step ? model.find_step(*item->place.step) : std::nullopt;
  if (!step || !step->time.holds(time)) step = model.step_at(time);
  const Interval span = span_of(model, step);
  const auto into = static_cast<double>(time - span.begin);
  return {.step = step ? step->step : -1,
          .fraction =
              std::clamp(into / static_cast<double>(std::max<Time>(span.length(), 1)), 0.0, 1.0),
          .seconds = std::max(into, 0.0) / 1e9};
}

Time time_of(const Model& model, const Cursor& cursor) {
  const Interval span = span_of(model, model.find_step(cursor.step));
  const auto length = static_cast<double>(std::max<Time>(span.length() - 1, 0));
  return span.begin + static_cast<Time>(cursor.fraction * length);
}

bool is_unfinished(const std::optional<Item>& item) {
  return item && timeline::is_unfinished(item->marks);
}

// The moment at which the ranks show what the finding says.
Time moment_to_show(const Model& model, const Item& item, std::optional<Kind> kind) {
  if (kind == Kind::hang || (kind == Kind::collective_mismatch && is_unfinished(item)))
    return item.time.begin + item.time.length() / 2;
  if (kind == Kind::crash || kind == Kind::exception || kind == Kind::out_of_memory)
    return std::max(item.time.end, model.death_of(item.rank).value_or(item.time.end));
  return (item.marks & timeline::mark_non_finite) != 0 ? item.time.end : item.time.begin;
}

Landing locate(const Model& model, const Selection& selection,
               const std::optional<analysis::Finding>& finding) {
  const auto kind = finding ? std::optional(finding->kind) : std::nullopt;
  timeline::Target target{.place = selection.place, .id = selection.record};
  if (selection.rank) target.ranks = {*selection.rank};
  if (kind == Kind::collective_mismatch && target.place.tensor.empty())
    target.kind = timeline::ItemKind::collective;
  std::optional<Item> item = model.locate(target);
  // A rank that never made a call has nothing to show there. Those that wait for it have.
  const bool hangs =
      kind == Kind::hang || (kind == Kind::collective_mismatch && !target.place.step);
  if (hangs && !is_unfinished(item)) {
    const auto call =
        model.locate({selection.place, finding->victims, 0, timeline::ItemKind::collective});
    if (is_unfinished(call)) item = call;
  }
  if (!item) return {};
  const Time time = moment_to_show(model, *item, kind);
  const Time step = span_of(model, model.step_at(item->time.begin)).length();
  if (selection.place.site.empty() && (item->marks & timeline::mark_open) == 0)
    return {item, time, step * 5 / 2};
  const auto work = is_point(item->kind) ? model.operation_at(item->rank, time) : item;
  const Time length = work ? work->time.length() : 0;
  return {item, time,
          std::max({std::min(std::max(12 * length, step / 40), step * 3 / 2), length * 3 / 2})};
}

Landing take_moves(const Model& model, timeline::Position from, const std::vector<Move>& moves) {
  Landing landing;
  for (const Move& move : moves) {
    const std::optional<Item> next = model.advance(from, move.stride, move.forward);
    landing.ran_out = !next;
    if (!next) continue;
    landing = {next, next->time.begin};
    from = {next->rank, next->time.begin, next->id};
  }
  return landing;
}

const analysis::Finding* find_divergence(const Frame& frame) {
  if (frame.shows_reference()) return nullptr;
  for (const analysis::Finding& finding : frame.session->report.findings) {
    if (finding.severity == analysis::Severity::error &&
        (finding.kind == Kind::divergence || finding.kind == Kind::replica_mismatch))
      return &finding;
  }
  return nullptr;
}

}  // namespace

void TimelineReplay::update(Frame& frame) {
  follow_trace(frame);
  if (!model_) {
    if (error_.empty()) return;
    frame.state.locate = frame.state.playing = false;
    frame.state.seek.reset();
    frame.state.moves.clear();
    return;
  }
  // Before any answer is read, so that the last change still brings a frame.
  frame.busy = frame.busy || model_->status().busy;
  for (int turn = 0; turn < 2; ++turn) {
    if (!task_) start_task(frame);
    if (!task_) break;
    const Landing* landing =
        answer_.get(frame.jobs, task_->key,
                    [model = model_, work = task_->work](Job& /*job*/) { return work(*model); });
    if (landing == nullptr && answer_.error().empty()) break;
    finish_task(frame, *std::exchange(task_, std::nullopt),
                landing != nullptr ? *landing : Landing{});
  }
  // The cursor is about to leave, and the step that it is in may take long to read.
  if (!frame.state.locate) update_ranks(frame);
}

void TimelineReplay::follow_trace(Frame& frame) {
  const size_t side = frame.shows_reference() ? 0 : 1;
  auto& lazy = models_.at(side);
  const OpenRun& run = frame.run();
  const auto latest = [&] {
    return lazy.last() && (*lazy.last())->attempt() == run.attempt ? *lazy.last() : nullptr;
  };
  const timeline::Options options{.attempt = run.attempt, .on_change = frame.jobs.waker()};
  lazy.get(frame.jobs, frame.run_key() + std::to_string(run.attempt),
           [reader = run.reader, options, earlier = latest()](Job& /*job*/) {
             return std::make_shared<const Model>(reader, options, earlier.get());
           });
  error_ = lazy.error();
  if (latest() == model_) return;
  // A trace that has grown keeps its times. Another run or attempt has its own.
  const bool same_times = model_ && latest() && side == side_ && model_->attempt() == run.attempt;
  model_ = latest();
  side_ = side;
  ranks_key_.clear();
  if (same_times) return;
  task_.reset();
  item_.reset();
  if (!frame.state.has_requests()) frame.state.locate = true;
  if (model_) time_ = time_of(*model_, frame.state.cursor);
  position_ = {frame.state.selection.rank.value_or(0), time_};
}

void TimelineReplay::pick(Query query) {
  if (stop_) *stop_ = true;
  stop_ = std::make_shared<std::atomic<bool>>(false);
  ++picks_;
  pick_ = [query = std::move(query), stop = stop_](const Model& model) {
    return query(model, *stop);
  };
  found_nothing_ = false;
}

void TimelineReplay::start_task(Frame& frame) {
  const State& state = frame.state;
  Task task{.key = std::to_string(++tasks_), .revision = state.revision};
  if (state.locate) {
    const analysis::Finding* selected = frame.selected_finding();
    const auto finding = selected != nullptr ? std::optional(*selected) : std::nullopt;
    task.locates = true;
    task.work = [selection = state.selection, finding](const Model& model) {
      return locate(model, selection, finding);
    };
  } else if (state.seek) {
    task.seek = state.seek;
    const Time time = state.seek == state.cursor ? time_ : time_of(*model_, *state.seek);
    task.work = [time, rank = state.selection.rank.value_or(position_.rank)](const Model& model) {
      return Landing{model.operation_at(rank, time), time};
    };
  } else if (!state.moves.empty()) {
    task.moves = state.moves.size();
    task.work = [from = position_, moves = state.moves](const Model& model) {
      return take_moves(model, from, moves);
    };
  } else if (pick_) {
    task.pick = picks_;
    task.work = pick_;
  } else {
    return;
  }
  task_ = std::move(task);
}

void TimelineReplay::finish_task(Frame& frame, const Task& task, const Landing& landing) {
  State& state = frame.state;
  frame.again = true;
  if (task.pick == picks_) pick_ = nullptr;
  if (task.revision != state.revision) return;
  if (task.locates) {
    if (!std::exchange(state.locate, false) || !landing.item) return;
    const Selection& chosen = state.selection;
    const bool blank =
        !chosen.finding && !chosen.rank && !chosen.place.step && chosen.place.site.empty();
    if (blank) return land(frame, landing);
    move_to(state, landing);
    // A finding that names no rank must not seem to blame one.
    if (chosen.rank || chosen.finding) return;
    return state.select_here({landing.item->rank, chosen.place});
  }
  if (task.seek && state.seek == task.seek) state.seek.reset();
  state.moves.erase(
      state.moves.begin(),
      state.moves.begin() + static_cast<ptrdiff_t>(std::min(task.moves, state.moves.size())));
  if (landing.ran_out) state.playing = false;
  found_nothing_ = task.pick == picks_ && !landing.item;
  if (landing.item) {
    land(frame, landing);
  } else if (task.seek) {
    move_to(state, landing);
  }
}

void TimelineReplay::land(Frame& frame, const Landing& landing) {
  move_to(frame.state, landing);
  frame.state.select_here({landing.item->rank, landing.item->place, landing.item->id});
  frame.again = true;
}

void TimelineReplay::move_to(State& state, const Landing& landing) {
  time_ = landing.time;
  item_ = landing.item;
  position_ = item_ ? timeline::Position{item_->rank, item_->time.begin, item_->id}
                    : timeline::Position{state.selection.rank.value_or(position_.rank), time_};
  state.cursor = cursor_at(*model_, time_, item_);
  landing_ = landing;
}

void TimelineReplay::update_ranks(Frame& frame) {
  const analysis::Finding* finding = find_divergence(frame);
  bool has_diverged = false;
  if (finding != nullptr) {
    const std::string key =
        frame.run_key() + describe(finding->place) + analysis::list_of(finding->ranks);
    const timeline::Target target{finding->place, finding->ranks};
    const auto* found = divergence_.get(
        frame.jobs, key, [model = model_, target](Job& /*job*/) { return model->locate(target); });
    has_diverged = found != nullptr && *found && (*found)->time.begin <= time_;
  }
  std::string key = fmt::format("{} {} {}", time_, model_->revision(), has_diverged);
  if (key == ranks_key_) return;
  ranks_key_ = std::move(key);
  frame.again = true;

  std::vector<RankState>& ranks = frame.state.ranks;
  ranks = model_->states_at(time_);
  for (int64_t rank = 0; has_diverged && rank < std::ssize(ranks); ++rank) {
    // Where the evidence singles out no rank, the run as a whole has diverged.
    const bool blamed = finding->ranks.empty() ? finding->kind == Kind::divergence
                                               : analysis::has_rank(finding->ranks, rank);
    Health& health = ranks[rank].health;
    if (blamed && health != Health::unrecorded) health = std::max(health, Health::diverged);
  }
}

}  // namespace rankscope::gui
