#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtSync.h>

#include "tests/cuda/simulator/profiler.h"
#include "tests/cuda/simulator/simulator.h"

// It needs NVTX's headers first.
#include <generated_nvtx_meta.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

namespace rankscope::simulator {
namespace {

union Record {
  CUpti_Activity any;
  CUpti_ActivityKernel10 kernel;
  CUpti_ActivityMemcpy6 copy;
};

struct Profiler {
  std::atomic<CUpti_CallbackFunc> callback = nullptr;
  void* user = nullptr;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  std::atomic<uint32_t> correlation = 0;
  std::mutex mutex;
  std::vector<Record> records;
};

Profiler& profiler = *new Profiler;

template <class Work>
void report(Work work, uint32_t correlation, uint64_t start_ns, uint64_t end_ns) {
  work.correlationId = correlation;
  work.start = start_ns;
  work.end = end_ns;
  const std::scoped_lock lock(profiler.mutex);
  if (profiler.callback != nullptr)
    std::memcpy(&profiler.records.emplace_back(), &work, sizeof work);
}

}  // namespace

cudaError_t traced(CUpti_CallbackId id, const char* function, const char* symbol,
                   const void* parameters, const std::function<cudaError_t(uint32_t)>& call) {
  cudaError_t result = cudaSuccess;
  CUpti_CallbackData data{.functionName = function,
                          .functionParams = parameters,
                          .functionReturnValue = &result,
                          .symbolName = symbol,
                          .correlationId = ++profiler.correlation};
  const auto announce = [&](CUpti_ApiCallbackSite site) {
    data.callbackSite = site;
    if (const auto callback = profiler.callback.load())
      callback(profiler.user, CUPTI_CB_DOMAIN_RUNTIME_API, id, &data);
  };
  announce(CUPTI_API_ENTER);
  result = call(data.correlationId);
  announce(CUPTI_API_EXIT);
  return result;
}

void report_kernel(uint32_t correlation, uint64_t start_ns, uint64_t end_ns) {
  CUpti_ActivityKernel10 kernel{.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
  kernel.registersPerThread = 40;
  report(kernel, correlation, start_ns, end_ns);
}

void report_copy(uint32_t correlation, uint64_t start_ns, uint64_t end_ns, size_t bytes,
                 cudaMemcpyKind kind) {
  CUpti_ActivityMemcpy6 copy{.kind = CUPTI_ACTIVITY_KIND_MEMCPY};
  copy.bytes = bytes;
  copy.copyKind = kind == cudaMemcpyHostToDevice   ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                  : kind == cudaMemcpyDeviceToHost ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                   : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
  report(copy, correlation, start_ns, end_ns);
}

void nvtx_range(const char* name) {
  const nvtxRangePushA_params parameters{name};
  const CUpti_NvtxData data{.functionName = "nvtxRange", .functionParams = &parameters};
  if (const auto callback = profiler.callback.load()) {
    callback(profiler.user, CUPTI_CB_DOMAIN_NVTX,
             name != nullptr ? CUPTI_CBID_NVTX_nvtxRangePushA : CUPTI_CBID_NVTX_nvtxRangePop,
             &data);
  }
}

}  // namespace rankscope::simulator

using namespace rankscope::simulator;

// NOLINTBEGIN(readability-identifier-naming): these are CUPTI's names.
CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* user) {
  if (profiler.callback != nullptr || setting("SIMULATED_OTHER_PROFILER", 0) != 0)
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(&profiler);
  profiler.user = user;
  profiler.callback = callback;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  profiler.callback = nullptr;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  profiler.request = request;
  profiler.complete = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  std::unique_lock lock(profiler.mutex);
  const std::vector<Record> records = std::exchange(profiler.records, {});
  lock.unlock();
  for (size_t done = 0; done < records.size();) {
    uint8_t* buffer = nullptr;
    size_t size = 0;
    size_t most = 0;
    profiler.request(&buffer, &size, &most);
    const size_t count = std::min(size / sizeof(Record), records.size() - done);
    std::memcpy(buffer, &records[done], count * sizeof(Record));
    profiler.complete(nullptr, 0, buffer, size, count * sizeof(Record));
    done += count;
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  uint8_t* next =
      *record == nullptr ? buffer : reinterpret_cast<uint8_t*>(*record) + sizeof(Record);
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  static size_t left = setting("SIMULATED_DROPPED_RECORDS", 0);
  *dropped = std::exchange(left, 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushPeriod(uint32_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain) {
  return CUPTI_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
