#include "viewer/import/input.h"

#include <zlib.h>

#include <cerrno>
#include <cstring>

namespace rankscope::imports {
namespace {

constexpr unsigned block_bytes = 1 << 16;

bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

bool is_wide_json(std::string_view start) {
  for (const char c : start) {
    if (c == '{') return start.substr(0, 4).find('\0') != std::string_view::npos;
    if (c != '\0' && c != '\xfe' && c != '\xff' && !is_blank(c)) break;
  }
  return false;
}

}  // namespace

Input::Input(const std::filesystem::path& path)
    : file_(gzopen(path.c_str(), "rb"), gzclose), path_(path), buffer_(block_bytes, '\0') {
  if (!file_) text::refuse(path, std::strerror(errno));
}

std::string_view Input::read() {
  if (wide_) return {};
  const int size = gzread(file_.get(), buffer_.data(), block_bytes);
  int error = Z_OK;
  gzerror(file_.get(), &error);
  if (error == Z_ERRNO) text::refuse(path_, std::strerror(errno));
  std::string_view bytes(buffer_.data(), std::max(size, 0));
  if (started_) return bytes;
  started_ = true;
  if (gzdirect(file_.get()) != 0 && is_wide_json(bytes)) return wide_.emplace(path_).text();
  if (bytes.starts_with(text::utf8_byte_order_mark))
    bytes.remove_prefix(text::utf8_byte_order_mark.size());
  return bytes;
}

bool JsonScanner::skip_blanks() {
  for (;; rest_.remove_prefix(1)) {
    if (rest_.empty()) rest_ = input_.read();
    if (rest_.empty()) return false;
    if (!is_blank(rest_.front())) return true;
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
