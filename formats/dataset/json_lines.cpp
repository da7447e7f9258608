// JSON objects, one after another or in one array. Only their places are kept in memory.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "formats/base/terminal.h"
#include "formats/dataset/json_record.h"
#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

constexpr size_t max_record_bytes = size_t{64} << 20;
constexpr size_t bytes_between_releases = size_t{16} << 20;
constexpr size_t npos = std::string_view::npos;

// Also skips byte order marks, which joining files with cat leaves in the middle.
size_t skip_blanks(std::string_view text, size_t at) {
  constexpr std::string_view mark = "\xef\xbb\xbf";
  while (true) {
    at = std::min(text.find_first_not_of(" \t\n", at), text.size());
    if (!text.substr(at).starts_with(mark)) return at;
    at += mark.size();
  }
}

// The size of the object that `text` starts with, or npos if it is never closed. It may span lines.
size_t object_size(std::string_view text) {
  static constexpr auto matters = [] {
    std::array<bool, 256> table{};
    for (const unsigned char c : std::string_view("{}\"\\\n")) table[c] = true;
    return table;
  }();
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (!matters[static_cast<unsigned char>(c)]) continue;
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\n') return npos;
      if (c == '\\') ++at;
    } else if (c == '{') {
      // Stops a line that was cut short from swallowing the rest of the file.
      if (at > 1 && text.substr(at - 2, 2) == "}\n") return npos;
      ++depth;
    } else if (c == '}' && --depth == 0) {
      return at + 1;
    }
  }
  return npos;
}

// Labels that were shifted already would be shifted twice, and the loss would still fall.
class ShiftEvidence {
 public:
  void add(const JsonRecord& record) {
    for (size_t i = 0; possible_ && i + 1 < record.labels.size(); ++i) {
      if (record.labels[i] == ignored_label) continue;
      possible_ = record.labels[i] == record.tokens[i + 1];
      telling_ += record.labels[i] != record.tokens[i] ? 1 : 0;
    }
  }
  [[nodiscard]] bool conclusive() const { return possible_ && telling_ >= 8; }

 private:
  bool possible_ = true;
  int64_t telling_ = 0;
};

class JsonDataset final : public Dataset {
 public:
  JsonDataset(std::filesystem::path path, text::TextFile file)
      : path_(std::move(path)), file_(std::move(file)), text_(file_.text()) {
    size_t at = skip_blanks(text_, 0);
    is_array_ = text_.substr(at).starts_with('[');
    if (is_array_) at = skip_blanks(text_, at + 1);
    ShiftEvidence shifted;
    size_t released = 0;
    while (at < text_.size() && !(is_array_ && text_[at] == ']')) {
      at = skip_blanks(text_, at + add_record(at));
      if (text_.substr(at).starts_with(',')) at = skip_blanks(text_, at + 1);
      shifted.add(record_);
      if (at - released > bytes_between_releases) {
        file_.release_pages();
        released = at;
      }
    }
    if (is_array_) {
      if (at == text_.size()) text::refuse(path_, "truncated: its JSON array is never closed");
      at = skip_blanks(text_, at + 1);
      if (at < text_.size()) fail(at, fmt::format("`{}` follows the JSON array", rest_of_line(at)));
    }
    if (shifted.conclusive()) {
      text::refuse(path_,
                   "its labels are shifted already: labels[i] is always input_ids[i + 1]; give "
                   "them unshifted, as transformers takes them");
    }
  }

