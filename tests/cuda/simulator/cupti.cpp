#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtSync.h>

#include "tests/cuda/simulator/profiler.h"
#include "tests/cuda/simulator/simulator.h"

// It needs NVTX's headers first.
#include <generated_nvtx_meta.h>

#include <atomic>
#include <cstring>
#include <map>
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
  std::map<uint32_t, Record> records;  // by correlation
  bool times_on_host = false;
  bool faulted = false;
};

Profiler& profiler = *new Profiler;

template <class Work>
void report(Work work, uint32_t correlation, uint64_t start_ns, uint64_t end_ns) {
  work.correlationId = correlation;
  const bool failed = start_ns != 0 && end_ns == 0;
  work.start = failed && setting("SIMULATED_NO_START_TIMES", 0) != 0 ? 0 : start_ns;
  work.end = end_ns;
  const std::scoped_lock lock(profiler.mutex);
  profiler.faulted = profiler.faulted || failed;
  if (profiler.callback != nullptr) std::memcpy(&profiler.records[correlation], &work, sizeof work);
}

// After a fault, device memory cannot be read.
std::vector<Record> take_records() {
  const std::scoped_lock lock(profiler.mutex);
  std::vector<Record> records;
  for (auto& [correlation, record] : std::exchange(profiler.records, {})) {
    if (profiler.faulted && !profiler.times_on_host &&
        record.any.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
      record.kernel.start = record.kernel.end = 0;
    records.push_back(record);
  }
  return records;
}

void call_nvtx(CUpti_CallbackId id, const void* parameters, const void* result = nullptr) {
  const CUpti_NvtxData data{"nvtx", parameters, result};
  if (const auto callback = profiler.callback.load())
    callback(profiler.user, CUPTI_CB_DOMAIN_NVTX, id, &data);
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
  call_nvtx(name != nullptr ? CUPTI_CBID_NVTX_nvtxRangePushA : CUPTI_CBID_NVTX_nvtxRangePop,
            &parameters);
}

void nvtx_library_range(const char* name) {
  auto* const domain = reinterpret_cast<nvtxDomainHandle_t>(&profiler);
  const nvtxDomainRangePop_params pop{domain};
  if (name == nullptr) return call_nvtx(CUPTI_CBID_NVTX_nvtxDomainRangePop, &pop);
  nvtxEventAttributes_t attributes{};
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = reinterpret_cast<nvtxStringHandle_t>(const_cast<char*>(name));
  const nvtxDomainRegisterStringA_params text{domain, name};
  call_nvtx(CUPTI_CBID_NVTX_nvtxDomainRegisterStringA, &text, &attributes.message);
  const nvtxDomainRangePushEx_params push{domain, {&attributes}};
  call_nvtx(CUPTI_CBID_NVTX_nvtxDomainRangePushEx, &push);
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
  const std::vector<Record> records = take_records();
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

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t* size,
                                      void* value) {
  if (attribute != CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED || *size != 1)
    return CUPTI_ERROR_INVALID_PARAMETER;
  profiler.times_on_host = *static_cast<const uint8_t*>(value) != 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushPeriod(uint32_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain) {
  return CUPTI_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
