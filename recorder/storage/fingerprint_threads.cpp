#include "recorder/storage/fingerprint_threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::recorder {
namespace {

// At this size, setting a part up costs under a twentieth of reading it.
constexpr uint64_t least_part_elements = 1 << 17;

struct Work {
  const kernels::PlacedTensor& tensor;
  std::span<float> row_projections;
  std::span<kernels::Fingerprint> parts;
  std::atomic<size_t> next = 0;
};

void read_part(void* argument, size_t part) {
  const Work& work = *static_cast<Work*>(argument);
  const auto boundary = [&](size_t index) {
    return kernels::count_rows(work.tensor) * static_cast<int64_t>(index) / std::ssize(work.parts);
  };
  const int64_t first = boundary(part);
  work.parts[part] = kernels::fingerprint_rows(work.tensor, {first, boundary(part + 1) - first},
                                               work.row_projections);
}

void take_parts(void* argument) {
  Work& work = *static_cast<Work*>(argument);
  for (size_t part = work.next++; part < work.parts.size(); part = work.next++) {
    read_part(argument, part);
  }
}

}  // namespace

FingerprintThreads::FingerprintThreads(bool use_openmp)
    : use_openmp_(use_openmp),
      parallel_(reinterpret_cast<decltype(parallel_)>(
          use_openmp ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : nullptr)) {}

kernels::Fingerprint FingerprintThreads::fingerprint(const kernels::PlacedTensor& tensor,
                                                     std::span<float> row_projections,
                                                     LentThreads lent) {
  uint64_t elements = 1;
  for (const kernels::PlacedAxis& axis : tensor.axes) elements *= axis.size;
  const auto rows = static_cast<uint64_t>(kernels::count_rows(tensor));
  const size_t count =
      std::bit_floor(std::min<uint64_t>({elements / least_part_elements, rows, parts_.size()}));
  if (count < 2 || (lent.run_tasks == nullptr && !use_openmp_)) {
    return kernels::fingerprint(tensor, row_projections);
  }

  Work work{tensor, row_projections, {parts_.data(), count}};
  if (lent.run_tasks != nullptr) {
    lent.run_tasks(lent.pool, read_part, &work, count);
  } else if (parallel_ == nullptr) {
    take_parts(&work);
  } else {
    // Zero asks for the job's own number of threads. Any other would resize its pool.
    parallel_(take_parts, &work, 0, 0);
  }
  for (const kernels::Fingerprint& part : work.parts.subspan(1)) kernels::add_rows(parts_[0], part);
  return parts_[0];
}

}  // namespace rankscope::recorder
