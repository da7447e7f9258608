#include "kernels/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/rows.h"

namespace rankscope::kernels {
namespace cpu {
namespace {

const Routines& find_routines(const std::string& name) {
  std::string known;
  for (const Routines* routines : supported_routines()) {
    if (name.empty() || name == routines->target) return *routines;
    known += fmt::format(" {}", routines->target);
  }
  throw KernelError(
      fmt::format("make_cpu_device: the SIMD target {} is not one of:{}", name, known));
}

int checked_threads(int threads) {
  Contract("make_cpu_device").require(threads >= 1, "it cannot have {} threads", threads);
  return threads;
}

}  // namespace

CpuDevice::CpuDevice(const CpuOptions& options)
    : simd_(find_routines(options.simd)),
      poison_(options.poison),
      pool_(checked_threads(options.threads)) {
  keep_blas_on_calling_thread();
  for (const auto add :
       {add_elementwise_kernels, add_embedding_kernels, add_norm_kernels, add_product_kernels,
        add_rope_kernels, add_flash_attention_kernels, add_unfused_attention_kernels,
        add_attention_merge_kernel, add_cross_entropy_kernels, add_optimizer_kernels,
        add_router_kernels, add_permutation_kernels}) {
    add(table_);
  }
}

std::vector<Library> CpuDevice::libraries() const {
  return {
      {"blas", blas_version()}, {"highway", highway_version()}, {"highway_target", simd_.target}};
}

void CpuDevice::run(std::string_view kernel, int64_t tasks, ScratchSize scratch,
                    const std::function<void(int64_t, Scratch)>& body) {
  if (tasks == 0) return;
  // Whole cache lines, so that threads share none.
  const int64_t stride = round_up(scratch.floats, 16);
  const int64_t floats = scratch.count * stride;
  if (observer() != nullptr) {
    const LaunchPlan plan{kernel, {tasks, 1, 1}, {1, 1, 1}, floats * int64_t{sizeof(float)}};
    observer()->on_launch(plan, target(), /*planned=*/false);
  }
  const Tensor memory = allocate(DType::f32, std::min<int64_t>(tasks, pool_.threads()), floats);
  const auto task = [&](int64_t index, int slot) {
    body(index, Scratch(data<float>(memory, slot), stride));
  };
  pool_.run(tasks, std::cref(task));
}

void CpuDevice::run_on_host(void (*task)(void*, size_t), void* argument, size_t count) {
  pool_.run(static_cast<int64_t>(count),
            [=](int64_t index, int /*slot*/) { task(argument, index); });
}

std::shared_ptr<std::byte> CpuDevice::allocate_bytes(size_t bytes) {
  auto memory = allocator_.allocate(bytes);
  if (poison_) std::memset(memory.get(), 0xff, bytes);
  return memory;
}

void CpuDevice::upload_bytes(const std::byte* from, const Tensor& to) {
  const Tensor rows = to.contiguous() ? flat(to) : to;
  for (int64_t row = 0; row < rows.rows(); ++row) {
    std::memcpy(data<std::byte>(rows, row), from + row * row_bytes(rows), row_bytes(rows));
  }
}

void CpuDevice::download_bytes(const Tensor& from, std::byte* to) {
  const Tensor rows = from.contiguous() ? flat(from) : from;
  for (int64_t row = 0; row < rows.rows(); ++row) {
    std::memcpy(to + row * row_bytes(rows), data<std::byte>(rows, row), row_bytes(rows));
  }
}

void CpuDevice::copy_bytes(const Tensor& from, const Tensor& to) {
  const bool whole = from.contiguous() && to.contiguous();
  const Tensor source = whole ? flat(from) : from;
  const Tensor destination = whole ? flat(to) : to;
  const RowSpans row_spans(source.rows(), source.columns());
  pool_.run(row_spans.tasks(), [&](int64_t task, int /*slot*/) {
    row_spans.visit(task, [&](RowSpan row_span) {
      std::memmove(data<std::byte>(destination, row_span.row, row_span.first),
                   data<std::byte>(source, row_span.row, row_span.first),
                   row_span.count * size_of(source.dtype()));
    });
  });
}

void CpuDevice::fill_bytes(const Tensor& tensor, std::span<const std::byte> element) {
  const Tensor rows = tensor.contiguous() ? flat(tensor) : tensor;
  const bool one_byte = std::ranges::count(element, element[0]) == std::ssize(element);
  const RowSpans row_spans(rows.rows(), rows.columns());
  pool_.run(row_spans.tasks(), [&](int64_t task, int /*slot*/) {
    row_spans.visit(task, [&](RowSpan row_span) {
      auto* to = data<std::byte>(rows, row_span.row, row_span.first);
      if (one_byte) {
        std::fill_n(to, row_span.count * element.size(), element[0]);
        return;
      }
      for (int64_t i = 0; i < row_span.count; ++i)
        std::ranges::copy(element, to + i * element.size());
    });
  });
}

}  // namespace cpu

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options) {
  return std::make_unique<cpu::CpuDevice>(options);
}

std::vector<std::string> cpu_simd_targets() {
  std::vector<std::string> names;
  for (const cpu::Routines* routines : cpu::supported_routines()) {
    names.emplace_back(routines->target);
  }
  return names;
}

}  // namespace rankscope::kernels
