#include "formats/dataset/dataset.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view multi_keys[] = {"input_ids", "labels", "attention_mask"};

bool is_json_name(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().native());
  return extension == ".jsonl" || extension == ".json" || extension == ".ndjson";
}

// Prose may open with a bracket, but not with {" or [{".
bool looks_like_json(std::string_view text) {
  std::string start;
  for (const char c : text.substr(0, 4096)) {
    if (!absl::ascii_isspace(c)) start += c;
  }
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

// Any one of a set's files stands for the set: leaving its labels out would go unnoticed.
fs::path without_multi_key_suffix(const fs::path& prefix) {
  const std::string& name = prefix.native();
  for (const auto key : multi_keys) {
    const std::string suffix = multi_key_prefix("", key);
    if (name.ends_with(suffix)) return name.substr(0, name.size() - suffix.size());
  }
  return prefix;
}

// The first few datasets in `folder` whose names begin with `start`.
std::string list_datasets(const fs::path& folder, const std::string& start) {
  constexpr size_t most = 5;
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
       !error && entry != end; entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (!name.native().starts_with(start)) continue;
    if (name.extension() == ".idx") names.insert(folder / without_multi_key_suffix(name.stem()));
    if (is_json_name(name) || name.extension() == ".txt") names.insert(folder / name);
    if (names.size() > most) names.erase(std::prev(names.end()));
  }
  return absl::StrJoin(names, ", ");
}

std::unique_ptr<Dataset> open_text_format(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().native());
  if (extension == ".csv" || extension == ".tsv") {
    text::refuse(path,
                 "tables are not supported; convert it to JSON Lines, or name it .txt to train on "
                 "its bytes");
  }
  text::TextFile file(path);
  if (is_json_name(path) || looks_like_json(file.text())) return open_json(path, std::move(file));
  return open_plain_text(std::move(file));
}

bool names_pair(const fs::path& path) {
  return path.extension() == ".bin" || path.extension() == ".idx";
}

// A prefix may itself end in .bin, as in corpus.bin.idx.
fs::path prefix_of(const fs::path& path) {
  return names_pair(path) && !has_indexed_file(path) ? fs::path(path).replace_extension() : path;
}

bool is_text_file(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error)) && !fs::is_directory(path, error) &&
         !names_pair(path);
}

bool has_multi_key_file(const fs::path& set) {
  return std::ranges::any_of(
      multi_keys, [&](auto key) { return has_indexed_file(multi_key_prefix(set, key)); });
}

std::unique_ptr<Dataset> open_any(const fs::path& path) {
  if (is_text_file(path)) return open_text_format(path);
  const fs::path prefix = prefix_of(path);
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  const auto status = fs::symlink_status(path, error);

  const fs::path set = without_multi_key_suffix(prefix);
  if (set == prefix && has_indexed_file(prefix)) return open_indexed(prefix);
  if (has_multi_key_file(set)) return open_multi_key(set);

  if (is_folder) {
    const std::string inside = list_datasets(path, "");
    text::refuse(path, "this is a folder; give a .bin/.idx prefix or one file" +
                           (inside.empty() ? "" : ", such as " + inside));
  }
  if (status.type() != fs::file_type::not_found) text::refuse(path, error.message());
  const std::string similar = list_datasets(path.parent_path(), prefix.filename());
  text::refuse(path, fmt::format("no such file, and no {}.idx{}", prefix.filename().string(),
                                 similar.empty() ? "" : "; did you mean " + similar + "?"));
}

}  // namespace

std::vector<Document> Dataset::documents(int64_t sequence) const {
  if (length(sequence) == 0) return {};
  return {{0, length(sequence)}};
}

IdRange Dataset::token_range(int64_t sequence, int64_t offset, int64_t count) const {
  std::vector<int64_t> tokens(count);
  read_tokens(sequence, offset, tokens);
  const auto [least, most] = std::ranges::minmax(tokens);
  return {least, most};
}

std::string Dataset::locate(int64_t sequence) const {
  return "sequence " + std::to_string(sequence);
}

std::vector<Document> documents_of_mask(std::span<const int64_t> mask) {
  std::vector<Document> documents;
  for (int64_t i = 0; i < std::ssize(mask); ++i) {
    if (mask[i] == 0) continue;
    if (i == 0 || mask[i] != mask[i - 1]) documents.push_back({i, 0});
    ++documents.back().length;
  }
  return documents;
}

bool is_indexed(const fs::path& path) {
  const fs::path prefix = prefix_of(path);
  return !is_text_file(path) &&
         (has_indexed_file(prefix) || has_multi_key_file(without_multi_key_suffix(prefix)));
}

std::unique_ptr<Dataset> open_dataset(const fs::path& path) {
  auto data = open_any(path);
  for (int64_t sequence = 0; sequence < data->sequence_count(); ++sequence) {
    if (!data->documents(sequence).empty()) return data;
  }
  text::refuse(path, data->sequence_count() == 0
                         ? "it is empty: there are no tokens to train on"
                         : fmt::format("no tokens to train on: its {} sequences are all empty or "
                                       "masked out",
                                       data->sequence_count()));
}

}  // namespace rankscope::dataset
