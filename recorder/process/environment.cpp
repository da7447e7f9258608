#include "recorder/process/environment.h"

#include <link.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <new>
#include <string_view>
#include <system_error>
#include <vector>

#include "formats/base/secrets.h"

namespace rankscope::recorder {
namespace {

// Launchers are listed name by name: their other variables hold command lines and session keys.
constexpr auto allowed_names = std::to_array<std::string_view>({"RANK",
                                                                "WORLD_SIZE",
                                                                "LOCAL_RANK",
                                                                "LOCAL_WORLD_SIZE",
                                                                "GROUP_RANK",
                                                                "TORCHELASTIC_RESTART_COUNT",
                                                                "SLURM_JOB_ID",
                                                                "SLURM_STEP_ID",
                                                                "SLURM_PROCID",
                                                                "SLURM_NTASKS",
                                                                "SLURM_LOCALID",
                                                                "SLURM_NODEID",
                                                                "OMPI_COMM_WORLD_RANK",
                                                                "OMPI_COMM_WORLD_SIZE",
                                                                "OMPI_COMM_WORLD_LOCAL_RANK",
                                                                "OMPI_COMM_WORLD_LOCAL_SIZE",
                                                                "PMI_RANK",
                                                                "PMI_SIZE",
                                                                "NVIDIA_TF32_OVERRIDE",
                                                                "PYTORCH_ALLOC_CONF",
                                                                "PYTHONHASHSEED"});

constexpr auto allowed_prefixes = std::to_array<std::string_view>(
    {"NCCL_", "CUDA_", "CUBLAS_", "CUDNN_", "NVTE_", "OMP_", "MKL_", "OPENBLAS_", "GLOO_", "UCX_",
     "TORCH_NCCL_", "TORCH_CUDNN_", "TORCH_DISTRIBUTED_", "PYTORCH_CUDA_"});

constexpr size_t max_value_bytes = 256;

constexpr auto known_libraries = std::to_array<std::string_view>(
    {"libc", "libstdc++", "libcuda", "libcudart", "libcublas", "libcublasLt", "libcudnn",
     "libcupti", "libnccl", "libtorch", "libtransformer_engine", "libmpi", "libucp", "libfabric",
     "libopenblas", "libmkl_rt", "libgomp", "libomp", "libiomp5"});

bool is_allowed(std::string_view name) {
  return std::ranges::count(allowed_names, name) != 0 ||
         std::ranges::any_of(allowed_prefixes,
                             [name](std::string_view prefix) { return name.starts_with(prefix); });
}

// No exception may pass through the loader, which holds a lock.
int collect_path(dl_phdr_info* info, size_t /*size*/, void* paths) {
  try {
    if (info->dlpi_name != nullptr) {
      static_cast<std::vector<std::string>*>(paths)->emplace_back(info->dlpi_name);
    }
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

std::map<std::string, std::string> allowed_environment() {
  std::map<std::string, std::string> found;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t split = text.find('=');
    if (split == std::string_view::npos) continue;
    const std::string_view name = text.substr(0, split);
    const std::string_view value = text.substr(split + 1);
    if (is_allowed(name) && value.size() <= max_value_bytes && !may_hold_secret(name, value))
      found.emplace(name, value);
  }
  return found;
}

std::map<std::string, std::string> loaded_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(collect_path, &paths);
  std::map<std::string, std::string> found{{"zstd", ZSTD_versionString()}};
  for (const std::filesystem::path path : paths) {
    const std::string file = path.filename();
    // Wheels put a hash after the name: libgomp-a34b3233.so.1.
    const std::string name = file.substr(0, file.find_first_of(".-"));
    if (std::ranges::count(known_libraries, name) == 0) continue;
    // The link that was loaded gives a major version, and its target often the whole one.
    std::error_code error;
    const std::filesystem::path target = std::filesystem::canonical(path, error);
    found.emplace(name, error ? file : target.filename().string());
  }
  return found;
}

}  // namespace rankscope::recorder
