#pragma once

#include <simdjson.h>

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "formats/dataset/dataset.h"

namespace rankscope::dataset {

// One JSON object of a dataset.
struct JsonRecord {
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;  // empty if it has none
  std::vector<Document> documents;
  bool from_text = false;  // the tokens are the bytes of its "text"
};

// Says what is wrong with a record. The caller knows the file and the line.
class JsonRecordError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class JsonRecordParser {
 public:
  // Reuses the memory of `record`.
  void parse(std::string_view json, JsonRecord& record);

 private:
  simdjson::dom::parser parser_;
  std::vector<int64_t> scratch_;
};

}  // namespace rankscope::dataset
