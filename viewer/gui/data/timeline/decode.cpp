#include "viewer/gui/data/timeline/decode.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <limits>

#include "formats/trace/chunk.h"
#include "formats/trace/conventions.h"
#include "formats/trace/record_head.h"
#include "viewer/model/run.h"

namespace rankscope::timeline {
namespace {

namespace field = trace::field;
using trace::as_text;
using trace::ByteSpan;
using trace::RecordHead;

constexpr size_t most_lanes = 256;
constexpr size_t longest_text = 256;
constexpr Time unended = std::numeric_limits<Time>::min();

// The fields of a message by number, in one pass.
template <size_t highest>
class Fields {
 public:
  [[gnu::flatten]] explicit Fields(ByteSpan message) {
    trace::Decoder decoder(message);
    while (const auto found = decoder.next()) {
      if (found->number <= highest) fields_[found->number] = *found;
    }
  }
  [[nodiscard]] uint64_t number(uint32_t which) const { return fields_[which].value; }
  [[nodiscard]] ByteSpan bytes(uint32_t which) const { return fields_[which].bytes; }
  [[nodiscard]] std::string_view text(uint32_t which) const { return as_text(bytes(which)); }

 private:
  std::array<trace::WireField, highest + 1> fields_{};
};

uint64_t hash_of(std::string_view text) {
  return trace::hash_bytes({reinterpret_cast<const uint8_t*>(text.data()), text.size()});
}

std::string shortened(std::string_view text) {
  std::string kept(text.substr(0, longest_text));
  trace::repair_utf8({reinterpret_cast<uint8_t*>(kept.data()), kept.size()});
  std::ranges::replace_if(kept, [](unsigned char c) { return c < ' '; }, ' ');
  return kept;
}

float peak_of(ByteSpan fingerprint) {
  if (fingerprint.empty()) return -1;
  const Fields<field::fingerprint::max> print(fingerprint);
  const auto min = std::bit_cast<double>(print.number(field::fingerprint::min));
  const auto max = std::bit_cast<double>(print.number(field::fingerprint::max));
  if (!(min <= max)) return -1;
  return static_cast<float>(std::min<double>(std::max(-min, max), FLT_MAX));
}

Needs needs_of(uint64_t kind, const Fields<field::collective::device>& call) {
  namespace f = field::collective;
  if (kind == trace::COLLECTIVE_KIND_RECEIVE) return Needs::sender;
  if (kind == trace::COLLECTIVE_KIND_BARRIER) return Needs::everyone;
  // A library may skip a member that has nothing for this one.
  const bool from_all = kind >= trace::COLLECTIVE_KIND_ALL_REDUCE &&
                        kind <= trace::COLLECTIVE_KIND_ALL_TO_ALL &&
                        (call.number(f::send_count) | call.number(f::receive_count)) != 0 &&
                        std::ranges::count(call.bytes(f::receive_splits), 0) == 0;
  return from_all ? Needs::everyone : Needs::nobody;
}

class SliceDecoder {
 public:
  SliceDecoder(const Outline& outline, Labels& labels, size_t page, int64_t rank)
      : outline_(outline),
        labels_(labels),
        page_(page),
        rank_(rank),
        own_(outline.ranks[rank]),
        header_(outline.reader->processes()[*own_.process].header) {}

  Slice decode() && {
    const std::vector<int64_t>& steps = outline_.pages[page_].steps;
    const uint64_t records = outline_.pages[page_].records / outline_.recorded_ranks;
    slice_.spans.reserve(std::min<uint64_t>(records * 2 / 3, 1 << 16));
    read(page_, [&](const RecordHead& head, uint32_t stream, bool owns_stepless) {
      if (head.step >= 0 && !std::ranges::binary_search(steps, head.step)) return;
      if (!add_result(head) && (head.step >= 0 || owns_stepless)) add_span(head, stream);
    });
    apply_results();
    // Work between two steps, such as saving a checkpoint, may end in a chunk of the next.
    const auto is_cut = [](const Span& span) { return span.step < 0 && span.time.end == unended; };
    if (page_ < own_.last_page && std::ranges::any_of(slice_.spans, is_cut)) {
      read(page_ + 1, [&](const RecordHead& head, uint32_t /*stream*/, bool /*owns_stepless*/) {
        if (head.step < 0) add_result(head);
      });
      apply_results();
    }
    close_the_rest();
    slice_.order();
    return std::move(slice_);
  }

