// Puts a tensor's elements together again from its `Values` records.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// In bytes; 0 for a type that this version does not know.
size_t element_bytes(DType dtype);

// Integers and bool.
bool is_integer(DType dtype);

class TensorValues {
 public:
  // `value_bytes` is that of the Tensor or TensorResult. Memory is taken only as fragments arrive.
  TensorValues(DType dtype, uint64_t value_bytes) : dtype_(dtype), value_bytes_(value_bytes) {}

  // Fragments may come in any order. Returns false, and ignores it, for one that is malformed,
  // lies outside the tensor or overlaps another.
  bool add(const Values& fragment);

  // Whether every byte has arrived, and they make whole elements of a known type.
  [[nodiscard]] bool complete() const;

  [[nodiscard]] DType dtype() const { return dtype_; }

  // The rest give the local elements in row-major order, up to the first missing fragment.
  [[nodiscard]] std::span<const uint8_t> bytes() const { return bytes_; }
  [[nodiscard]] size_t size() const;
  // Exact, but for int64 values beyond 2^53.
  [[nodiscard]] std::vector<double> as_doubles() const;
  // Throws std::logic_error unless is_integer(dtype()).
  [[nodiscard]] std::vector<int64_t> as_integers() const;

 private:
  DType dtype_;
  uint64_t value_bytes_;
  std::vector<uint8_t> bytes_;
  std::map<uint64_t, std::vector<uint8_t>> ahead_;  // fragments past a gap, by offset
};

}  // namespace rankscope::trace
