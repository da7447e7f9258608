#include "bench/viewer/made_up_job.h"

#include <atomic>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "bench/viewer/made_up_records.h"
#include "bench/viewer/rank_writer.h"
#include "formats/base/parallel.h"

namespace rankscope::bench {
namespace {

namespace f = trace::field;
namespace e = trace::enums;
using trace::Encoder;

constexpr int64_t millisecond = 1'000'000;
// Whatever would happen this late never does, because it waits for a rank that hangs.
constexpr int64_t never = int64_t{1} << 55;
constexpr int64_t timeout = 10'000 * millisecond;

constexpr std::array<std::string_view, 5> attention_kernels = {
    "rms_norm", "sm90_gemm_bf16_qkv", "fused_rope", "flash_attention", "sm90_gemm_bf16_proj"};
constexpr std::array<std::string_view, 5> mlp_kernels = {"rms_norm", "sm90_gemm_bf16_fc1", "swiglu",
                                                         "sm90_gemm_bf16_fc2", "bias_dropout_add"};
constexpr std::array<int64_t, 5> kernel_ns = {150'000, 2'600'000, 300'000, 2'400'000, 900'000};

// What the replicas' reduction of one stage's gradients needs to know of all of them.
struct MadeUpCollective {
  int64_t last_arrival = 0;
  bool bad = false;
};
using Meetings = std::vector<std::array<MadeUpCollective, Shape::pp>>;  // by step

struct Member {
  std::optional<RankWriter> writer;  // none in a rehearsal
  int rank = 0;
  int64_t now = 0;
  uint64_t input = 0;  // the id of its latest tensor
  bool bad = false;
  Where where;
  std::optional<std::pair<uint64_t, Where>> call;  // the collective that it is in
  int64_t last_time = 0;
  int64_t last_step = 0;

  template <typename Body>
  uint64_t add(uint32_t kind, const Body& body, uint64_t id = 0, uint32_t anomalies = 0) {
    if (!writer || now >= never) return 0;
    last_step = where.step;
    const bool refers = id != 0;
    if (!refers) id = writer->next_id();
    writer->add(last_time = now, id, refers ? Where{where.step} : where, anomalies, kind, body);
    return id;
  }

  // Returns the scope around the new one, for `leave`.
  uint64_t enter(uint32_t kind, std::string_view name, bool reads = false) {
    return std::exchange(where.scope, add(f::record::scope_begin, [&](Encoder& out) {
                           out.number(f::scope_begin::kind, kind);
                           out.text(f::scope_begin::name, name);
                           if (reads) out.explicit_number(f::scope_begin::inputs, input);
                         }));
  }

  void leave(uint64_t outer) {
    if (now < never) call.reset();
    add(f::record::scope_end, [](Encoder& /*out*/) {}, std::exchange(where.scope, outer));
    now += 5000;
  }

  void tensor(MadeUpTensor piece) {
    piece.bad = bad;
    input = add(
        f::record::tensor, [&](Encoder& out) { write_tensor(out, piece); }, 0,
        bad ? e::anomaly_non_finite : 0);
    now += 2000;
  }

  uint64_t begin_call(uint32_t kind, std::string_view group, uint64_t sequence, int peer = -1) {
    constexpr uint64_t count = sequence_length * hidden_size;
    const uint64_t id = add(f::record::collective, [&](Encoder& out) {
      out.number(f::collective::kind, kind);
      out.text(f::collective::group, group);
      out.number(f::collective::sequence, sequence);
      out.signed_number(f::collective::peer, peer);
      out.number(f::collective::dtype, e::dtype_bf16);
      out.number(f::collective::reduce_op, peer < 0 ? e::reduce_op_sum : 0);
      out.number(f::collective::send_count, kind == e::collective_kind_receive ? 0 : count);
      out.number(f::collective::receive_count, kind == e::collective_kind_send ? 0 : count);
      if (kind != e::collective_kind_receive) out.explicit_number(f::collective::inputs, input);
    });
    if (id != 0) call = {id, where};
    return std::exchange(where.scope, id);
  }

  void kernel(std::string_view name, int64_t length) {
    const uint64_t id = add(f::record::launch, [&](Encoder& out) {
      out.text(f::launch::kernel, name);
      out.nested(f::launch::device, [&] {
        out.number(f::device::kind, e::device_kind_cuda);
        out.number(f::device::index, rank % Shape::tp);
        out.number(f::device::stream, 7);
      });
      for (const int64_t size : {length / 1'000'000 * 128 + 132, int64_t{1}, int64_t{1}})
        out.explicit_number(f::launch::grid, trace::zigzag(size));
      for (const int64_t size : {256, 1, 1})
        out.explicit_number(f::launch::block, trace::zigzag(size));
      out.number(f::launch::registers, 128);
      out.text(f::launch::target, "sm_90");
    });
    constexpr int64_t device_clock = int64_t{1} << 44;
    const int64_t start = now + 8000;
    now = start + length + static_cast<int64_t>(scramble(now, rank) % (length / 8));
    add(
        f::record::completion,
        [&](Encoder& out) {
          out.number(f::completion::device_start_ns, device_clock + start);
          out.number(f::completion::device_end_ns, device_clock + now - 3000);
        },
        id);
  }

  // In a job that hangs, those that wait time out, and the launcher then ends the rest.
  void close() {
    if (now < never) return writer->close(0);
    now = last_time + timeout + (call ? 0 : 2500 * millisecond);
    where = call ? call->second : Where{last_step};
    if (call) {
      add(
          f::record::scope_end,
          [](Encoder& out) { out.number(f::scope_end::outcome, e::outcome_timed_out); },
          call->first, e::anomaly_failure);
    }
    add(
        f::record::death,
        [&](Encoder& out) {
          out.number(f::death::kind, call ? e::death_kind_peer_failure : e::death_kind_signal);
          out.number(f::death::signal, call ? 0 : 15);
        },
        0, e::anomaly_death);
    writer->close(1);
  }
};

// One data-parallel replica: a pipeline of tensor-parallel groups.
class Replica {
 public:
  // Without a folder it only rehearses, to learn when the replicas meet.
  Replica(const Shape& shape, int number, const std::filesystem::path* folder)
      : shape_(shape), number_(number) {
    for (int stage = 0; stage < Shape::pp; ++stage) {
      for (int i = 0; i < Shape::tp; ++i) {
        Member& member = stages_[stage].members[i];
        member.rank = shape.rank_of(stage, number, i);
        const uint64_t uptime = scramble(member.rank / Shape::tp, 2) % (uint64_t{1} << 50);
        if (folder == nullptr) continue;
        member.writer.emplace(*folder, member.rank, uptime,
                              [&](Encoder& out) { write_header(out, shape, stage, number, i); });
      }
    }
    for (int layer = 0; layer < Shape::pp * shape.layers; ++layer) {
      for (const char* block : {".attn", ".mlp"})
        sites_.push_back("layers." + std::to_string(layer) + block);
    }
  }

  void run_passes(int step, Meetings& meetings) {
    step_ = step;
    for (Stage& stage : stages_) {
      stage.forwards = stage.backwards = 0;
      for (Member& member : stage.members) {
        member.where = {step};
        member.enter(e::scope_kind_step, "step");
      }
    }
    while (stages_[0].backwards < shape_.microbatches) {
      for (int stage = 0; stage < Shape::pp; ++stage) try_next_pass(stage);
    }
    for (int stage = 0; stage < Shape::pp; ++stage) reach_optimizer(stage, meetings[step][stage]);
  }

  void run_optimizer(const Meetings& meetings) {
    for (int number = 0; number < Shape::pp; ++number) {
      const MadeUpCollective& meeting = meetings[step_][number];
      Stage& stage = stages_[number];
      stage.bad_weights = meeting.bad;
      for (int i = 0; i < Shape::tp; ++i) {
        Member& member = stage.members[i];
        const uint64_t outer = member.begin_call(e::collective_kind_all_reduce, "dp", step_);
        member.now = std::max(member.now, meeting.last_arrival + 90 * millisecond);
        member.bad = meeting.bad;
        member.tensor({.name = "weight.grad",
                       .role = e::tensor_role_parameter_gradient,
                       .content = content(number, i),
                       .shard = i,
                       .group = "dp",
                       .reduced = true});
        member.leave(outer);
        member.where.site = "optimizer";
        member.enter(e::scope_kind_operation, "adamw", true);
        member.kernel("multi_tensor_adam", 25 * millisecond);
        member.leave(outer);
        member.add(f::record::metric, [&](Encoder& out) {
          out.text(f::metric::name, "loss");
          out.real(f::metric::value, meeting.bad ? NAN : 2 + 9 / std::sqrt(1.0 + step_));
        });
        member.leave(0);
      }
    }
  }

  uint64_t close() {
    uint64_t records = 0;
    for (Stage& stage : stages_) {
      for (Member& member : stage.members) {
        member.close();
        records += member.writer->records();
      }
    }
    return records;
  }

 private:
  struct Stage {
    std::array<Member, Shape::tp> members;
    int forwards = 0;
    int backwards = 0;
    uint64_t reductions = 0;
    bool bad_weights = false;
    bool bad_gradients = false;
    // By microbatch and direction: when it sent its result, and whether that held a NaN.
    std::map<std::pair<int, bool>, std::pair<int64_t, bool>> sent;
  };

  [[nodiscard]] uint64_t content(uint64_t a, uint64_t b) const {
    return scramble(scramble(step_, a), b);
  }

  // One forward pass, one backward pass, once the pipeline is full.
  void try_next_pass(int number) {
    Stage& stage = stages_[number];
    const bool forward = stage.forwards < shape_.microbatches &&
                         stage.forwards - stage.backwards < Shape::pp - number;
    int& done = forward ? stage.forwards : stage.backwards;
    const int source = forward ? number - 1 : number + 1;
    const bool receives = source >= 0 && source < Shape::pp;
    if (done == shape_.microbatches ||
        (receives && (forward ? stages_[source].forwards : stages_[source].backwards) <= done))
      return;
    run_pass(number, done++, forward, receives ? source : -1);
  }

  void run_pass(int number, int microbatch, bool forward, int source) {
    Stage& stage = stages_[number];
    const int blocks = 2 * shape_.layers;
    const int first = forward ? number * blocks : (number + 1) * blocks - 1;
    const int direction = forward ? 1 : -1;
    const int64_t sample = number_ * shape_.microbatches + microbatch;
    const uint64_t sequence = step_ * shape_.microbatches + microbatch;
    const auto piece_at = [&](int block) {
      return MadeUpTensor{
          .name = forward ? "output" : "grad_input",
          .role = forward ? e::tensor_role_activation : e::tensor_role_activation_gradient,
          .content = content(2 * sample + forward, block + 100),
          .sample = sample,
          .group = "tp",
          .reduced = true};
    };
    std::array<uint64_t, Shape::tp> outers{};
    for (int i = 0; i < Shape::tp; ++i) {
      Member& member = stage.members[i];
      member.where = {step_, microbatch, forward ? e::phase_forward : e::phase_backward, "",
                      member.where.scope};
      outers[i] = member.enter(e::scope_kind_microbatch, "microbatch");
      member.bad = !forward && stage.sent[{microbatch, true}].second;
      if (source >= 0) {
        const auto [when, bad] = stages_[source].sent.at({microbatch, forward});
        member.where.site = sites_[first - direction];
        const uint64_t around = member.begin_call(e::collective_kind_receive, "pp", sequence,
                                                  shape_.rank_of(source, number_, i));
        member.now = std::max(member.now, when) + 1500'000;
        member.bad = bad;
        MadeUpTensor piece = piece_at(first - direction);
        piece.name = forward ? "output:received" : "grad_input:received";
        member.tensor(piece);
        member.leave(around);
      } else if (forward) {
        member.where.site = "batch";
        member.tensor({.name = "tokens",
                       .role = e::tensor_role_data,
                       .content = content(sample, 99),
                       .sample = sample,
                       .group = "tp"});
      }
    }
    for (int i = 0; i < blocks; ++i)
      run_block(stage, first + i * direction, forward, piece_at(first + i * direction));

    const int target = number + direction;
    int64_t sent = 0;
    for (int i = 0; i < Shape::tp; ++i) {
      Member& member = stage.members[i];
      sent = std::max(sent, member.now);
      if (target >= 0 && target < Shape::pp) {
        const uint64_t around = member.begin_call(e::collective_kind_send, "pp", sequence,
                                                  shape_.rank_of(target, number_, i));
        member.now += 60'000;
        member.leave(around);
      }
      member.leave(outers[i]);
    }
    stage.sent[{microbatch, forward}] = {sent, stage.members[0].bad};
    stage.bad_gradients = stage.bad_gradients || (!forward && stage.members[0].bad);
  }

  // An attention or MLP block, whose terms the group then adds up.
  void run_block(Stage& stage, int block, bool forward, MadeUpTensor piece) {
    const bool mlp = block % 2 == 1;
    int64_t last_arrival = 0;
    bool bad = false;
    std::array<uint64_t, Shape::tp> outers{};
    piece.terms = Shape::tp;
    for (int i = 0; i < Shape::tp; ++i) {
      Member& member = stage.members[i];
      const bool fails = forward && step_ == shape_.faulty_step() &&
                         member.rank == shape_.faulty_rank() &&
                         block == 2 * shape_.faulty_layer() + 1 &&
                         member.where.microbatch == shape_.microbatches / 2;
      member.where.site = sites_[block];
      outers[i] = member.enter(e::scope_kind_operation, mlp ? "mlp" : "attention", true);
      if (fails && shape_.fault == "hang") member.now = never;
      for (size_t k = 0; k < kernel_ns.size(); ++k)
        member.kernel((mlp ? mlp_kernels : attention_kernels)[k], kernel_ns[k] * (forward ? 1 : 2));
      member.bad = member.bad || stage.bad_weights || (fails && shape_.fault == "nan");
      piece.term = i;
      member.tensor(piece);
      member.leave(outers[i]);
      member.begin_call(e::collective_kind_all_reduce, "tp", stage.reductions);
      last_arrival = std::max(last_arrival, member.now);
      bad = bad || member.bad;
    }
    ++stage.reductions;
    piece.term = -1;
    for (int i = 0; i < Shape::tp; ++i) {
      Member& member = stage.members[i];
      member.now =
          last_arrival + 900'000 + static_cast<int64_t>(scramble(last_arrival, i) % 10'000);
      member.bad = bad;
      member.tensor(piece);
      member.leave(outers[i]);
    }
  }

  void reach_optimizer(int number, MadeUpCollective& meeting) {
    Stage& stage = stages_[number];
    for (int i = 0; i < Shape::tp; ++i) {
      Member& member = stage.members[i];
      member.where = {step_, -1, e::phase_optimizer, sites_[2 * number * shape_.layers],
                      member.where.scope};
      member.bad = stage.bad_gradients;
      member.tensor({.name = "weight.grad",
                     .role = e::tensor_role_parameter_gradient,
                     .content = content(number, i),
                     .shard = i,
                     .group = "dp",
                     .term = number_,
                     .terms = shape_.dp});
      if (member.writer) continue;
      meeting = {std::max(meeting.last_arrival, member.now), meeting.bad || member.bad};
    }
  }

  const Shape& shape_;
  int number_;
  int step_ = 0;
  std::array<Stage, Shape::pp> stages_;
  std::vector<std::string> sites_;
};

}  // namespace

uint64_t records_a_step(const Shape& shape) {
  return static_cast<uint64_t>(shape.world()) *
         (shape.microbatches * (64 * shape.layers + 12) + 11);
}

uint64_t write_job(const std::filesystem::path& folder, const Shape& shape) {
  Meetings meetings(shape.steps);
  std::vector<Replica> rehearsal;
  for (int number = 0; number < shape.dp; ++number) rehearsal.emplace_back(shape, number, nullptr);
  for (int step = 0; step < shape.steps; ++step) {
    for (Replica& replica : rehearsal) replica.run_passes(step, meetings);
    for (Replica& replica : rehearsal) replica.run_optimizer(meetings);
  }

  std::atomic<uint64_t> records = 0;
  parallel_for(shape.dp, [&](size_t number) {
    Replica replica(shape, static_cast<int>(number), &folder);
    for (int step = 0; step < shape.steps; ++step) {
      replica.run_passes(step, meetings);
      replica.run_optimizer(meetings);
    }
    records += replica.close();
  });
  return records;
}

}  // namespace rankscope::bench