 private:
  // What a later record says about an earlier one.
  struct Result {
    uint64_t id = 0;
    Time time = 0;
    uint32_t kind = 0;
    uint32_t outcome = 0;
    uint64_t device_start = 0;
    uint64_t device_end = 0;
    float peak = -1;
    uint8_t marks = 0;

    [[nodiscard]] bool timed() const { return device_start > 0 && device_end >= device_start; }
  };

  template <typename Visit>
  void read(size_t page, const Visit& visit) {
    const std::vector<size_t> chunks = outline_.chunks_of(page, rank_);
    const auto& summaries = outline_.reader->processes()[*own_.process].chunks;
    // One call, so that the file is opened once. Unreadable chunks bring no records, so a record's
    // chunk is told by its stream and time.
    size_t at = 0;
    outline_.reader->read_encoded(*own_.process, chunks, [&](ByteSpan bytes, uint32_t stream) {
      const RecordHead head(bytes);
      if (head.malformed) return false;
      const auto holds = [&](const trace::ChunkSummary& chunk) {
        return chunk.stream() == stream && chunk.first_time_ns() <= head.time_ns &&
               head.time_ns <= chunk.last_time_ns();
      };
      while (head.step < 0 && at + 1 < chunks.size() && !holds(summaries[chunks[at]])) ++at;
      visit(head, stream, own_.chunks[chunks[at]].last == page);
      return true;
    });
  }

  bool add_result(const RecordHead& head) {
    Result result{head.id, own_.time_of(head.time_ns), head.kind};
    result.marks = marks_of(head.anomalies);
    if (head.kind == field::record::tensor_result) {
      result.peak = peak_of(trace::find_field(head.body, field::tensor_result::fingerprint).bytes);
    } else if (head.kind == field::record::scope_end) {
      result.outcome = trace::find_field(head.body, field::scope_end::outcome).value;
    } else if (head.kind == field::record::completion) {
      const Fields<field::completion::device_end_ns> done(head.body);
      result.outcome = done.number(field::completion::outcome);
      result.device_start = done.number(field::completion::device_start_ns);
      result.device_end = done.number(field::completion::device_end_ns);
    } else {
      return false;
    }
    if (result.outcome >= trace::OUTCOME_FAILED) result.marks |= mark_failure;
    results_.push_back(result);
    return true;
  }

  uint16_t lane_of(const Lane& lane) {
    const auto known = std::ranges::find(slice_.lanes, lane);
    if (known != slice_.lanes.end()) return known - slice_.lanes.begin();
    if (slice_.lanes.size() < most_lanes) slice_.lanes.push_back(lane);
    return slice_.lanes.size() - 1;
  }

  // A collective is named after its kind and its group, which comes as `name`.
  Span& add(const RecordHead& head, uint32_t stream, ItemKind kind, std::string_view name,
            uint64_t collective = 0) {
    const uint64_t hash = mix(mix(hash_of(head.site), hash_of(name)),
                              collective << 16 | head.phase << 8 | static_cast<uint8_t>(kind));
    auto known = seen_numbers_.find(hash);
    if (!known) {
      known = seen_.size();
      seen_numbers_.set(hash, *known);
      seen_.push_back(labels_.intern(hash, kind, [&] {
        const uint32_t phase = head.phase <= trace::PHASE_OPTIMIZER ? head.phase : 0;
        Label label{kind, static_cast<analysis::Phase>(phase), shortened(head.site),
                    shortened(name)};
        if (kind != ItemKind::collective) return label;
        label.group = label.name;
        label.name.insert(
            0,
            std::string(analysis::name_of(static_cast<trace::CollectiveKind>(collective))) + " ");
        return label;
      }));
    }
    const Time time = own_.time_of(head.time_ns);
    last_time_ = std::max(last_time_, time);
    if (head.id != 0) by_id_.set(head.id, slice_.spans.size());
    devices_.emplace_back();
    return slice_.spans.emplace_back(
        Span{.time = {time, is_point(kind) ? time : unended},
             .id = head.id,
             .link = head.scope,
             .label = seen_[*known],
             .step = std::max<int64_t>(head.step, -1),
             .microbatch = head.microbatch,
             .lane = lane_of(is_point(kind) ? Lane{Lane::Kind::points} : Lane{.number = stream}),
             .kind = kind,
             .marks = marks_of(head.anomalies)});
  }

