// Reads the caller's structs, which may come from an older or a newer rankscope.h.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>

#include "rankscope/rankscope.h"

namespace rankscope::recorder {

// Becomes a status and the text of rankscope_last_error.
class Failure : public std::runtime_error {
 public:
  Failure(int32_t status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] int32_t status() const { return status_; }

 private:
  int32_t status_;
};

inline void require(bool condition, const std::string& message) {
  if (!condition) throw Failure(RANKSCOPE_ERROR_ARGUMENT, message);
}

// Fields that the caller's version lacks are zero.
template <typename Struct>
Struct widen(const void* given, size_t size) {
  Struct value{};
  std::memcpy(&value, given, std::min(size, sizeof value));
  return value;
}

// One argument. False if it is null or its size was never set.
template <typename Struct>
class Given {
 public:
  explicit Given(const Struct* given) : value_(given) {
    if (given == nullptr || given->struct_size == 0) [[unlikely]] {
      value_ = nullptr;
    } else if (given->struct_size < sizeof(Struct)) [[unlikely]] {
      widened_ = widen<Struct>(given, given->struct_size);
      value_ = &widened_;
    }
  }
  Given(const Given&) = delete;
  Given& operator=(const Given&) = delete;

  explicit operator bool() const { return value_ != nullptr; }
  const Struct& operator*() const { return *value_; }
  const Struct* operator->() const { return value_; }

 private:
  const Struct* value_;
  Struct widened_;  // left uninitialised on the common path
};

// An array whose stride is its first element's size. A null one is empty.
template <typename Struct>
class GivenArray {
 public:
  GivenArray(const Struct* first, size_t count)
      : first_(first), count_(first == nullptr ? 0 : count) {}

  [[nodiscard]] size_t size() const { return count_; }
  [[nodiscard]] bool valid() const { return count_ == 0 || first_->struct_size != 0; }
  Struct operator[](size_t index) const {
    const size_t stride = first_->struct_size;
    return widen<Struct>(reinterpret_cast<const std::byte*>(first_) + index * stride, stride);
  }

 private:
  const Struct* first_;
  size_t count_;
};

// An array of plain values. A null one is empty.
template <typename Value>
std::span<const Value> given_span(const Value* first, size_t count) {
  return {first, first == nullptr ? 0 : count};
}

inline constexpr RankscopeWhere outside_steps{
    .struct_size = sizeof(RankscopeWhere), .step = -1, .microbatch = -1};

}  // namespace rankscope::recorder
