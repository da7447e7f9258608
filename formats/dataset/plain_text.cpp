#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

// A paragraph has no final newline, so it is the same whether or not the file ends in one.
std::vector<std::string_view> split_at_blank_lines(std::string_view text) {
  std::vector<std::string_view> paragraphs;
  bool after_blank = true;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const bool blank = absl::StripAsciiWhitespace(line).empty();
    if (!blank && after_blank) paragraphs.push_back(line);
    if (!blank) paragraphs.back() = {paragraphs.back().begin(), line.end()};
    after_blank = blank;
  }
  return paragraphs;
}

class PlainText final : public Dataset {
 public:
  explicit PlainText(std::string_view text) : text_(text) {}
  explicit PlainText(text::TextFile file) : file_(std::move(file)), text_(file_->text()) {}

  [[nodiscard]] std::string format() const override { return "plain text, read as bytes"; }
  [[nodiscard]] int64_t sequence_count() const override { return std::ssize(paragraphs_); }
  [[nodiscard]] int64_t length(int64_t sequence) const override {
    return std::ssize(paragraphs_[sequence]);
  }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    std::ranges::transform(paragraphs_[sequence].substr(offset, out.size()), out.begin(),
                           [](char byte) { return static_cast<unsigned char>(byte); });
  }
  [[nodiscard]] std::string locate(int64_t sequence) const override {
    const auto offset = static_cast<size_t>(paragraphs_[sequence].data() - text_.data());
    return "line " + std::to_string(text::line_number(text_, offset));
  }
  [[nodiscard]] bool is_text() const override { return true; }

 private:
  std::optional<text::TextFile> file_;
  std::string_view text_;
  std::vector<std::string_view> paragraphs_ = split_at_blank_lines(text_);
};

}  // namespace

std::unique_ptr<Dataset> open_plain_text(text::TextFile file) {
  return std::make_unique<PlainText>(std::move(file));
}

std::unique_ptr<Dataset> dataset_from_text(std::string_view text) {
  return std::make_unique<PlainText>(text);
}

}  // namespace rankscope::dataset
