// Reads and writes one .safetensors file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/base/mapped_file.h"
#include "formats/checkpoint/output_file.h"

namespace rankscope::checkpoint {

// A safetensors element type. Stored bytes need no alignment.
struct StoredDtype {
  std::string_view name;
  int64_t bytes = 0;
  // Null where there is no such conversion. Narrowing rounds to nearest, ties to even.
  void (*widen)(const char* from, std::span<float> to) = nullptr;
  void (*narrow)(std::span<const float> from, char* to) = nullptr;
};

// Or nullptr.
const StoredDtype* find_stored_dtype(std::string_view name);

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
  std::string dtype = "F32";  // as the format spells it; F32, BF16, F16 and F64 convert to fp32
  bool operator==(const TensorSpec&) const = default;
};

// Part of a tensor seen as a matrix: the last axis gives the columns, and all others the rows. So a
// vector is one row. A negative count means up to the end.
struct Slice {
  int64_t first_row = 0;
  int64_t rows = -1;
  int64_t first_column = 0;
  int64_t columns = -1;
};

// Replaces negative counts. Throws std::out_of_range if the slice leaves the matrix.
Slice resolve(Slice slice, int64_t rows, int64_t columns);

// Maps the file, and checks its whole header. Everything here throws InputError for a bad file.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const { return tensors_; }  // by name
  [[nodiscard]] const TensorSpec* find(std::string_view name) const;                 // or nullptr
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const { return metadata_; }

  // `out` gets the slice row by row, and must have its size.
  void read(std::string_view name, const Slice& slice, std::span<float> out) const;

 private:
  std::filesystem::path path_;
  text::MappedFile file_;
  std::vector<TensorSpec> tensors_;
  std::vector<const char*> data_;  // of each tensor
  std::map<std::string, std::string> metadata_;
};

// Holds no tensor in memory. A failed write, such as to a full disk, throws InputError. The file
// is removed again unless finish() succeeds.
class SafetensorsWriter {
 public:
  // Replaces any file at `path`. `append` needs a dtype of F32, BF16 or F16.
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors,
                    const std::map<std::string, std::string>& metadata = {{"format", "pt"}});

  // Adds the tensor's next values in row-major order, rounded to its dtype. Tensors may come in any
  // order, each in any number of pieces.
  void append(std::string_view name, std::span<const float> values);

  // The same for elements of any dtype that are already as the file stores them.
  void append_stored(std::string_view name, std::string_view bytes);

  // Throws std::logic_error if a tensor is incomplete.
  void finish();

 private:
  // The bytes of a tensor that are still to be written, counted from the end of the header.
  struct Remainder {
    const StoredDtype* dtype = nullptr;
    int64_t next = 0;
    int64_t end = 0;
  };

  Remainder& remainder_of(std::string_view name);

  OutputFile file_;
  int64_t data_start_ = 0;
  std::map<std::string, Remainder, std::less<>> remainders_;
};

}  // namespace rankscope::checkpoint
