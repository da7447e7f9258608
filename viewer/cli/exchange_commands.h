// `rankscope import` and `rankscope export`. Each returns the exit code, and throws InputError.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankscope::cli {

struct ImportArguments {
  std::vector<std::string> paths;
  std::string output;
  bool overwrite = false;
};

struct ExportArguments {
  std::string trace;
  std::string format;
  std::string output;
  bool overwrite = false;
  std::optional<int64_t> attempt;
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  std::string site;
  std::string tensor;
  std::string table;
};

int run_import(const ImportArguments& arguments);
int run_export(const ExportArguments& arguments);

}  // namespace rankscope::cli
