// Runs a rule where one of its anchors was found, and keeps what it says.
#pragma once

#include <re2/re2.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "viewer/logs/log.h"

namespace rankscope::logs {

struct Hit {
  std::string_view text;  // the block, with what came before and after
  const char* at = nullptr;
  int64_t position = 0;
  int64_t steps_before = 0;
  bool near_end = false;
};

// A pattern takes microseconds, and a log may repeat one error ten million times. So once a rule
// has run often, a line that differs from an earlier one of its process only in its digits is just
// counted.
class Matcher {
 public:
  Matcher(Log& log, QuoteAt quote);

  [[nodiscard]] const std::vector<std::string_view>& anchors() const { return anchors_; }

  void begin_file(const Speaker& owner);
  void see(size_t anchor, const Hit& hit);

 private:
  struct State {
    const Rule* rule = nullptr;
    std::unique_ptr<re2::RE2> pattern;
    int64_t runs = 0;
    size_t kept = 0;
  };
  struct Remembered {
    uint64_t key = 0;
    int32_t sighting = -1;
  };

  static std::optional<std::string_view> match(State& state, const Hit& hit, Sighting& sighting);
  int32_t examine(State& state, Hit hit, const Speaker& speaker);
  bool is_explained(const Hit& hit, std::string_view span);
  int32_t keep(State& state, Sighting sighting, const Hit& hit, std::string_view span,
               const Speaker& prefix);
  const Speaker& prefix_of(const Hit& hit);
  void repeat(int32_t sighting, const Hit& hit);

  Log& log_;
  QuoteAt quote_;
  Speaker owner_;
  bool failed_ = false;           // a fatal error was seen, so unknown errors no longer matter
  int64_t prefix_position_ = -1;  // of the previous hit
  Speaker prefix_;
  std::vector<State> states_;
  std::vector<std::string_view> anchors_;
  std::vector<size_t> state_of_anchor_;
  std::vector<Remembered> remembered_;
  std::unordered_map<uint64_t, std::vector<int32_t>> of_process_;  // by rule and speaker
};

}  // namespace rankscope::logs
