#include <fmt/format.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "kernels/cuda/error.h"
#include "runtime/comm/transport.h"
#include "runtime/cuda/transports.h"

namespace rankscope::runtime {
namespace {

using kernels::DType;

void check(ncclResult_t result) {
  if (result != ncclSuccess)
    throw std::runtime_error(fmt::format("NCCL error: {}", ncclGetErrorString(result)));
}

ncclDataType_t datatype_of(DType dtype) {
  static const std::map<DType, ncclDataType_t> types = {
      {DType::f32, ncclFloat32}, {DType::f64, ncclFloat64}, {DType::bf16, ncclBfloat16},
      {DType::f16, ncclFloat16}, {DType::i32, ncclInt32},   {DType::i64, ncclInt64}};
  return types.at(dtype);
}

bool are_equal(std::span<const uint64_t> splits) {
  return std::ranges::adjacent_find(splits, std::not_equal_to()) == splits.end();
}

// Calls visit(member, offset in bytes, count) for the parts that are not empty.
template <typename Visit>
void for_each_part(std::span<const uint64_t> splits, DType dtype, const Visit& visit) {
  size_t offset = 0;
  for (size_t member = 0; member < splits.size(); ++member) {
    if (splits[member] > 0) check(visit(static_cast<int>(member), offset, splits[member]));
    offset += splits[member] * size_of(dtype);
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::unique_ptr<Transport> mpi, const Layout& layout, int rank,
                kernels::Device& device)
      : mpi_(std::move(mpi)), stream_(static_cast<cudaStream_t>(device.queue()->stream)) {
    for (size_t index = 0; index < group_count; ++index) {
      const auto group = static_cast<Group>(index);
      const std::vector<int> members = layout.members(group, rank);
      if (members.size() == 1) continue;
      // A communicator takes much device memory, so groups of the same ranks share one.
      auto& comm = owned_[members];
      if (comm == nullptr) {
        ncclUniqueId id{};
        if (members.front() == rank) check(ncclGetUniqueId(&id));
        std::memcpy(
            &id,
            gather_bytes(*mpi_, group, members.size(), std::as_bytes(std::span(&id, 1))).data(),
            sizeof id);
        check(
            ncclCommInitRank(&comm, static_cast<int>(members.size()), id,
                             static_cast<int>(std::ranges::find(members, rank) - members.begin())));
      }
      comms_[index] = comm;
    }
    for (const Group group : {Group::cp, Group::pp, Group::ep, Group::world})
      connect_pairs(group, layout.members(group, rank), rank, device);
  }
  ~NcclTransport() override {
    for (const auto& [members, comm] : owned_) ncclCommDestroy(comm);
  }

  void run(std::span<const Transfer> transfers, double timeout_seconds,
           std::span<TransferResult> results) override {
    check(ncclGroupStart());
    for (const Transfer& transfer : transfers) start(transfer);
    check(ncclGroupEnd());
    const TransferResult result =
        wait_for_transfers(*this, timeout_seconds, [&] { return poll(transfers); });
    std::ranges::fill(results, result);
    if (result == TransferResult::done) return;
    // That ends the kernels, which would otherwise spin for ever. The idle communicators are left
    // to the end of the process: freeing one would wait for those kernels.
    std::set<ncclComm_t> busy;
    for (const Transfer& transfer : transfers) busy.insert(comm_of(transfer.group));
    for (ncclComm_t comm : busy) ncclCommAbort(comm);
    owned_.clear();
    comms_.fill(nullptr);
  }

  [[nodiscard]] bool peer_has_failed() const override { return mpi_->peer_has_failed(); }

  [[nodiscard]] std::string library() const override {
    int version = 0;
    ncclGetVersion(&version);
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }

 private:
  [[nodiscard]] ncclComm_t comm_of(Group group) const {
    return comms_.at(static_cast<size_t>(group));
  }

  // NCCL connects two ranks at their first message, and waits for the peer with no time-out. So
  // that is done while all are here. In the world, only checkpoints are sent, and only to rank 0.
  void connect_pairs(Group group, std::span<const int> members, int rank,
                     kernels::Device& device) const {
    if (members.size() == 1) return;
    const kernels::Tensor tokens = device.zeros(DType::i32, std::ssize(members), 1);
    const auto token = [&](int member) { return static_cast<int32_t*>(tokens.address()) + member; };
    const auto own = static_cast<int>(std::ranges::find(members, rank) - members.begin());
    check(ncclGroupStart());
    for (int peer = 0; peer < std::ssize(members); ++peer) {
      if (peer == own) continue;
      if (group != Group::world || peer == 0)
        check(ncclSend(token(own), 1, ncclInt32, peer, comm_of(group), stream_));
      if (group != Group::world || own == 0)
        check(ncclRecv(token(peer), 1, ncclInt32, peer, comm_of(group), stream_));
    }
    check(ncclGroupEnd());
    device.synchronize();
  }

  void start(const Transfer& transfer) const {
    ncclComm_t comm = comm_of(transfer.group);
    const ncclDataType_t type = datatype_of(transfer.dtype);
    const ncclRedOp_t op = transfer.reduce_op == ReduceOp::max ? ncclMax : ncclSum;
    const auto* from = static_cast<const std::byte*>(transfer.source);
    auto* to = static_cast<std::byte*>(transfer.destination);
    const auto send = [&](int peer, size_t offset, size_t count) {
      return ncclSend(from + offset, count, type, peer, comm, stream_);
    };
    const auto receive = [&](int peer, size_t offset, size_t count) {
      return ncclRecv(to + offset, count, type, peer, comm, stream_);
    };
    switch (transfer.kind) {
      case TransferKind::all_reduce:
        return check(ncclAllReduce(to, to, transfer.receive_count, type, op, comm, stream_));
      case TransferKind::all_gather:
        if (are_equal(transfer.receive_splits))
          return check(ncclAllGather(from, to, transfer.send_count, type, comm, stream_));
        return for_each_part(
            transfer.receive_splits, transfer.dtype, [&](int root, size_t offset, size_t count) {
              return ncclBroadcast(from, to + offset, count, type, root, comm, stream_);
            });
      case TransferKind::reduce_scatter:
        if (are_equal(transfer.send_splits))
          return check(
              ncclReduceScatter(from, to, transfer.receive_count, type, op, comm, stream_));
        return for_each_part(
            transfer.send_splits, transfer.dtype, [&](int root, size_t offset, size_t count) {
              return ncclReduce(from + offset, to, count, type, op, root, comm, stream_);
            });
      case TransferKind::all_to_all:
        for_each_part(transfer.send_splits, transfer.dtype, send);
        return for_each_part(transfer.receive_splits, transfer.dtype, receive);
      case TransferKind::send:
        return check(send(transfer.peer, 0, transfer.send_count));
      case TransferKind::receive:
        return check(receive(transfer.peer, 0, transfer.receive_count));
    }
  }

  [[nodiscard]] std::optional<TransferResult> poll(std::span<const Transfer> transfers) const {
    for (const Transfer& transfer : transfers) {
      ncclResult_t error = ncclSuccess;
      check(ncclCommGetAsyncError(comm_of(transfer.group), &error));
      if (error == ncclRemoteError) return TransferResult::peer_failed;
      if (error != ncclSuccess && error != ncclInProgress) return TransferResult::refused;
    }
    const cudaError_t status = cudaStreamQuery(stream_);
    if (status == cudaErrorNotReady) return std::nullopt;
    kernels::cuda::check(status, "waiting for a collective");
    return TransferResult::done;
  }

  std::unique_ptr<Transport> mpi_;
  cudaStream_t stream_;
  std::map<std::vector<int>, ncclComm_t> owned_;
  std::array<ncclComm_t, group_count> comms_{};
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(std::unique_ptr<Transport> mpi, const Layout& layout,
                                               int rank, kernels::Device& device) {
  return std::make_unique<NcclTransport>(std::move(mpi), layout, rank, device);
}

}  // namespace rankscope::runtime
