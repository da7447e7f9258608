// The fingerprint's speed against memcpy, in alternating runs on one core, beyond the cache.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <ctime>
#include <memory>
#include <random>
#include <vector>

#include "kernels/fingerprint/row_kernels.h"

namespace {

using namespace rankscope::kernels;

constexpr size_t bytes = size_t{256} << 20;
constexpr int rounds = 7;

// Processor time, which other work on the machine does not add to.
template <typename Work>
double seconds(const Work& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// Aligned as PyTorch's tensors and the trainer's are.
struct alignas(64) Buffer : std::array<std::byte, bytes> {};

void fill_with_ordinary_values(DType dtype, Buffer& data) {
  std::minstd_rand engine(1);
  for (size_t at = 0; at < bytes; at += size_of(dtype)) {
    const auto real = std::bit_cast<uint32_t>(std::uniform_real_distribution(-1.0F, 1.0F)(engine));
    const uint32_t bits = dtype == DType::f32    ? real
                          : dtype == DType::bf16 ? real >> 16
                                                 : real & 0xbfff;
    std::memcpy(&data[at], &bits, size_of(dtype));
  }
}

// One line: each instruction set's speed, and its share of memcpy's.
void race(DType dtype, int64_t columns, const Buffer& data, Buffer& copy) {
  const auto rows = static_cast<int64_t>(bytes / size_of(dtype)) / columns;
  const PlacedAxis axes[] = {{AxisRole::row, rows, columns}, {AxisRole::column, columns, 1}};
  const auto sets = supported_row_kernels();
  std::vector<double> print_times(sets.size(), 1e9);
  double copy_time = 1e9;
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sets.size(); ++i) {
      print_times[i] = std::min(
          print_times[i], seconds([&] { fingerprint({data.data(), dtype, axes}, {}, &sets[i]); }));
    }
    copy_time = std::min(copy_time, seconds([&] {
                           std::memcpy(copy.data(), data.data(), bytes);
                           asm volatile("" : : "r"(copy.data()) : "memory");
                         }));
  }
  fmt::print("  {:5} {:4} columns  memcpy {:4.1f}", name_of(dtype), columns,
             bytes / copy_time / 1e9);
  for (size_t i = 0; i < sets.size(); ++i) {
    fmt::print("  {} {:4.1f} ({:.2f})", sets[i].name, bytes / print_times[i] / 1e9,
               copy_time / print_times[i]);
  }
  fmt::print("\n");
}

}  // namespace

int main() {
  const auto data = std::make_unique<Buffer>();
  const auto copy = std::make_unique<Buffer>();
  fmt::print("fingerprint of 256 MiB in GB/s (and against memcpy), best of {}\n", rounds);
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::i32}) {
    fill_with_ordinary_values(dtype, *data);
    for (const int64_t columns : {512, 4096}) race(dtype, columns, *data, *copy);
  }
}
