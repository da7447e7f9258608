#include "recorder/gpu/cupti/decode.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "kernels/core/launch.h"

namespace rankscope::cupti {
namespace {

#if CUPTI_API_VERSION >= 130000
using KernelRecord = CUpti_ActivityKernel10;
using CopyRecord = CUpti_ActivityMemcpy6;
#else
using KernelRecord = CUpti_ActivityKernel9;
using CopyRecord = CUpti_ActivityMemcpy5;
#endif

// The variants of each family (_ptsz, cooperative, CUDA 13's) begin with the same parameters.
enum class Family : uint8_t { none, runtime, runtime_config, driver, driver_config };

Family family_of(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) {
    switch (id) {
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000:
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_ptsz_v7000:
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_v9000:
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_ptsz_v9000:
#if CUPTI_API_VERSION >= 130000
      case CUPTI_RUNTIME_TRACE_CBID___cudaLaunchKernel_v13000:
      case CUPTI_RUNTIME_TRACE_CBID___cudaLaunchKernel_ptsz_v13000:
#endif
        return Family::runtime;
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060:
      case CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_ptsz_v11060:
        return Family::runtime_config;
      default:
        return Family::none;
    }
  }
  switch (id) {
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel:
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz:
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel:
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz:
      return Family::driver;
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx:
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz:
      return Family::driver_config;
    default:
      return Family::none;
  }
}

void set_geometry(RankscopeLaunch& launch, dim3 grid, dim3 block, size_t shared, void* stream) {
  std::ranges::copy(std::array{grid.x, grid.y, grid.z}, launch.grid);
  std::ranges::copy(std::array{block.x, block.y, block.z}, launch.block);
  launch.dynamic_shared_bytes = shared;
  launch.stream = stream;
}

template <class Driver>
void set_driver_geometry(RankscopeLaunch& launch, const Driver& given) {
  set_geometry(launch, {given.gridDimX, given.gridDimY, given.gridDimZ},
               {given.blockDimX, given.blockDimY, given.blockDimZ}, given.sharedMemBytes,
               given.hStream);
}

}  // namespace

Work work_of(CUpti_CallbackDomain domain, CUpti_CallbackId id, const CUpti_CallbackData& call) {
  if (family_of(domain, id) != Family::none) return Work::kernel;
  const std::string_view name = call.functionName == nullptr ? "" : call.functionName;
  if (name.starts_with("cudaMemcpy") || name.starts_with("cuMemcpy")) return Work::copy;
  const bool graph = name.starts_with("cudaGraphLaunch") || name.starts_with("cuGraphLaunch");
  return graph ? Work::graph : Work::none;
}

RankscopeLaunch decode_launch(CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const CUpti_CallbackData& call) {
  RankscopeLaunch launch{.struct_size = sizeof(RankscopeLaunch),
                         .device_kind = RANKSCOPE_DEVICE_CUDA,
                         .grid = {1, 1, 1},
                         .block = {1, 1, 1},
                         .correlation = call.correlationId};
  const void* parameters = call.functionParams;
  switch (parameters == nullptr ? Family::none : family_of(domain, id)) {
    case Family::runtime: {
      const auto& given = *static_cast<const cudaLaunchKernel_v7000_params*>(parameters);
      set_geometry(launch, given.gridDim, given.blockDim, given.sharedMem, given.stream);
      break;
    }
    case Family::runtime_config:
      if (const auto* given =
              static_cast<const cudaLaunchKernelExC_v11060_params*>(parameters)->config)
        set_geometry(launch, given->gridDim, given->blockDim, given->dynamicSmemBytes,
                     given->stream);
      break;
    case Family::driver:
      set_driver_geometry(launch, *static_cast<const cuLaunchKernel_params*>(parameters));
      break;
    case Family::driver_config:
      if (const auto* given = static_cast<const cuLaunchKernelEx_params*>(parameters)->config)
        set_driver_geometry(launch, *given);
      break;
    case Family::none:
      break;
  }
  return launch;
}

std::string demangled(const char* symbol) {
  // Otherwise a C name such as "f" would be read as a type.
  if (!std::string_view(symbol).starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> readable(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), &std::free);
  return readable ? readable.get() : symbol;
}