  void add_span(const RecordHead& head, uint32_t stream) {
    namespace f = field::record;
    end_host_kernel(head.scope, own_.time_of(head.time_ns));
    if (head.kind == f::scope_begin) {
      const Fields<field::scope_begin::name> scope(head.body);
      constexpr ItemKind kinds[] = {ItemKind::region, ItemKind::step, ItemKind::microbatch,
                                    ItemKind::operation};
      const uint64_t kind = scope.number(field::scope_begin::kind);
      add(head, stream, kinds[kind < std::size(kinds) ? kind : 0],
          scope.text(field::scope_begin::name));
    } else if (head.kind == f::collective) {
      add_collective(head, stream);
    } else if (head.kind == f::launch) {
      add_launch(head, stream);
    } else if (head.kind == f::tensor) {
      const Fields<field::tensor::fingerprint> tensor(head.body);
      const std::string_view name = tensor.text(field::tensor::name);
      const uint64_t role = tensor.number(field::tensor::role);
      if (role == trace::TENSOR_ROLE_LOCAL && name.starts_with(trace::tensor_names::captured))
        return;
      Span& span = add(head, stream, ItemKind::tensor, name);
      span.size = peak_of(tensor.bytes(field::tensor::fingerprint));
      span.measured = role < trace::TENSOR_ROLE_DATA;
    } else if (head.kind == f::decision) {
      const Fields<field::decision::chosen> decision(head.body);
      const std::string_view chosen = decision.text(field::decision::chosen);
      add(head, stream, ItemKind::decision,
          std::string(decision.text(field::decision::subject))
              .append(" on ")
              .append(chosen.empty() ? "no back end" : chosen));
    } else if (head.kind == f::failed_check) {
      add(head, stream, ItemKind::failed_check,
          as_text(trace::find_field(head.body, field::failed_check::rule).bytes))
          .marks |= mark_failure;
    } else if (head.kind == f::death) {
      const Fields<field::death::message> death(head.body);
      const uint64_t signal = death.number(field::death::signal);
      add(head, stream, ItemKind::death,
          signal != 0 ? "signal " + std::to_string(signal)
                      : std::string(death.text(field::death::message)))
          .marks |= mark_death;
    }
  }

  void note_device(ByteSpan device) {
    const Fields<field::device::stream> fields(device);
    if (fields.number(field::device::kind) == trace::DEVICE_KIND_CPU) return;
    devices_.back() = {Lane::Kind::device,
                       static_cast<uint32_t>(fields.number(field::device::index)),
                       fields.number(field::device::stream)};
  }

  // Calls match as in `analysis::Causality`.
  void add_collective(const RecordHead& head, uint32_t stream) {
    namespace f = field::collective;
    const Fields<f::device> call(head.body);
    const uint64_t kind = std::min<uint64_t>(call.number(f::kind), UINT8_MAX);
    const std::string_view name = call.text(f::group);
    Span& span = add(head, stream, ItemKind::collective, name, kind);
    note_device(call.bytes(f::device));
    span.needs = needs_of(kind, call);
    std::pair<int64_t, int64_t> ends{rank_, -2};
    if (kind == trace::COLLECTIVE_KIND_SEND || kind == trace::COLLECTIVE_KIND_RECEIVE) {
      span.peer = static_cast<int32_t>(trace::unzigzag(call.number(f::peer)));
      ends.second = span.peer;
      if (kind == trace::COLLECTIVE_KIND_RECEIVE) std::swap(ends.first, ends.second);
    } else if (const trace::Group* group = analysis::find_group(header_, name);
               group != nullptr && !group->ranks().empty()) {
      ends = {group->ranks(0), -1};
    }
    span.link = mix(mix(mix(hash_of(name), ends.first), ends.second), call.number(f::sequence));
  }

  void add_launch(const RecordHead& head, uint32_t stream) {
    const Fields<field::launch::error> launch(head.body);
    const bool refused = !launch.bytes(field::launch::error).empty();
    if (launch.number(field::launch::planned) != 0 && !refused) return;
    Span& span = add(head, stream, ItemKind::kernel, launch.text(field::launch::kernel));
    note_device(launch.bytes(field::launch::device));
    if (refused) span.marks |= mark_failure;
    if (refused || devices_.back().kind == Lane::Kind::device) {
      span.time.end = span.time.begin;
    } else {
      host_kernel_ = slice_.spans.size() - 1;
    }
  }

  // A kernel on the host runs until the next record of its scope.
  void end_host_kernel(uint64_t scope, Time time) {
    if (!host_kernel_ || slice_.spans[*host_kernel_].link != scope) return;
    Interval& running = slice_.spans[*host_kernel_].time;
    running.end = std::max(running.begin, time);
    host_kernel_.reset();
  }

