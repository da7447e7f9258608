// Follows the loss and the gradient norm through the lines that trainers print each step.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "viewer/logs/log.h"

namespace rankscope::logs {

// Every value is tested for NaN, but of a long run only a sample of the lines is parsed.
class StepReader {
 public:
  static constexpr std::array<std::string_view, 15> anchors = {
      "loss:",         "loss=",
      "loss'",         "loss\"",
      "loss ",         "Loss:",
      "Loss=",         "Loss ",
      "LOSS:",         "LOSS=",
      "grad norm",     "grad_norm",
      "grad-norm",     "skipped iterations",
      "nan iterations"};

  StepReader(Steps& steps, QuoteAt quote) : steps_(steps), quote_(std::move(quote)) {}

  void see(size_t anchor, std::string_view text, const char* at);
  // Call before the text moves.
  void end_block(std::string_view text);
  // Returns how many step lines the file had.
  int64_t end_file();
  [[nodiscard]] int64_t lines() const { return lines_; }

 private:
  std::optional<StepLine> parse(std::string_view text, const char* at, bool need_marker);
  void see_loss(std::string_view text, const char* at);
  void see_bad_loss(std::string_view text, const char* at);
  void see_bad_norm(std::string_view text, const char* at);
  void count(BadValues& values, std::string_view text, const char* at);

  Steps& steps_;
  QuoteAt quote_;
  const char* line_end_ = nullptr;
  const char* latest_ = nullptr;
  int64_t lines_ = 0;
  int64_t candidates_ = 0;
  int64_t stride_ = 1;
  int64_t runs_ = 0;
  BadValues run_;
  bool zero_loss_ = false;
  analysis::Series loss_{.name = "loss"};
  analysis::Series grad_norm_{.name = "grad_norm"};
};

}  // namespace rankscope::logs