int result_of(const CUpti_CallbackData& call) {
  // These return text, a handle or nothing.
  const std::string_view name = call.functionName == nullptr ? "" : call.functionName;
  const bool other = name.starts_with("cudaGetError") ||
                     (name.starts_with("__cuda") && !name.starts_with("__cudaLaunch"));
  return other || call.functionReturnValue == nullptr
             ? 0
             : *static_cast<const int*>(call.functionReturnValue);
}

bool is_device_fault(int error) {
  return error == cudaErrorIllegalAddress || error == cudaErrorLaunchTimeout ||
         error == cudaErrorAssert ||
         (error >= cudaErrorHardwareStackError && error <= cudaErrorLaunchFailure);
}

bool is_outside_failure(int error) {
  constexpr int contained = 226;  // a peer's memory failed; older headers lack its name
  return error == cudaErrorMemoryAllocation || error == cudaErrorCudartUnloading ||
         error == cudaErrorECCUncorrectable || error == cudaErrorNvlinkUncorrectable ||
         error == contained || error == cudaErrorUnknown;
}

std::string describe_error(int error) {
  constexpr std::pair<int, const char*> known[] = {
      {cudaErrorInvalidValue, "invalid argument"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorNoKernelImageForDevice, "no kernel image for this device"},
      {cudaErrorIllegalAddress, "illegal memory access"},
      {cudaErrorLaunchOutOfResources, "too many resources requested"},
      {cudaErrorLaunchTimeout, "the launch timed out"},
      {cudaErrorAssert, "device-side assert"},
      {cudaErrorIllegalInstruction, "illegal instruction"},
      {cudaErrorMisalignedAddress, "misaligned address"},
      {cudaErrorLaunchFailure, "unspecified launch failure"}};
  const auto* found = std::ranges::find(known, error, &std::pair<int, const char*>::first);
  return "CUDA error " + std::to_string(error) +
         (found == std::end(known) ? "" : std::string(" (") + found->second + ")");
}

std::string describe_refusal(int error, const RankscopeLaunch& launch) {
  // The limits of grids and blocks are the same on every GPU, and none has more shared memory.
  kernels::Target any = *kernels::find_target("sm_90");
  any.name = "CUDA";
  const std::string broken =
      kernels::launch_error({"", std::to_array(launch.grid), std::to_array(launch.block),
                             static_cast<int64_t>(launch.dynamic_shared_bytes)},
                            any);
  if (!broken.empty()) return broken + "; " + describe_error(error);
  const bool may_lack_opt_in =
      error == cudaErrorInvalidValue && launch.dynamic_shared_bytes > (48 << 10);
  return describe_error(error) +
         (may_lack_opt_in ? "; over 48 KiB of shared memory must be within the GPU's limit, and be "
                            "allowed by cudaFuncAttributeMaxDynamicSharedMemorySize"
                          : "");
}

std::optional<Executed> decode_activity(const CUpti_Activity& record) {
  Executed executed{.completion = {.struct_size = sizeof(RankscopeCompletion)}};
  const auto take_times = [&](const auto& work) {
    executed.correlation = work.correlationId;
    executed.completion.device_start_ns = work.start;
    executed.completion.device_end_ns = work.end;
  };
  if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL ||
      record.kind == CUPTI_ACTIVITY_KIND_KERNEL) {
    const auto& kernel = reinterpret_cast<const KernelRecord&>(record);
    take_times(kernel);
    executed.completion.static_shared_bytes = kernel.staticSharedMemory;
    executed.completion.registers = kernel.registersPerThread;
    return executed;
  }
  if (record.kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) {
    take_times(reinterpret_cast<const CUpti_ActivityGraphTrace2&>(record));
    return executed;
  }
  if (record.kind != CUPTI_ACTIVITY_KIND_MEMCPY) return std::nullopt;
  const auto& copy = reinterpret_cast<const CopyRecord&>(record);
  take_times(copy);
  executed.message = std::to_string(copy.bytes) + " bytes" +
                     (copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD   ? " to the device"
                      : copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? " to the host"
                                                                         : "");
  return executed;
}

}  // namespace rankscope::cupti
