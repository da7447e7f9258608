#pragma once

#include "viewer/check/shell/expansion.h"

namespace rankscope::check::shell {

// Whether a command succeeds.
struct Truth {
  std::optional<bool> value = true;
  Unknown cause;  // if there is no value

  static Truth depending_on(std::string_view text) { return {{}, {unknown_in(text).names}}; }
  Truth operator!() const { return value ? Truth{!*value} : *this; }
};

Truth both(const Truth& a, const Truth& b);
inline Truth either(const Truth& a, const Truth& b) { return !both(!a, !b); }

// As (( EXPRESSION )).
Truth is_nonzero(std::string_view expression, Expander& expander);
// The words between [[ and ]] as written if `extended`; otherwise the expanded ones of [ or test.
Truth evaluate_test(const Words& words, bool extended, Expander& expander);

}  // namespace rankscope::check::shell
