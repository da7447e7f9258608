#include <algorithm>
#include <utility>

#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

// A paragraph has no final newline, so it is the same whether or not the file ends in one.
std::vector<std::string_view> split_at_blank_lines(std::string_view text) {
  std::vector<std::string_view> paragraphs;
  size_t start = std::string_view::npos;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find('\n', at), text.size());
    if (text.substr(at, end - at).find_first_not_of(" \t\f\v") == std::string_view::npos) {
      start = std::string_view::npos;
    } else {
      if (start == std::string_view::npos) {
        start = at;
        paragraphs.emplace_back();
      }
      paragraphs.back() = text.substr(start, end - start);
    }
    at = end + 1;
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
