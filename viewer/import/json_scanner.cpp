#include "viewer/import/json_scanner.h"

#include <absl/strings/ascii.h>

#include "formats/base/mapped_file.h"

namespace rankscope::imports {

bool JsonScanner::skip_blanks() {
  for (;; rest_.remove_prefix(1)) {
    if (rest_.empty()) rest_ = input_.read();
    if (rest_.empty()) return false;
    if (!absl::ascii_isspace(rest_.front())) return true;
  }
}

bool JsonScanner::take(char sign) {
  if (!skip_blanks() || rest_.front() != sign) return false;
  rest_.remove_prefix(1);
  return true;
}

const std::string* JsonScanner::value() {
  value_.clear();
  if (!skip_blanks()) return nullptr;
  int64_t depth = 0;
  bool quoted = false;
  bool escaped = false;
  for (; !rest_.empty(); rest_ = input_.read()) {
    for (size_t i = 0; i < rest_.size(); ++i) {
      const char c = rest_[i];
      size_t end = 0;
      if (quoted) {
        // No string spans lines, so a stray quote misleads only until the end of its own.
        quoted = escaped || (c != '"' && c != '\n');
        escaped = !escaped && c == '\\';
        if (quoted || depth > 0) continue;
        end = i + 1;
      } else if (c == '"') {
        quoted = true;
        continue;
      } else if (c == '{' || c == '[') {
        ++depth;
        continue;
      } else if (c == '}' || c == ']' || c == ',') {
        const bool scalar = depth == 0;
        if (!scalar && (c == ',' || --depth > 0)) continue;
        // A sign where a value should start is passed as one, so that the caller always advances.
        end = scalar && (i > 0 || !value_.empty()) ? i : i + 1;
      } else {
        continue;
      }
      value_ += rest_.substr(0, end);
      rest_.remove_prefix(end);
      return &value_;
    }
    if (value_.size() + rest_.size() > most_value_bytes)
      text::refuse(path_, "a JSON value is longer than the limit of 64 MiB");
    value_ += rest_;
  }
  return nullptr;
}

}  // namespace rankscope::imports
