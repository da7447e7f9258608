#include "kernels/cuda/fingerprint.h"

#include <bit>
#include <map>
#include <mutex>

#include "kernels/cuda/error.h"
#include "kernels/cuda/fingerprint_kernel.cuh"

namespace rankscope::kernels::cuda {
namespace {

// Enough to fill the largest GPU. Each block sends a tally to the host.
constexpr int64_t most_blocks = 512;

// Freeing page-locked memory would synchronise the device, so it is kept for reuse.
class PinnedPool {
 public:
  static std::shared_ptr<std::byte> take(size_t bytes) {
    static auto* const pool = new PinnedPool;  // outlives the threads that run at exit
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, 16 << 10));
    void* memory = nullptr;
    {
      const std::scoped_lock lock(pool->mutex_);
      if (auto node = pool->free_.extract(size)) memory = node.mapped();
    }
    if (memory == nullptr)
      check(cudaHostAlloc(&memory, size, cudaHostAllocPortable), "fingerprint");
    return {static_cast<std::byte*>(memory), [size](std::byte* own) {
              const std::scoped_lock lock(pool->mutex_);
              pool->free_.emplace(size, own);
            }};
  }

 private:
  std::mutex mutex_;
  std::multimap<size_t, void*> free_;
};

// The default pool is the job's, and gives its memory back to the driver at every synchronisation.
cudaMemPool_t scratch_pool() {
  static auto* const mutex = new std::mutex;
  static auto* const pools = new std::map<int, cudaMemPool_t>;
  int device = 0;
  check(cudaGetDevice(&device), "fingerprint");
  const std::scoped_lock lock(*mutex);
  if (const auto found = pools->find(device); found != pools->end()) return found->second;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "fingerprint");
  uint64_t keep = 64 << 20;
  cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep);
  return (*pools)[device] = pool;
}

std::vector<Run> panels_of(const Dimension& columns) {
  std::vector<Run> panels;
  columns.for_each_joined_run([&](const Run& run) {
    for (int64_t done = 0; done < run.length; done += panels.back().length) {
      const auto skipped = static_cast<int64_t>((run.global + done) % keys::block_columns);
      panels.push_back(part_of(
          run, done, std::min(run.length - done, FingerprintKernel::panel_columns - skipped)));
    }
  });
  return panels;
}

}  // namespace

struct PendingFingerprint::State {
  // Where the parts of one buffer lie. The device's and the host's are laid out alike.
  struct Layout {
    size_t panels, sums, projections, tallies, values, end;
  };

  Layout at{};
  int64_t blocks = 0;
  std::shared_ptr<std::byte> host;
  std::shared_ptr<std::remove_pointer_t<cudaEvent_t>> done;

  template <class T>
  [[nodiscard]] std::span<const T> part(size_t first, size_t end) const {
    return {reinterpret_cast<const T*>(host.get() + first), (end - first) / sizeof(T)};
  }
};

