#include "formats/trace/values.h"

#include <cstring>
#include <iterator>
#include <stdexcept>
#include <string>

#include "formats/base/codes.h"
#include "formats/base/floats.h"

namespace rankscope::trace {
namespace {

template <typename Stored, typename Result, typename Convert>
std::vector<Result> convert_all(std::span<const uint8_t> bytes, const Convert& convert) {
  std::vector<Result> result(bytes.size() / sizeof(Stored));
  for (size_t i = 0; i < result.size(); ++i) {
    Stored stored{};
    std::memcpy(&stored, bytes.data() + i * sizeof stored, sizeof stored);
    result[i] = convert(stored);
  }
  return result;
}

template <typename Stored, typename Result>
std::vector<Result> widen_all(std::span<const uint8_t> bytes) {
  return convert_all<Stored, Result>(bytes, [](Stored value) { return Result(value); });
}

std::vector<uint8_t> join_planes(const std::string& data, size_t planes) {
  if (planes <= 1) return {data.begin(), data.end()};
  std::vector<uint8_t> bytes(data.size());
  const size_t count = data.size() / planes;
  for (size_t plane = 0; plane < planes; ++plane) {
    for (size_t i = 0; i < count; ++i) {
      bytes[i * planes + plane] = static_cast<uint8_t>(data[plane * count + i]);
    }
  }
  return bytes;
}

}  // namespace

size_t element_bytes(DType dtype) { return dtype_traits(dtype).bytes; }

bool is_integer(DType dtype) { return dtype_traits(dtype).is_integer; }

bool TensorValues::add(const Values& fragment) {
  const uint64_t offset = fragment.offset();
  const size_t size = fragment.data().size();
  if (size == 0 || offset < bytes_.size() || offset > value_bytes_ ||
      size > value_bytes_ - offset || (fragment.planes() > 1 && size % fragment.planes() != 0)) {
    return false;
  }
  const auto next = ahead_.lower_bound(offset);
  if (next != ahead_.end() && next->first < offset + size) return false;
  if (next != ahead_.begin() && std::prev(next)->first + std::prev(next)->second.size() > offset) {
    return false;
  }
  ahead_.emplace_hint(next, offset, join_planes(fragment.data(), fragment.planes()));
  while (!ahead_.empty() && ahead_.begin()->first == bytes_.size()) {
    const std::vector<uint8_t>& joined = ahead_.begin()->second;
    bytes_.insert(bytes_.end(), joined.begin(), joined.end());
    ahead_.erase(ahead_.begin());
  }
  return true;
}

bool TensorValues::complete() const {
  return element_bytes(dtype_) != 0 && size() * element_bytes(dtype_) == value_bytes_;
}

size_t TensorValues::size() const {
  const size_t width = element_bytes(dtype_);
  return width == 0 ? 0 : bytes_.size() / width;
}

std::vector<int64_t> TensorValues::as_integers() const {
  switch (dtype_) {
    case DTYPE_I8:
      return widen_all<int8_t, int64_t>(bytes_);
    // A bool keeps its byte, so that a mask that was overwritten shows as such.
    case DTYPE_U8:
    case DTYPE_BOOL:
      return widen_all<uint8_t, int64_t>(bytes_);
    case DTYPE_I16:
      return widen_all<int16_t, int64_t>(bytes_);
    case DTYPE_U16:
      return widen_all<uint16_t, int64_t>(bytes_);
    case DTYPE_I32:
      return widen_all<int32_t, int64_t>(bytes_);
    case DTYPE_U32:
      return widen_all<uint32_t, int64_t>(bytes_);
    case DTYPE_I64:
      return widen_all<int64_t, int64_t>(bytes_);
    default:
      throw std::logic_error("as_integers needs an integer tensor, not dtype " +
                             std::to_string(dtype_));
  }
}

std::vector<double> TensorValues::as_doubles() const {
  switch (dtype_) {
    case DTYPE_F64:
      return widen_all<double, double>(bytes_);
    case DTYPE_F32:
      return widen_all<float, double>(bytes_);
    case DTYPE_BF16:
      return convert_all<uint16_t, double>(bytes_, from_bf16);
    case DTYPE_F16:
      return convert_all<uint16_t, double>(bytes_, from_f16);
    case DTYPE_F8_E4M3:
      return convert_all<uint8_t, double>(bytes_, from_f8_e4m3);
    case DTYPE_F8_E5M2:
      return convert_all<uint8_t, double>(bytes_, from_f8_e5m2);
    default:
      break;
  }
  if (!is_integer(dtype_)) return {};
  const std::vector<int64_t> integers = as_integers();
  return {integers.begin(), integers.end()};
}

}  // namespace rankscope::trace
