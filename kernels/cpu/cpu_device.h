#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "kernels/core/contract.h"
#include "kernels/core/device.h"
#include "kernels/cpu/allocator.h"
#include "kernels/cpu/simd/routines.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels::cpu {

// A task's private, uninitialised arrays: `count` of them, of `floats` each.
struct ScratchSize {
  int64_t count = 0;
  int64_t floats = 0;
};

class Scratch {
 public:
  Scratch(float* memory, int64_t stride) : memory_(memory), stride_(stride) {}
  float* operator[](int64_t index) const { return memory_ + index * stride_; }

 private:
  float* memory_;
  int64_t stride_;
};

// Runs each kernel before the call returns.
class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const CpuOptions& options);

  static CpuDevice& of(const Tensor& tensor) { return static_cast<CpuDevice&>(tensor.device()); }

  [[nodiscard]] const Routines& simd() const { return simd_; }

  // Shows the launch to the observer, and runs body(task, scratch) for each task. Kernels cut
  // their tasks by shape alone, which is why results do not depend on the number of threads.
  template <class Body>
  void launch(std::string_view kernel, int64_t tasks, ScratchSize scratch, const Body& body) {
    run(kernel, tasks, scratch, std::cref(body));
  }

  void synchronize() override {}
  void run_on_host(void (*task)(void*, size_t), void* argument, size_t count) override;
  [[nodiscard]] size_t live_bytes() const override { return allocator_.live_bytes(); }
  [[nodiscard]] size_t peak_bytes() const override { return allocator_.peak_bytes(); }
  [[nodiscard]] const Target& target() const override { return cpu_target(); }
  [[nodiscard]] std::vector<Library> libraries() const override;
  [[nodiscard]] const KernelTable& kernel_table() const override { return table_; }

 private:
  void run(std::string_view kernel, int64_t tasks, ScratchSize scratch,
           const std::function<void(int64_t, Scratch)>& body);

  std::shared_ptr<std::byte> allocate_bytes(size_t bytes) override;
  void upload_bytes(const std::byte* from, const Tensor& to) override;
  void download_bytes(const Tensor& from, std::byte* to) override;
  void copy_bytes(const Tensor& from, const Tensor& to) override;
  void fill_bytes(const Tensor& tensor, std::span<const std::byte> element) override;

  const Routines& simd_;
  bool poison_;
  KernelTable table_{};
  Allocator allocator_;
  ThreadPool pool_;
};

// Each file of kernels enters its own.
void add_elementwise_kernels(KernelTable& table);
void add_embedding_kernels(KernelTable& table);
void add_norm_kernels(KernelTable& table);
void add_product_kernels(KernelTable& table);
void add_rope_kernels(KernelTable& table);
void add_flash_attention_kernels(KernelTable& table);
void add_unfused_attention_kernels(KernelTable& table);
void add_attention_merge_kernel(KernelTable& table);
void add_cross_entropy_kernels(KernelTable& table);
void add_optimizer_kernels(KernelTable& table);
void add_router_kernels(KernelTable& table);
void add_permutation_kernels(KernelTable& table);

}  // namespace rankscope::kernels::cpu
