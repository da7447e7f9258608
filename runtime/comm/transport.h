// Moves bytes between ranks. It knows nothing of tensors, recording or faults: communicator.h does.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/core/dtype.h"
#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

// The values are those of the trace format and the C ABI.
enum class TransferKind : uint8_t {
  all_reduce = 1,
  all_gather = 2,
  reduce_scatter = 3,
  all_to_all = 4,
  send = 10,
  receive = 11,
};
enum class ReduceOp : uint8_t { none = 0, sum = 1, max = 2 };

// One collective, send or receive. Counts are in elements. An all-reduce works in place.
struct Transfer {
  TransferKind kind = TransferKind::all_reduce;
  Group group = Group::world;
  kernels::DType dtype = kernels::DType::f32;
  ReduceOp reduce_op = ReduceOp::none;
  int peer = -1;  // a member's index in the group
  const void* source = nullptr;
  void* destination = nullptr;
  uint64_t send_count = 0;
  uint64_t receive_count = 0;
  // One count for each member: of `source` in a reduce-scatter or all-to-all, and of `destination`
  // in an all-gather or all-to-all.
  std::span<const uint64_t> send_splits;
  std::span<const uint64_t> receive_splits;
};

// `refused`: the library reported an error, as it does when the members' sizes disagree.
enum class TransferResult : uint8_t { done, timed_out, peer_failed, refused };

class Transport {
 public:
  virtual ~Transport() = default;

  // Starts all transfers, so that a send and a receive cannot block each other, and waits for them.
  // Sets one result for each. After any but `done`, the buffers must stay valid until the process
  // ends.
  virtual void run(std::span<const Transfer> transfers, double timeout_seconds,
                   std::span<TransferResult> results) = 0;

  [[nodiscard]] virtual bool peer_has_failed() const = 0;
  // What moves the bytes, such as "NCCL 2.28.3".
  [[nodiscard]] virtual std::string library() const = 0;
};

// Polls until that gives a result, the time is up, or another rank has failed a moment ago.
TransferResult wait_for_transfers(const Transport& transport, double timeout_seconds,
                                  const std::function<std::optional<TransferResult>()>& poll);

// Collective over all ranks. `peer_has_failed` is polled while a transfer waits.
std::unique_ptr<Transport> make_mpi_transport(const Layout& layout, int rank,
                                              std::function<bool()> peer_has_failed);

}  // namespace rankscope::runtime
