// A made-up job in which pairs of ranks compute and then reduce, with exactly known times.
#pragma once

#include <csignal>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/trace/reader.h"
#include "formats/trace/writer.h"
#include "tests/support/temp_folder.h"

namespace rankscope::test {

inline constexpr int64_t microsecond = 1000;
inline constexpr int64_t millisecond = 1000 * microsecond;

class LockstepJob {
 public:
  static constexpr int64_t compute = millisecond;
  static constexpr int64_t transfer = 200 * microsecond;
  static constexpr int layers = 4;
  static constexpr int microbatches = 2;

  struct Call {
    int rank, step, microbatch, layer;
    bool operator==(const Call&) const = default;
  };
  struct Quirk {
    int64_t delay = 0;
    double peak = 1;
    bool nan = false;
    bool hangs = false;
    bool wrong_replica = false;
  };
  std::function<Quirk(Call)> quirks = [](Call /*call*/) { return Quirk{}; };

  // Each rank has its own host, whose wall clock is `skew` further ahead than the last one's.
  explicit LockstepJob(int world, int64_t skew = 0) : ranks_(world) {
    for (int rank = 0; rank < world; ++rank) {
      trace::Header header;
      header.set_rank(rank);
      header.set_world_size(world);
      header.set_host("host" + std::to_string(rank));
      header.set_start_time_ns(clock_of(rank));
      header.set_start_unix_ns(1'700'000'000'000'000'000 + rank * skew);
      trace::Group& pair = *header.add_groups();
      pair.set_name("tp");
      for (int member = rank / 2 * 2; member < std::min(rank / 2 * 2 + 2, world); ++member)
        pair.add_ranks(member);
      ranks_[rank].writer = std::make_unique<trace::Writer>(folder_.path(), header);
    }
  }

  // Writes a record at a time since the job's start, and returns its id.
  uint64_t add(int rank, int64_t time, int step, const std::function<void(trace::Record&)>& fill,
               uint64_t id = 0, uint32_t stream = 1) {
    trace::Record record;
    record.set_time_ns(clock_of(rank) + time);
    record.set_id(id != 0 ? id : ++ranks_[rank].id);
    record.set_step(step);
    record.set_microbatch(-1);
    fill(record);
    ranks_[rank].writer->add(record, stream);
    return record.id();
  }

  uint64_t begin(int rank, int64_t time, int step, const std::string& site, uint32_t stream = 1,
                 trace::ScopeKind kind = trace::SCOPE_KIND_OPERATION) {
    const auto fill = [&](trace::Record& record) {
      record.set_site(site);
      record.mutable_scope_begin()->set_kind(kind);
    };
    return add(rank, time, step, fill, 0, stream);
  }

  void end(int rank, int64_t time, int step, uint64_t id,
           trace::Outcome outcome = trace::OUTCOME_DONE, uint32_t stream = 1) {
    add(
        rank, time, step,
        [&](trace::Record& record) { record.mutable_scope_end()->set_outcome(outcome); }, id,
        stream);
  }

  void run(int steps) {
    for (const int last = step_ + steps; step_ < last; ++step_) {
      for (int first = 0; first < std::ssize(ranks_); first += 2) run_step(first);
      flush();
    }
  }

  void flush() {
    for (Rank& rank : ranks_) rank.writer->flush();
  }

  [[nodiscard]] int64_t now() const { return ranks_[0].now; }
  void pause(int64_t length) {
    for (Rank& rank : ranks_) rank.now += length;
  }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }
  [[nodiscard]] std::shared_ptr<const trace::Reader> open() const {
    return std::make_shared<trace::Reader>(folder());
  }

  std::shared_ptr<const trace::Reader> close() {
    for (Rank& rank : ranks_) rank.writer->close(rank.stopped ? 1 : 0);
    return open();
  }

 private:
  struct Rank {
    std::unique_ptr<trace::Writer> writer;
    uint64_t id = 0;
    uint64_t sequence = 0;
    uint64_t input = 0;
    int64_t now = 0;
    bool bad = false;
    bool stopped = false;
  };

  static uint64_t clock_of(int rank) { return (rank + 1) * uint64_t{7'777'000'000'000}; }

