#include "viewer/diff/measure/scaling.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {
namespace {

struct Size {
  double squares = 0;
  uint64_t count = 0;
  bool usable = true;
};

std::map<int64_t, Size> sizes_by_rank(const WholeTensor& tensor) {
  std::map<int64_t, Size> sizes;
  for (const Event& piece : tensor.copies()) {
    const trace::Fingerprint& print = piece.fingerprint();
    const double least_normal = piece.tensor().dtype() == trace::DTYPE_F16 ? 1e-4 : 1e-30;
    Size& size = sizes[piece.rank()];
    size.squares += print.sum_of_squares() / std::pow(scale_of(piece.tensor()), 2);
    size.count += print.count();
    size.usable &=
        count_non_finite(piece.tensor()) == 0 &&
        (print.zero_count() == print.count() ||
         print.sum_of_squares() > least_normal * least_normal * static_cast<double>(print.count()));
  }
  return sizes;
}

std::optional<Scaling> measured_scaling(const WholeTensor& gradient, const WholeTensor& received) {
  const std::map<int64_t, Size> before = sizes_by_rank(gradient);
  Scaling scaling;
  double given = 0;
  double got = 0;
  for (const auto& [rank, after] : sizes_by_rank(received)) {
    const auto own = before.find(rank);
    if (own == before.end() || own->second.count != after.count || own->second.squares == 0 ||
        !own->second.usable || !after.usable)
      continue;
    scaling.by_rank[rank] = std::sqrt(after.squares / own->second.squares);
    given += own->second.squares;
    got += after.squares;
  }
  if (scaling.by_rank.empty()) return std::nullopt;
  scaling.whole = std::sqrt(got / given);
  return scaling;
}

// The stated factor also divides by the loss scale.
std::optional<Scaling> stated_scaling(const WholeTensor& gradient, const WholeTensor& result) {
  Scaling scaling{.whole = 0};
  for (const Event& piece : result.copies()) {
    const auto stated = find_value(settings_of(piece), trace::scope_keys::grad_factor);
    if (const double* factor = stated ? std::get_if<double>(&*stated) : nullptr)
      scaling.by_rank[piece.rank()] = *factor * scale_of(gradient.sample());
  }
  if (scaling.by_rank.empty()) return std::nullopt;
  for (const auto& [rank, factor] : scaling.by_rank)
    scaling.whole += factor / static_cast<double>(scaling.by_rank.size());
  return scaling;
}

}  // namespace

const WholeTensor* summed_gradient(const Update& update) {
  if (update.reduced != nullptr) return update.reduced;
  const WholeTensor* terms = update.terms;
  return terms != nullptr && terms->shards.size() == 1 && terms->shards.front().terms == 1
             ? terms
             : nullptr;
}

std::optional<Scaling> scaling_of(const Update& update) {
  const WholeTensor* gradient = summed_gradient(update);
  if (gradient == nullptr || gradient->pending) return std::nullopt;
  if (update.received == nullptr)
    return update.result == nullptr ? std::nullopt : stated_scaling(*gradient, *update.result);
  return update.received->pending ? std::nullopt : measured_scaling(*gradient, *update.received);
}

std::optional<double> median_scaling(const Assembly& assembly) {
  std::vector<double> factors;
  for (const Update& update : updates_of(assembly)) {
    if (const auto scaling = scaling_of(update)) factors.push_back(scaling->whole);
  }
  return factors.empty() ? std::nullopt : std::optional(upper_median(std::move(factors)));
}

bool is_unscaled(double factor) { return std::abs(factor - 1) < 1e-6; }

std::optional<Ratio> ratio_of(const WholeTensor* a, const WholeTensor* b) {
  if (a == nullptr || b == nullptr || a->is_local() || b->is_local()) return std::nullopt;
  double aa = 0;
  double ab = 0;
  double bb = 0;
  for (const Part& part : compare(*a, *b, {.whole = true, .with_profiles = false}).parts) {
    if (part.a.non_finite + part.b.non_finite > 0) return std::nullopt;
    aa += squared_norm(part.a.sketch);
    ab += dot(part.a.sketch, part.b.sketch);
    bb += squared_norm(part.b.sketch);
  }
  if (!(ab > 0)) return std::nullopt;
  return Ratio{ab / aa, std::sqrt(std::max(1 - ab / aa * ab / bb, 0.0))};
}

}  // namespace rankscope::analysis
