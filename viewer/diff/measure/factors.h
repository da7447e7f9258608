// Measures how much of a difference is a multiple of one rank's pieces, or of all of them.
#pragma once

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// Takes a comparison's parts while they still have their sketches.
class FactorFitter {
 public:
  void add(const Part& part);
  std::map<int64_t, FactorFit> finish();

 private:
  struct Sums {
    double product = 0;
    double squares = 0;
    double errors = 0;
    double lanes = 0;
    double unevenness = 0;

    void add(double own_squares, double own_count);
    // The effective elements of all pieces together: (sum |s|^2)^2 / sum (|s|^4 / n).
    [[nodiscard]] double count() const;
  };

  void add(const Part& part, int64_t rank, const Sketch& sketch, double count);
  void fit(int64_t rank, const Sums& sums);

  std::map<int64_t, Sums> pools_;
  std::map<int64_t, FactorFit> fits_;
};

// On some rank this gradient of an activation has fewer effective elements than one token has
// columns, so a single token may carry its whole norm.
bool has_dominant_token(const WholeTensor& tensor);

// The largest |x| of the comparison's fits: by how much a factor differs from 1.
double fitted_factor(const Comparison& comparison);

// The same less what chance explains, and less `rest_weight` times the rest's relative size.
double significant_factor(const Comparison& comparison, double rest_weight);

// The same for a factor that the tokens carry alike, as magnified noise does not. It needs the
// profiles, which are worth making only if `may_have_uniform_factor`.
double uniform_factor(const Comparison& comparison);
bool may_have_uniform_factor(const Comparison& comparison, double least);

// The difference as a sum of multiples of all ranks' pieces at once, by least squares.
struct RankFit {
  Ranks ranks;
  std::vector<double> shares;
  std::vector<double> deviations;  // standard, of the shares
  std::vector<double> sizes;       // the norm of each rank's part of the difference
  double squared_error = 0;
  double squared_rest = 0;
};
// Nothing if the parts do not determine it.
std::optional<RankFit> fit_ranks(const std::vector<Part>& parts);

}  // namespace rankscope::analysis
