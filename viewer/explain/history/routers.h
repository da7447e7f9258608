// Follows how evenly each router spreads its tokens.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

struct Collapse {
  std::string site;
  int64_t since = 0;
  // The number of experts that would give the load's entropy if they shared it evenly.
  double experts_before = 0;
  double experts_now = 0;
};

class Routers {
 public:
  void add_step(const StepView& view);
  // Of those that are collapsed now, the latest to become so.
  [[nodiscard]] std::optional<Collapse> collapse() const;

 private:
  struct Router {
    int64_t steps = 0;
    double usual = 0;
    double now = 0;
    double noise = 0;  // the usual distance from `usual`
    std::optional<int64_t> narrowing_since;
    bool collapsed = false;
  };
  std::map<std::string, Router> routers_;
};

}  // namespace rankscope::analysis