  void apply_results() {
    // The host hears of a completion after it happened, so the promptest one ties the two clocks.
    std::optional<uint64_t> device_clock;
    for (const Result& result : results_) {
      const uint64_t clock = result.device_end - result.time;
      if (result.timed() && (!device_clock || static_cast<Time>(clock - *device_clock) > 0))
        device_clock = clock;
    }
    const Outline::Rank device{.clock = device_clock.value_or(0)};
    for (const bool completions : {false, true}) {
      for (const Result& result : results_) {
        if ((result.kind == field::record::completion) != completions) continue;
        const auto index = by_id_.find(result.id);
        if (!index) continue;
        last_time_ = std::max(last_time_, result.time);
        if (completions) {
          complete(*index, result, device);
        } else {
          end(*index, result);
        }
      }
    }
    results_.clear();
  }

  void end(size_t index, const Result& result) {
    Span& span = slice_.spans[index];
    if (is_point(span.kind) != (result.kind == field::record::tensor_result)) return;
    span.marks |= result.marks;
    if (is_point(span.kind)) {
      span.size = result.peak;
      return;
    }
    span.time.end = std::max(span.time.begin, result.time);
    span.enqueued = result.outcome == trace::OUTCOME_ENQUEUED;
  }

  // The part of a span's work that went on without the host.
  Span& hand_over(size_t index, const Lane& lane) {
    Span rest = slice_.spans[index];
    rest.lane = lane_of(lane);
    Span& host = slice_.spans[index];
    if (host.kind == ItemKind::kernel) return host = rest;
    host.handed_over = true;
    devices_.emplace_back();
    return slice_.spans.emplace_back(rest);
  }

  void complete(size_t index, const Result& result, const Outline::Rank& device) {
    Span& host = slice_.spans[index];
    if (is_point(host.kind) || host.handed_over) return;
    host.marks |= result.marks;
    host.enqueued = false;
    const Interval heard{host.time.begin, std::max(host.time.begin, result.time)};
    if (host.time.end == unended) host.time = heard;
    if (result.timed()) {
      Lane lane = devices_[index];
      lane.kind = Lane::Kind::device;
      const Time begin = device.time_of(result.device_start);
      hand_over(index, lane).time = {begin, std::max(begin, device.time_of(result.device_end))};
    } else if (host.is_call() && heard.end > host.time.end) {
      hand_over(index, {Lane::Kind::pending}).time = heard;
    } else if (host.kind == ItemKind::kernel) {
      host.time = heard;
    }
  }

  void close_the_rest() {
    const bool last = page_ >= own_.last_page;
    for (size_t index = slice_.spans.size(); last && !own_.ended_well && index-- > 0;) {
      if (slice_.spans[index].enqueued && slice_.spans[index].is_call())
        hand_over(index, {Lane::Kind::pending}).time.end = unended;
    }
    for (Span& span : slice_.spans) {
      const auto scope = is_point(span.kind) || span.kind == ItemKind::kernel
                             ? by_id_.find(span.link)
                             : std::nullopt;
      Span* around = scope ? &slice_.spans[*scope] : nullptr;
      if (around != nullptr && span.kind == ItemKind::tensor)
        around->marks |= span.marks & mark_non_finite;
      if (span.time.end != unended) continue;
      if (span.kind == ItemKind::kernel) {
        span.time.end = around != nullptr ? around->time.end : span.time.begin;
      } else {
        span.time.end = last ? std::max(own_.end, last_time_) : last_time_;
        if (last || span.step >= 0) span.marks |= mark_open;
      }
      span.time.end = std::max(span.time.end, span.time.begin);
    }
  }

  const Outline& outline_;
  Labels& labels_;
  size_t page_;
  int64_t rank_;
  const Outline::Rank& own_;
  const trace::Header& header_;

  Slice slice_;
  std::vector<Lane> devices_;  // for each span, where a device would run it
  std::vector<Result> results_;
  NumberTable by_id_;
  // Spares the shared table's lock.
  NumberTable seen_numbers_;
  std::vector<const Label*> seen_;
  std::optional<size_t> host_kernel_;
  Time last_time_ = unended;
};

}  // namespace

Slice decode_slice(const Outline& outline, Labels& labels, size_t page, int64_t rank) {
  if (!outline.ranks[rank].process) return {};
  return SliceDecoder(outline, labels, page, rank).decode();
}

}  // namespace rankscope::timeline