  uint64_t add_at(Call call, const std::function<void(trace::Record&)>& fill) {
    return add(call.rank, ranks_[call.rank].now, call.step, [&](trace::Record& record) {
      record.set_microbatch(call.microbatch);
      record.set_phase(trace::PHASE_FORWARD);
      record.set_site("layers." + std::to_string(call.layer));
      fill(record);
    });
  }

  void add_tensor(Call call, uint64_t scope, bool reduced) {
    Rank& own = ranks_[call.rank];
    own.input = add_at(call, [&](trace::Record& record) {
      record.set_scope(scope);
      record.set_anomalies(own.bad ? trace::ANOMALY_NON_FINITE : 0);
      trace::Tensor& tensor = *record.mutable_tensor();
      tensor.set_name(reduced ? "sum" : "output");
      tensor.set_dtype(trace::DTYPE_F32);
      tensor.mutable_placement()->set_unknown(true);
      if (reduced) tensor.mutable_placement()->add_replicated_over("tp");
      tensor.mutable_fingerprint()->set_count(16);
      tensor.mutable_fingerprint()->set_max(reduced ? 1 : quirks(call).peak);
      tensor.mutable_fingerprint()->set_nan_count(own.bad ? 1 : 0);
      tensor.mutable_fingerprint()->set_hash(quirks(call).wrong_replica ? 2 : 1);
    });
  }

  // Returns the id of the reduction that it then enters, unless it hangs.
  uint64_t run_operation(Call call) {
    Rank& own = ranks_[call.rank];
    const uint64_t id = add_at(call, [&](trace::Record& record) {
      record.mutable_scope_begin()->set_kind(trace::SCOPE_KIND_OPERATION);
      record.mutable_scope_begin()->set_name("linear");
      record.mutable_scope_begin()->add_inputs(own.input);
    });
    const Quirk quirk = quirks(call);
    if (quirk.hangs) return 0;
    own.now += compute + quirk.delay;
    own.bad = own.bad || quirk.nan;
    add_tensor(call, id, false);
    end(call.rank, own.now, call.step, id);
    return add_at(call, [&](trace::Record& record) {
      trace::Collective& reduction = *record.mutable_collective();
      reduction.set_kind(trace::COLLECTIVE_KIND_ALL_REDUCE);
      reduction.set_group("tp");
      reduction.set_sequence(own.sequence++);
      reduction.set_send_count(16);
      reduction.add_inputs(own.input);
    });
  }

  void give_up(int rank, uint64_t call) {
    const int64_t time = ranks_[rank].now + (call != 0 ? 10'000 : 11'000) * millisecond;
    if (call != 0) end(rank, time, step_, call, trace::OUTCOME_TIMED_OUT);
    add(rank, time, step_, [&](trace::Record& record) {
      record.set_anomalies(trace::ANOMALY_DEATH);
      record.mutable_death()->set_signal(call != 0 ? SIGABRT : SIGTERM);
    });
    ranks_[rank].stopped = true;
  }

  void run_step(int first) {
    Rank* pair = &ranks_[first];
    if (pair[0].stopped) return;
    uint64_t steps[2];
    for (const int i : {0, 1})
      steps[i] = begin(first + i, pair[i].now, step_, "", 1, trace::SCOPE_KIND_STEP);
    for (int turn = 0; turn < microbatches * layers; ++turn) {
      const auto call = [&](int i) { return Call{first + i, step_, turn / layers, turn % layers}; };
      const uint64_t ids[] = {run_operation(call(0)), run_operation(call(1))};
      if (ids[0] == 0 || ids[1] == 0) {
        for (const int i : {0, 1}) give_up(first + i, ids[i]);
        return;
      }
      pair[0].now = pair[1].now = std::max(pair[0].now, pair[1].now) + transfer;
      pair[0].bad = pair[1].bad = pair[0].bad || pair[1].bad;
      for (const int i : {0, 1}) {
        add_tensor(call(i), ids[i], true);
        end(first + i, pair[i].now, step_, ids[i]);
      }
    }
    for (const int i : {0, 1}) end(first + i, pair[i].now, step_, steps[i]);
    pair[0].bad = pair[1].bad = false;
  }

  TempFolder folder_;
  std::vector<Rank> ranks_;
  int step_ = 0;
};

}  // namespace rankscope::test