PendingFingerprint::PendingFingerprint(const PlacedTensor& tensor, Wanted wanted,
                                       cudaStream_t stream)
    : state_(std::make_unique<State>()) {
  const Dimension rows(tensor, false);
  const Dimension columns(tensor, true);
  std::vector<Run> runs;
  rows.for_each_run([&](const Run& run) { runs.push_back(run); });
  const std::vector<Run> panels = panels_of(columns);
  const int64_t row_count = count_rows(tensor);
  const auto element_bytes = static_cast<int>(size_of(tensor.dtype));
  GatherKernel gather{.from = static_cast<const std::byte*>(tensor.data),
                      .count = 1,
                      .element_bytes = element_bytes};
  for (size_t i = 0; i < tensor.axes.size(); ++i) {
    gather.sizes[i] = tensor.axes[i].size;
    gather.strides[i] = tensor.axes[i].stride;
    gather.count *= tensor.axes[i].size;
  }

  State& state = *state_;
  const int64_t items = ceil_div(row_count, FingerprintKernel::band_rows) * std::ssize(panels);
  state.blocks = std::min(ceil_div(items, FingerprintKernel::threads / warp), most_blocks);
  State::Layout& at = state.at;
  at.panels = runs.size() * sizeof(Run);
  at.sums = at.panels + panels.size() * sizeof(Run);
  at.projections = at.sums + sizeof(KeyedSums);
  at.tallies = at.projections + (wanted.row_projections ? row_count * sizeof(double) : 0);
  at.values = at.tallies + state.blocks * sizeof(Tally);
  at.end = at.values + (wanted.values ? gather.count * element_bytes : 0);

  state.host = PinnedPool::take(at.end);
  std::byte* host = state.host.get();
  std::ranges::copy(runs, reinterpret_cast<Run*>(host));
  std::ranges::copy(panels, reinterpret_cast<Run*>(host + at.panels));
  std::fill(host + at.sums, host + at.tallies, std::byte{0});
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "fingerprint");
  state.done.reset(event, cudaEventDestroy);

  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, at.end, scratch_pool(), stream), "fingerprint");
  const std::shared_ptr<void> owner(memory, [stream](void* own) { cudaFreeAsync(own, stream); });
  auto* device = static_cast<std::byte*>(memory);
  check(cudaMemcpyAsync(device, host, at.tallies, cudaMemcpyHostToDevice, stream), "fingerprint");
  if (state.blocks > 0) {
    const FingerprintKernel kernel{
        gather.from,
        tensor.dtype,
        element_bytes,
        rows,
        columns,
        reinterpret_cast<const Run*>(device),
        reinterpret_cast<const Run*>(device + at.panels),
        std::ssize(runs),
        std::ssize(panels),
        row_count,
        reinterpret_cast<KeyedSums*>(device + at.sums),
        reinterpret_cast<Tally*>(device + at.tallies),
        wanted.row_projections ? reinterpret_cast<double*>(device + at.projections) : nullptr};
    check(launch_body<FingerprintKernel::threads>(static_cast<unsigned>(state.blocks),
                                                  FingerprintKernel::threads,
                                                  FingerprintKernel::shared_bytes, stream, kernel),
          "fingerprint");
  }
  if (at.end > at.values) {
    gather.to = device + at.values;
    check(launch_body<256>(static_cast<unsigned>(ceil_div(gather.count, 256)), 256, 0, stream,
                           gather),
          "fingerprint");
  }
  check(cudaMemcpyAsync(host + at.sums, device + at.sums, at.end - at.sums, cudaMemcpyDeviceToHost,
                        stream),
        "fingerprint");
  check(cudaEventRecord(event, stream), "fingerprint");
}

// A copy may still be on its way into the buffer, so an unfinished one is never used again.
PendingFingerprint::~PendingFingerprint() {
  // NOLINTNEXTLINE(bugprone-unused-return-value): the leak is meant.
  if (cudaEventQuery(state_->done.get()) != cudaSuccess) static_cast<void>(state_.release());
}

bool PendingFingerprint::ready() const {
  const cudaError_t status = cudaEventQuery(state_->done.get());
  if (status != cudaErrorNotReady) check(status, "fingerprint");
  return status == cudaSuccess;
}

Fingerprint PendingFingerprint::fingerprint() const {
  const State::Layout& at = state_->at;
  Tally all;
  for (const Tally& tally : state_->part<Tally>(at.tallies, at.values)) all.add(tally);
  const KeyedSums& sums = state_->part<KeyedSums>(at.sums, at.projections).front();
  return {all.count,
          all.min,
          all.max,
          all.sum,
          all.sum_of_squares,
          all.nans,
          all.positive_infs,
          all.negative_infs,
          all.zeros,
          all.first_non_finite,
          all.padding,
          all.padding_non_finite,
          all.first_padding_non_finite,
          all.hash,
          std::to_array(sums.sketch),
          std::to_array(sums.row_profile),
          std::to_array(sums.column_profile)};
}

std::vector<float> PendingFingerprint::row_projections() const {
  const auto sums = state_->part<double>(state_->at.projections, state_->at.tallies);
  return {sums.begin(), sums.end()};
}

std::span<const std::byte> PendingFingerprint::values() const {
  return state_->part<std::byte>(state_->at.values, state_->at.end);
}

}  // namespace rankscope::kernels::cuda