  [[nodiscard]] std::string format() const override {
    return fmt::format("{} ({}{})", is_array_ ? "JSON array" : "JSON Lines",
                       from_text_ ? "text, read as bytes" : "input_ids",
                       has_labels_ ? ", with labels" : "");
  }
  [[nodiscard]] int64_t sequence_count() const override { return std::ssize(entries_); }
  [[nodiscard]] int64_t length(int64_t sequence) const override {
    return entries_[sequence].tokens;
  }
  [[nodiscard]] std::vector<Document> documents(int64_t sequence) const override {
    return entries_[sequence].whole ? Dataset::documents(sequence) : load(sequence).documents;
  }
  [[nodiscard]] bool has_labels() const override { return has_labels_; }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    std::copy_n(load(sequence).tokens.begin() + offset, out.size(), out.begin());
  }
  void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    const JsonRecord& record = load(sequence);
    const auto& labels = record.labels.empty() ? record.tokens : record.labels;
    std::copy_n(labels.begin() + offset, out.size(), out.begin());
  }
  [[nodiscard]] std::string locate(int64_t sequence) const override {
    return place(entries_[sequence].start, sequence);
  }
  void release_pages() const override { file_.release_pages(); }
  [[nodiscard]] bool is_text() const override { return from_text_; }

 private:
  struct Entry {
    size_t start;
    uint32_t bytes;
    uint32_t tokens : 31;
    uint32_t whole : 1;  // it is one document without padding
  };

  // An array is often all on one line.
  [[nodiscard]] std::string place(size_t at, int64_t sequence) const {
    const std::string line = fmt::format("line {}", text::line_number(text_, at));
    return is_array_ ? fmt::format("{}, element {}", line, sequence) : line;
  }

  [[noreturn]] void fail(size_t at, std::string_view problem) const {
    text::refuse(path_, fmt::format("{}: {}", place(at, sequence_count()), problem));
  }

  [[nodiscard]] std::string rest_of_line(size_t at) const {
    return text::excerpt(text_.substr(at, text_.find('\n', at) - at));
  }

  // Returns its size.
  size_t add_record(size_t at) {
    if (text_[at] != '{') {
      fail(at, fmt::format(R"(expected an object such as {{"input_ids": [1, 2]}}, but found `{}`)",
                           rest_of_line(at)));
    }
    const size_t bytes = object_size(text_.substr(at));
    if (bytes == npos) {
      fail(at,
           fmt::format("`{}` is truncated, or lacks a closing quote or brace", rest_of_line(at)));
    }
    if (bytes > max_record_bytes) {
      fail(at, fmt::format("this record has {} bytes, and the limit is {}; write one sample a line",
                           bytes, max_record_bytes));
    }
    try {
      parser_.parse(text_.substr(at, bytes), record_);
    } catch (const JsonRecordError& error) {
      fail(at, error.what());
    }
    if (entries_.empty()) from_text_ = record_.from_text;
    if (record_.from_text != from_text_) {
      fail(at, from_text_ ? R"(it has "input_ids", but the records before it have only "text")"
                          : R"(it has only "text", but the records before it have "input_ids")");
    }
    has_labels_ = has_labels_ || !record_.labels.empty();
    const auto tokens = static_cast<uint32_t>(record_.tokens.size());
    const bool whole = record_.documents.size() == 1 && record_.documents[0].length == tokens;
    loaded_ = sequence_count();
    entries_.push_back({at, static_cast<uint32_t>(bytes), tokens, whole});
    return bytes;
  }

  const JsonRecord& load(int64_t sequence) const {
    if (loaded_ == sequence) return record_;
    const Entry& entry = entries_[sequence];
    loaded_ = -1;
    try {
      parser_.parse(text_.substr(entry.start, entry.bytes), record_);
      if (record_.tokens.size() != entry.tokens) throw JsonRecordError("its length differs");
    } catch (const JsonRecordError& error) {
      text::refuse(path_, fmt::format("{} has changed since the file was opened: {}",
                                      locate(sequence), error.what()));
    }
    loaded_ = sequence;
    return record_;
  }

  std::filesystem::path path_;
  text::TextFile file_;
  std::string_view text_;
  std::vector<Entry> entries_;
  bool is_array_ = false;
  bool from_text_ = false;
  bool has_labels_ = false;

  // The record that was parsed last.
  mutable JsonRecordParser parser_;
  mutable JsonRecord record_;
  mutable int64_t loaded_ = -1;
};

}  // namespace

std::unique_ptr<Dataset> open_json(const std::filesystem::path& path, text::TextFile file) {
  return std::make_unique<JsonDataset>(path, std::move(file));
}

}  // namespace rankscope::dataset
