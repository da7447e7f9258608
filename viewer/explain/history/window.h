// The recent values of one number, and whether a new one lies far above them.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

namespace rankscope::analysis {

inline double median_of(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

class Window {
 public:
  static constexpr size_t length = 48;
  // With fewer values, their spread says little about the next.
  static constexpr size_t settled = 16;

  void add(double value) {
    if (values_.size() == length) values_.pop_front();
    values_.push_back(value);
    median_ = median_of(values());
    highest_ = std::ranges::max(values_);
  }

  [[nodiscard]] size_t size() const { return values_.size(); }
  [[nodiscard]] bool is_settled() const { return size() >= settled; }
  [[nodiscard]] std::vector<double> values() const { return {values_.begin(), values_.end()}; }
  [[nodiscard]] double median() const { return median_; }
  // The median of the last few.
  [[nodiscard]] double latest() const {
    return median_of({values_.end() - std::min<int64_t>(std::ssize(values_), 5), values_.end()});
  }
  [[nodiscard]] double highest() const { return highest_; }

  // A standard deviation, from neighbours' differences, so that a trend does not count.
  [[nodiscard]] double noise() const {
    std::vector<double> gaps;
    for (size_t i = 1; i < size(); ++i) gaps.push_back(std::abs(values_[i] - values_[i - 1]));
    return 1.05 * median_of(std::move(gaps));
  }

  // The values span this band. After a steep fall, the older ones say nothing about the next.
  [[nodiscard]] std::pair<double, double> band() const {
    if (values_.empty()) return {0, 0};
    const auto half = values_.begin() + std::ssize(values_) / 2;
    const bool falls =
        median_of({values_.begin(), half}) - median_of({half, values_.end()}) > 2 * noise();
    const auto [low, high] = std::minmax_element(falls ? half : values_.begin(), values_.end());
    return {*low, *high};
  }

  // By how many widths of the band a value lies above it.
  [[nodiscard]] double excess(double value, double least_width) const {
    if (!is_settled() || value <= median_) return 0;
    const auto [low, high] = band();
    const double width = std::max({high - low, least_width, 3 * noise()});
    return width > 0 ? (value - high) / width : 0;
  }

 private:
  std::deque<double> values_;
  double median_ = 0;
  double highest_ = 0;
};

}  // namespace rankscope::analysis
