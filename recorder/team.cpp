#include "recorder/team.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "kernels/fingerprint/rows.h"

namespace rankscope::recorder {
namespace {

// Setting a part up then costs under a twentieth of reading it.
constexpr uint64_t least_part_elements = 1 << 17;

struct Work {
  const kernels::PlacedTensor& tensor;
  std::span<float> row_projections;
  std::span<kernels::Fingerprint> parts;
  std::atomic<int64_t> next = 0;
};

void take_parts(void* argument) {
  Work& work = *static_cast<Work*>(argument);
  const int64_t rows = kernels::count_rows(work.tensor);
  const int64_t count = std::ssize(work.parts);
  for (int64_t part = work.next++; part < count; part = work.next++) {
    const int64_t first = rows * part / count;
    work.parts[part] = kernels::fingerprint_rows(
        work.tensor, {first, rows * (part + 1) / count - first}, work.row_projections);
  }
}

}  // namespace

Team::Team()
    : parallel_(reinterpret_cast<decltype(parallel_)>(dlsym(RTLD_DEFAULT, "GOMP_parallel"))) {}

kernels::Fingerprint Team::fingerprint(const kernels::PlacedTensor& tensor,
                                       std::span<float> row_projections) {
  uint64_t elements = 1;
  for (const kernels::PlacedAxis& axis : tensor.axes) elements *= axis.size;
  const auto rows = static_cast<uint64_t>(kernels::count_rows(tensor));
  const size_t count =
      std::bit_floor(std::min<uint64_t>({elements / least_part_elements, rows, parts_.size()}));
  if (count < 2) return kernels::fingerprint(tensor, row_projections);

  Work work{tensor, row_projections, {parts_.data(), count}};
  if (parallel_ == nullptr) {
    take_parts(&work);
  } else {
    // Zero asks for the job's own number of threads. Any other would resize its pool.
    parallel_(take_parts, &work, 0, 0);
  }
  for (const kernels::Fingerprint& part : work.parts.subspan(1)) kernels::add_rows(parts_[0], part);
  return parts_[0];
}

}  // namespace rankscope::recorder
