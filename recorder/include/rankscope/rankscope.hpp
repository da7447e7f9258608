// RAII over the C ABI. Header-only, so that librankscope exports no C++ symbol.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <utility>

#include "rankscope/rankscope.h"

namespace rankscope {

// A zeroed ABI struct with its size filled in.
template <typename Struct>
constexpr Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

// Outside any step and microbatch.
constexpr RankscopeWhere nowhere() {
  auto where = sized<RankscopeWhere>();
  where.step = -1;
  where.microbatch = -1;
  return where;
}

// The strings must outlive the attribute.
template <typename Value>
constexpr RankscopeAttribute attribute(const char* key, Value value) {
  auto result = sized<RankscopeAttribute>();
  result.key = key;
  if constexpr (std::integral<Value>) {
    result.type = RANKSCOPE_VALUE_INTEGER;
    result.integer = static_cast<int64_t>(value);
  } else if constexpr (std::floating_point<Value>) {
    result.type = RANKSCOPE_VALUE_REAL;
    result.real = value;
  } else {
    result.type = RANKSCOPE_VALUE_TEXT;
    result.text = value;
  }
  return result;
}

class RecorderError : public std::runtime_error {
 public:
  explicit RecorderError(int32_t status)
      : std::runtime_error(rankscope_last_error()), status_(status) {}
  [[nodiscard]] int32_t status() const { return status_; }

 private:
  int32_t status_;
};

// Owns a recorder. A default-constructed one records nothing.
class Recorder {
 public:
  Recorder() = default;
  // Throws RecorderError.
  explicit Recorder(const RankscopeOptions& options) {
    if (const int32_t status = rankscope_open(&options, &handle_); status != RANKSCOPE_OK) {
      throw RecorderError(status);
    }
  }
  Recorder(Recorder&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Recorder& operator=(Recorder&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { close(std::uncaught_exceptions() > exceptions_ ? 1 : 0); }

  [[nodiscard]] RankscopeRecorder* get() const { return handle_; }
  explicit operator bool() const { return handle_ != nullptr; }

  int32_t describe(int32_t section, std::span<const RankscopeAttribute> attributes) const {
    return rankscope_describe(handle_, section, attributes.data(), attributes.size());
  }
  int32_t describe(int32_t section, std::initializer_list<RankscopeAttribute> attributes) const {
    return rankscope_describe(handle_, section, attributes.begin(), attributes.size());
  }
  int32_t declare_group(const char* name, std::span<const int32_t> ranks) const {
    return rankscope_declare_group(handle_, name, ranks.data(), ranks.size());
  }
  int32_t close(int32_t exit_code, uint32_t flags = 0) {
    return rankscope_close(std::exchange(handle_, nullptr), exit_code, flags);
  }

 private:
  RankscopeRecorder* handle_ = nullptr;
  int exceptions_ = std::uncaught_exceptions();
};

// Records a scope or a collective. It ends as failed if an exception leaves it.
class Scope {
 public:
  Scope(const Recorder& recorder, const RankscopeWhere& where, const RankscopeScope& scope)
      : Scope(recorder, where, rankscope_begin_scope(recorder.get(), &where, &scope)) {}
  Scope(const Recorder& recorder, const RankscopeWhere& where, const RankscopeCollective& call)
      : Scope(recorder, where, rankscope_begin_collective(recorder.get(), &where, &call)) {}
  Scope(const Recorder& recorder, const RankscopeWhere& where, const char* name,
        int32_t kind = RANKSCOPE_SCOPE_REGION)
      : Scope(recorder, where, named(name, kind)) {}
  Scope(Scope&& other) noexcept
      : recorder_(other.recorder_),
        inside_(other.inside_),
        id_(std::exchange(other.id_, 0)),
        exceptions_(other.exceptions_) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  Scope& operator=(Scope&&) = delete;
  ~Scope() {
    end(std::uncaught_exceptions() > exceptions_ ? RANKSCOPE_OUTCOME_FAILED
                                                 : RANKSCOPE_OUTCOME_DONE);
  }

  // The place of records made inside this scope. It shares the caller's `site` string.
  [[nodiscard]] const RankscopeWhere& inside() const { return inside_; }

  // Ends the scope now. Later calls do nothing.
  void end(int32_t outcome, const char* message = nullptr) {
    rankscope_end(recorder_, &inside_, std::exchange(id_, 0), outcome, message);
  }

 private:
  Scope(const Recorder& recorder, const RankscopeWhere& where, RankscopeId id)
      : recorder_(recorder.get()), inside_(where), id_(id) {
    inside_.scope = id;
  }

  static RankscopeScope named(const char* name, int32_t kind) {
    auto scope = sized<RankscopeScope>();
    scope.name = name;
    scope.kind = kind;
    return scope;
  }

  RankscopeRecorder* recorder_;
  RankscopeWhere inside_;
  RankscopeId id_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace rankscope
