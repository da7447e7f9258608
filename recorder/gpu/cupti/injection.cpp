// Opens a trace in a CUDA program that knows nothing of Rankscope. The driver loads the library
// that CUDA_INJECTION64_PATH names, and `rankscope record` sets that and the other variables.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "rankscope/rankscope.h"
#include "recorder/gpu/cupti/ranges.h"

namespace {

int32_t first_number(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name))
      return static_cast<int32_t>(std::strtol(value, nullptr, 10));
  }
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the driver looks for this name.
extern "C" RANKSCOPE_API int InitializeInjection() {
  const char* folder = std::getenv("RANKSCOPE_TRACE");
  // In a PyTorch job, the Python recorder opens the trace and asks for the kernels.
  if (folder == nullptr || *folder == '\0' ||
      dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr)
    return 1;
  const char* max_bytes = std::getenv("RANKSCOPE_MAX_BYTES");
  const RankscopeOptions options{
      .struct_size = sizeof(RankscopeOptions),
      .flags = RANKSCOPE_OPEN_CATCH_SIGNALS | RANKSCOPE_OPEN_CLOSE_AT_EXIT |
               RANKSCOPE_OPEN_TRACE_KERNELS,
      .directory = folder,
      .run_id = std::getenv("RANKSCOPE_RUN_ID"),
      .rank = first_number({"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"}),
      .world_size = first_number({"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"}),
      .attempt = first_number({"TORCHELASTIC_RESTART_COUNT"}),
      .level = RANKSCOPE_LEVEL_EVENTS,
      .ranks = std::getenv("RANKSCOPE_RANKS"),
      .max_bytes = max_bytes == nullptr ? 0 : std::strtoull(max_bytes, nullptr, 10)};
  rankscope::cupti::take_sites_from_ranges();
  RankscopeRecorder* recorder = nullptr;
  if (rankscope_open(&options, &recorder) != RANKSCOPE_OK)
    std::fprintf(stderr, "rankscope: this process is not recorded: %s\n", rankscope_last_error());
  return 1;
}
