// Times `explain` against only reading and decompressing the trace, and prints both as JSON.
#include <fmt/format.h>
#include <sys/resource.h>

#include <chrono>
#include <ctime>
#include <numeric>

#include "formats/parallel.h"
#include "viewer/analysis/explain/explain.h"
#include "viewer/analysis/explain/first_look.h"

int main(int argc, char** argv) try {
  using namespace rankscope;
  if (argc != 2) throw std::runtime_error("usage: time_explain TRACE");
  const auto time = [](const char* name, const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    work();
    fmt::print(R"("{0}_seconds": {1:.3f}, "{0}_cpu_seconds": {2:.3f}, )", name,
               std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
               static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
  };
  fmt::print("{{");
  std::optional<trace::Reader> reader;
  time("open", [&] { reader.emplace(argv[1]); });
  time("first_look", [&] { analysis::first_look(*reader); });
  time("decompress", [&] {
    parallel_for(reader->processes().size(), [&](size_t process) {
      std::vector<size_t> chunks(reader->processes()[process].chunks.size());
      std::iota(chunks.begin(), chunks.end(), 0);
      reader->read_encoded(process, chunks,
                           [](auto /*record*/, uint32_t /*stream*/) { return true; });
    });
  });
  time("explain", [&] { analysis::explain(*reader); });
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("\"peak_bytes\": {}}}\n", usage.ru_maxrss * 1024);
} catch (const std::exception& error) {
  std::fprintf(stderr, "time_explain: %s\n", error.what());
  return 2;
}
