// The loss over the whole run, in constant memory. It shows what no single step does.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace rankscope::analysis {

// The loss has risen from its best, and stays there to the end.
struct Relapse {
  int64_t since = 0;
  double best = 0;
  double end = 0;
  // Half of what the run had gained is lost, or all of it.
  bool is_grave = false;
  bool is_total = false;
  // The highest learning rate up to the best loss, and after it.
  double rate_then = 0;
  double rate_later = 0;

  [[nodiscard]] bool is_under_rising_rate() const { return rate_later > 1.5 * rate_then; }
};

class Course {
 public:
  void add(int64_t step, double loss, double rate);

  [[nodiscard]] std::optional<Relapse> find_relapse() const;
  // The run is long enough to tell, and ends about where it began or higher.
  [[nodiscard]] bool has_learnt_nothing() const;

 private:
  struct Point {
    int64_t step = 0;  // its first
    double loss = 0;
    double rate = 0;
  };

  [[nodiscard]] size_t span() const;
  [[nodiscard]] double level_at(size_t first, size_t count) const;
  [[nodiscard]] double last_level() const;

  std::vector<Point> points_;  // each for `stride_` steps
  std::vector<Point> open_;
  size_t stride_ = 1;
  double first_ = 0;
  bool is_signed_ = false;  // as a policy's loss is, which need not fall
};

}  // namespace rankscope::analysis
