// A user's own tolerances for chosen sites.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace rankscope::analysis {

class Overrides {
 public:
  Overrides() = default;
  // Each line is `SITE [TENSOR] LIMIT`: two shell patterns, and a relative error or `ignore`.
  // Throws InputError, naming the line.
  explicit Overrides(const std::filesystem::path& file);

  // That of the last line that matches. Infinite for `ignore`.
  [[nodiscard]] std::optional<double> limit_for(const std::string& site,
                                                const std::string& tensor) const;

  [[nodiscard]] bool empty() const { return rules_.empty(); }

  // The lines that `limit_for` never matched, which are probably misspelt.
  [[nodiscard]] std::vector<std::string> unused() const;

 private:
  struct Rule {
    std::string site;
    std::string tensor;
    double limit = 0;
    size_t line = 0;
    mutable bool used = false;
  };
  std::vector<Rule> rules_;
};

}  // namespace rankscope::analysis
