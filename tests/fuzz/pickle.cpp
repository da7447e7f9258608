// Flight Recorder dumps, one a rank, through to the trace that they become. Their JSON form and
// the profiler's traces take the same way in.
#include "tests/fuzz/target.h"
#include "tests/fuzz/traces.h"
#include "tests/support/files.h"
#include "viewer/import/open.h"
#include "viewer/import/plain.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;
using imports::Plain;

void read(std::string_view input, const fs::path& folder) {
  int rank = 0;
  for (const std::string& file : split_files(input)) {
    test::write_file(folder / ("trace_" + std::to_string(rank++)), file);
  }
  imports::import_into(imports::recognise(folder), folder / "out", false);
  require(read_trace(folder / "out"), "an import writes an undamaged trace");
}

std::string pickled(const Plain& value) {
  std::string items;
  for (const Plain* item : value.items) items += pickled(*item);
  switch (value.type) {
    case Plain::Type::integer:
      return value.number < 256 ? std::string{'K', static_cast<char>(value.number)}
                                : "\x8a\x08" + test::bytes_of(value.number);
    case Plain::Type::text:
      return std::string{'\x8c', static_cast<char>(value.text.size())} + value.text;
    case Plain::Type::list:
      return "]\x94(" + items + "e";
    case Plain::Type::dictionary:
      return "}\x94(" + items + "u";
    default:
      return "N";
  }
}

Inputs make_seeds(const fs::path& /*folder*/) {
  Inputs dumps = split_files(test::read_file(SEEDS "/pickle/flight-recorder"));
  for (std::string& dump : dumps) {
    dump = "\x80\x04" + pickled(imports::PlainDocument(dump).root()) + ".";
  }
  return {dumps.at(0), std::string(dumps.at(0)).append(next_file).append(dumps.at(1))};
}

}  // namespace

const Target pickle_target{"pickle", read, make_seeds};

}  // namespace rankscope::fuzz
