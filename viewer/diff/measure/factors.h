// Measures how much of a difference is a multiple of one rank's pieces, or of all of them.
#pragma once

#include <map>
#include <vector>

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// Takes a comparison's parts while they still have their sketches.
class Fitter {
 public:
  void add(const Part& part);
  std::map<int64_t, Fit> finish();

 private:
  struct Sums {
    double product = 0;
    double squares = 0;
    double errors = 0;
    double lanes = 0;
    double unevenness = 0;

    void add(double own_squares, double own_count);
    // How many elements carry the norm of all pieces together.
    [[nodiscard]] double count() const;
  };

  void add(const Part& part, int64_t rank, const Sketch& sketch, double count);
  void fit(int64_t rank, const Sums& sums);

  std::map<int64_t, Sums> pools_;
  std::map<int64_t, Fit> fits_;
};

// On some rank, about one token may carry the whole norm of this gradient of an activation.
bool has_dominant_token(const WholeTensor& tensor);

// The largest common factor, less 1, on all of b or on one rank's pieces, as far as chance cannot
// explain it. What is left of the difference counts against it `purity` times.
double certain_factor(const Comparison& comparison, double purity);

// The same, whatever chance could explain.
double apparent_factor(const Comparison& comparison);

// The same for a factor that stands out of the rest and that the tokens carry alike, as no
// magnified noise does. It needs the profiles, which are worth making if `may_have_even_factor`.
double even_factor(const Comparison& comparison);
bool may_have_even_factor(const Comparison& comparison, double least);

}  // namespace rankscope::analysis
