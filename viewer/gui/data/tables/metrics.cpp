#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "formats/trace/conventions.h"
#include "formats/trace/trace.pb.h"
#include "viewer/gui/data/tables/tables.h"

namespace rankscope::tables {

std::vector<Metric> metrics_of(const Source& source, const Effort& effort) {
  struct Extremes {
    double least = 0;
    double most = 0;
    int64_t rank = 0;
  };
  std::map<std::string, std::map<int64_t, Extremes>> found;
  const auto add = [&](int64_t rank, const trace::Record& record) {
    if (record.step() < 0) return;
    const double value = record.metric().value();
    const Extremes alone{value, value, rank};
    Extremes& known = found[record.metric().name()].try_emplace(record.step(), alone).first->second;
    if (!std::isfinite(known.most)) return;
    if (!std::isfinite(value)) known = alone;
    if (value > known.most) known = {known.least, value, rank};
    known.least = std::min(known.least, value);
  };
  scan(source, effort, trace::Record::kMetric, {}, add);
  std::vector<Metric> metrics;
  for (const auto& [name, steps] : found) {
    Metric& metric = metrics.emplace_back(Metric{.name = name});
    for (const auto& [step, extremes] : steps) {
      metric.steps.push_back(static_cast<double>(step));
      metric.least.push_back(extremes.least);
      metric.most.push_back(extremes.most);
      metric.rank_of_most.push_back(extremes.rank);
    }
  }
  constexpr std::array<std::string_view, 4> first{
      trace::metric_names::loss, trace::metric_names::grad_norm, trace::metric_names::live_bytes,
      trace::metric_names::peak_bytes};
  std::ranges::stable_sort(metrics, {}, [&](const Metric& metric) {
    return std::ranges::find(first, metric.name) - first.begin();
  });
  return metrics;
}

}  // namespace rankscope::tables
