
#include <mpi.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <stdexcept>
#include <vector>

#include "formats/base/floats.h"
#include "runtime/comm/transport.h"

namespace rankscope::runtime {
namespace {

using kernels::DType;

// MPI has no 16-bit floats. Like NCCL, this rounds after each addition.
template <float Widen(uint16_t), uint16_t Narrow(float)>
void sum_halves(void* from, void* into, int* count, MPI_Datatype*) {
  const auto* terms = static_cast<const uint16_t*>(from);
  auto* sums = static_cast<uint16_t*>(into);
  for (int i = 0; i < *count; ++i) sums[i] = Narrow(Widen(terms[i]) + Widen(sums[i]));
}

MPI_Datatype datatype_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return MPI_FLOAT;
    case DType::f64:
      return MPI_DOUBLE;
    case DType::bf16:
    case DType::f16:
      return MPI_UINT16_T;
    case DType::i32:
      return MPI_INT32_T;
    case DType::i64:
      return MPI_INT64_T;
    default:
      throw std::logic_error("no MPI type for " + std::string(name_of(dtype)));
  }
}

int narrow(uint64_t count) {
  if (count > INT_MAX) {
    throw std::length_error("MPI cannot move " + std::to_string(count) + " elements at once");
  }
  return static_cast<int>(count);
}

// MPI reads these until the request completes.
struct Splits {
  Splits() = default;
  explicit Splits(std::span<const uint64_t> sizes) {
    uint64_t offset = 0;
    for (const uint64_t size : sizes) {
      counts.push_back(narrow(size));
      offsets.push_back(narrow(offset));
      offset += size;
    }
  }
  std::vector<int> counts;
  std::vector<int> offsets;
};

struct Pending {
  MPI_Request request = MPI_REQUEST_NULL;
  bool done = false;
  Splits sent;
  Splits received;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(const Layout& layout, int rank, std::function<bool()> peer_has_failed)
      : peer_has_failed_(std::move(peer_has_failed)) {
    comms_.fill(MPI_COMM_NULL);
    for (size_t index = 0; index < group_count; ++index) {
      const auto group = static_cast<Group>(index);
      // Every rank must decide alike, and rank 0 is in a group of every kind.
      if (layout.members(group, 0).size() == 1) continue;
      MPI_Comm_split(MPI_COMM_WORLD, layout.members(group, rank).front(), rank, &comms_[index]);
      MPI_Comm_set_errhandler(comms_[index], MPI_ERRORS_RETURN);
    }
    MPI_Op_create(sum_halves<from_bf16, to_bf16>, 1, &sum_bf16_);
    MPI_Op_create(sum_halves<from_f16, to_f16>, 1, &sum_f16_);
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    MPI_Op_free(&sum_bf16_);
    MPI_Op_free(&sum_f16_);
    for (MPI_Comm& comm : comms_) {
      if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
    }
  }

  void run(std::span<const Transfer> transfers, double timeout_seconds,
           std::span<TransferResult> results) override {
    pending_.assign(transfers.size(), {});
    for (size_t i = 0; i < transfers.size(); ++i) start(transfers[i], pending_[i]);
    const TransferResult unfinished =
        wait_for_transfers(*this, timeout_seconds, [this] { return poll(); });
    for (size_t i = 0; i < transfers.size(); ++i) {
      results[i] = pending_[i].done ? TransferResult::done : unfinished;
    }
  }

  [[nodiscard]] bool peer_has_failed() const override { return peer_has_failed_(); }
  [[nodiscard]] std::string library() const override { return "MPI"; }

 private:
  [[nodiscard]] MPI_Op op_of(const Transfer& transfer) const {
    if (transfer.reduce_op == ReduceOp::max) return MPI_MAX;
    if (transfer.dtype == DType::bf16) return sum_bf16_;
    return transfer.dtype == DType::f16 ? sum_f16_ : MPI_SUM;
  }

  void start(const Transfer& transfer, Pending& pending) const {
    MPI_Comm comm = comms_.at(static_cast<size_t>(transfer.group));
    MPI_Datatype type = datatype_of(transfer.dtype);
    const Splits& sent = pending.sent = Splits(transfer.send_splits);
    const Splits& received = pending.received = Splits(transfer.receive_splits);
    const void* from = transfer.source;
    void* to = transfer.destination;
    MPI_Request* request = &pending.request;
    switch (transfer.kind) {
      case TransferKind::all_reduce:
        MPI_Iallreduce(MPI_IN_PLACE, to, narrow(transfer.receive_count), type, op_of(transfer),
                       comm, request);
        break;
      case TransferKind::all_gather:
        MPI_Iallgatherv(from, narrow(transfer.send_count), type, to, received.counts.data(),
                        received.offsets.data(), type, comm, request);
        break;
      case TransferKind::reduce_scatter:
        MPI_Ireduce_scatter(from, to, sent.counts.data(), type, op_of(transfer), comm, request);
        break;
      case TransferKind::all_to_all:
        MPI_Ialltoallv(from, sent.counts.data(), sent.offsets.data(), type, to,
                       received.counts.data(), received.offsets.data(), type, comm, request);
        break;
      case TransferKind::send:
        MPI_Isend(from, narrow(transfer.send_count), type, transfer.peer, 0, comm, request);
        break;
      case TransferKind::receive:
        MPI_Irecv(to, narrow(transfer.receive_count), type, transfer.peer, 0, comm, request);
        break;
    }
  }

  // Absent while a transfer is still under way.
  std::optional<TransferResult> poll() {
    bool all = true;
    for (Pending& pending : pending_) {
      if (pending.done) continue;
      int finished = 0;
      // A request that is null before it has finished was never started.
      if (pending.request == MPI_REQUEST_NULL ||
          MPI_Test(&pending.request, &finished, MPI_STATUS_IGNORE) != MPI_SUCCESS) {
        return TransferResult::refused;
      }
      pending.done = finished != 0;
      all &= pending.done;
    }
    return all ? std::optional(TransferResult::done) : std::nullopt;
  }

  std::function<bool()> peer_has_failed_;
  std::array<MPI_Comm, group_count> comms_{};
  MPI_Op sum_bf16_ = MPI_OP_NULL;
  MPI_Op sum_f16_ = MPI_OP_NULL;
  std::vector<Pending> pending_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const Layout& layout, int rank,
                                              std::function<bool()> peer_has_failed) {
  return std::make_unique<MpiTransport>(layout, rank, std::move(peer_has_failed));
}

}  // namespace rankscope::runtime
