// The fingerprint's speed against memcpy, in alternating runs on one core, beyond the cache.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/fingerprint/fingerprint.h"

namespace {

using namespace rankscope::kernels;

constexpr size_t bytes = size_t{256} << 20;

template <typename Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<std::byte> ordinary_values(DType dtype) {
  std::vector<std::byte> data(bytes);
  std::minstd_rand engine(1);
  for (size_t at = 0; at < bytes; at += size_of(dtype)) {
    const auto real = std::bit_cast<uint32_t>(std::uniform_real_distribution(-1.0F, 1.0F)(engine));
    const uint32_t bits = dtype == DType::f32    ? real
                          : dtype == DType::bf16 ? real >> 16
                                                 : real & 0xbfff;
    std::memcpy(&data[at], &bits, size_of(dtype));
  }
  return data;
}

}  // namespace

int main() {
  std::vector<std::byte> copy(bytes);
  fmt::print("fingerprint against memcpy, 256 MiB, best of 7\n");
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::i32}) {
    const std::vector<std::byte> data = ordinary_values(dtype);
    for (const int64_t columns : {512, 4096}) {
      const auto rows = static_cast<int64_t>(bytes / size_of(dtype)) / columns;
      const PlacedAxis axes[] = {{AxisRole::row, rows, columns}, {AxisRole::column, columns, 1}};
      double print_time = 1e9;
      double copy_time = 1e9;
      for (int round = 0; round < 7; ++round) {
        print_time =
            std::min(print_time, seconds([&] { fingerprint({data.data(), dtype, axes}); }));
        copy_time = std::min(copy_time, seconds([&] {
                               std::memcpy(copy.data(), data.data(), bytes);
                               asm volatile("" : : "r"(copy.data()) : "memory");
                             }));
      }
      fmt::print("  {:5} {:4} columns  {:5.1f} GB/s  memcpy {:5.1f} GB/s  ratio {:.2f}\n",
                 name_of(dtype), columns, bytes / print_time / 1e9, bytes / copy_time / 1e9,
                 copy_time / print_time);
    }
  }
}
