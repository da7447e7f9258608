// Reads whole traces and files, for the tests of the format and of the recorder.
#pragma once

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include <filesystem>
#include <string>
#include <vector>

#include "formats/base/input_error.h"
#include "formats/trace/reader.h"
#include "tests/support/files.h"

namespace rankscope::test {

struct Contents {
  explicit Contents(const std::filesystem::path& folder) {
    const trace::Reader reader(folder);
    processes.assign(reader.processes().begin(), reader.processes().end());
    for (size_t process = 0; process < processes.size(); ++process) {
      reader.read(process, {}, [&](trace::Record& record, uint32_t) {
        const bool own = record.has_header() || record.has_lost_records() || record.has_close();
        if (!own) records.push_back(std::move(record));
      });
    }
    for (const trace::Damage& found : reader.damage()) damage.push_back(found.message);
  }

  [[nodiscard]] std::vector<trace::Record> of(trace::Record::BodyCase kind) const {
    std::vector<trace::Record> found;
    for (const trace::Record& record : records) {
      if (record.body_case() == kind) found.push_back(record);
    }
    return found;
  }

  [[nodiscard]] uint64_t lost(std::optional<trace::LossCause> cause = std::nullopt) const {
    uint64_t total = 0;
    for (const trace::Process& process : processes) {
      for (const trace::LostRecords& each : process.lost) {
        if (!cause || each.cause() == cause) total += each.count();
      }
    }
    return total;
  }

  [[nodiscard]] std::vector<std::string> serialized() const {
    std::vector<std::string> all;
    all.reserve(records.size());
    for (const trace::Record& record : records) all.push_back(record.SerializeAsString());
    return all;
  }

  std::vector<trace::Process> processes;
  std::vector<trace::Record> records;  // without the writer's own
  std::vector<std::string> damage;
};

// Whether `part` is `whole` with some elements left out.
inline bool is_subsequence(const std::vector<std::string>& part,
                           const std::vector<std::string>& whole) {
  size_t matched = 0;
  for (const std::string& element : whole) {
    if (matched < part.size() && part[matched] == element) ++matched;
  }
  return matched == part.size();
}

// Compares a message with one in Protobuf's text format.
template <typename Message>
void expect_message(const Message& actual, const std::string& text) {
  using google::protobuf::TextFormat;
  Message expected;
  ASSERT_TRUE(TextFormat::ParseFromString(text, &expected)) << text;
  std::string actual_text;
  std::string expected_text;
  ASSERT_TRUE(TextFormat::PrintToString(actual, &actual_text));
  ASSERT_TRUE(TextFormat::PrintToString(expected, &expected_text));
  EXPECT_EQ(actual_text, expected_text);
}

template <typename Action>
std::string input_error_of(const Action& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(no error)";
}

// Removes the old file first, because ext4 syncs one that is rewritten in place.
inline void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::remove(path);
  write_file(path, bytes);
}

}  // namespace rankscope::test
