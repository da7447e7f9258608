// librankscope-cupti: records every launch when it is made, and its end when CUPTI reports it.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "recorder/cupti/decode.h"
#include "recorder/device_module.h"

namespace rankscope::cupti {
namespace {

constexpr size_t buffer_bytes = 1 << 20;
// A fatal signal skips the last flush.
constexpr uint32_t flush_period_ms = 500;
constexpr size_t most_in_flight = 1 << 20;

struct InFlight {
  RankscopeId id = 0;
  RankscopeWhere where{};
  void* stream = nullptr;
  bool is_kernel = false;
  bool started = false;
};

struct Range {
  RankscopeId id = 0;
  RankscopeWhere where{};
  std::string site;
};

// Runtime calls go on to call the driver, and only the outer one counts.
constinit thread_local int call_depth = 0;
thread_local std::vector<Range> ranges;

class Tracer {
 public:
  static Tracer& get() {
    static auto* const tracer = new Tracer;  // CUPTI calls back until the process is gone
    return *tracer;
  }

  const char* attach(RankscopeRecorder* recorder) {
    if (subscriber_ != nullptr) return "another recorder in this process has them";
    const CUptiResult result = cuptiSubscribe(&subscriber_, on_callback, this);
    if (result != CUPTI_SUCCESS) {
      subscriber_ = nullptr;
      return result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
                 ? "another profiler holds CUPTI"
                 : "CUPTI cannot start; it needs an NVIDIA driver as new as itself";
    }
    set_recorder(recorder);
    bool enabled = cuptiActivityRegisterCallbacks(give_buffer, on_buffer) == CUPTI_SUCCESS;
    for (const auto kind : activities)
      enabled = enabled && cuptiActivityEnable(kind) == CUPTI_SUCCESS;
    for (const auto domain :
         {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_NVTX})
      enabled = enabled && cuptiEnableDomain(1, subscriber_, domain) == CUPTI_SUCCESS;
    if (!enabled) {
      detach();
      return "CUPTI refuses to trace them";
    }
    cuptiActivityFlushPeriod(flush_period_ms);
    return nullptr;
  }

  void detach() {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    for (const auto kind : activities) cuptiActivityDisable(kind);
    cuptiUnsubscribe(std::exchange(subscriber_, nullptr));
    set_recorder(nullptr);
  }

 private:
  static constexpr CUpti_ActivityKind activities[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                                      CUPTI_ACTIVITY_KIND_MEMCPY};

  void set_recorder(RankscopeRecorder* recorder) {
    const std::scoped_lock lock(mutex_);
    recorder_ = recorder;
    in_flight_.clear();
    faulted_ = false;
  }

  static void on_callback(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                          const void* data) noexcept {
    try {
      if (domain == CUPTI_CB_DOMAIN_NVTX) {
        static_cast<Tracer*>(self)->on_range(id, *static_cast<const CUpti_NvtxData*>(data));
      } else {
        static_cast<Tracer*>(self)->on_call(domain, id,
                                            *static_cast<const CUpti_CallbackData*>(data));
      }
    } catch (const std::exception&) {
      static_cast<Tracer*>(self)->count_lost(1);
    }
  }

  void count_lost(uint64_t count) {
    const std::scoped_lock lock(mutex_);
    rankscope_count_lost(recorder_, count);
  }

  // Needs the lock. False for the recorder's own CUDA calls.
  bool find_place(RankscopeWhere& where) const {
    where.struct_size = sizeof(where);
    if (rankscope_current_place(recorder_, &where) == 0) return false;
    // The recorder keeps no stack of places, so it does not know which range is left open.
    if (ranges.empty() ? !own_sites_ : ranges.back().site.empty()) return true;
    where.site = ranges.empty() ? "" : ranges.back().site.c_str();
    where.scope = ranges.empty() ? 0 : ranges.back().id;
    return true;
  }

  void on_range(CUpti_CallbackId id, const CUpti_NvtxData& call) {
    const std::scoped_lock lock(mutex_);
    if (const auto name = pushed_range(id, call)) {
      Range range;
      if (find_place(range.where)) {
        // A program that names no site itself gets them from its ranges.
        own_sites_ = own_sites_ || (ranges.empty() && *range.where.site == '\0' &&
                                    range.where.step < 0 && range.where.scope == 0);
        if (own_sites_) range.where.site = (range.site = *name).c_str();
        const RankscopeScope scope{.struct_size = sizeof(RankscopeScope), .name = name->c_str()};
        range.id = rankscope_begin_scope(recorder_, &range.where, &scope);
      }
      range.where.site = nullptr;
      ranges.push_back(std::move(range));
    } else if ((id == CUPTI_CBID_NVTX_nvtxRangePop || id == CUPTI_CBID_NVTX_nvtxDomainRangePop) &&
               !ranges.empty()) {
      rankscope_end(recorder_, &ranges.back().where, ranges.back().id, RANKSCOPE_OUTCOME_DONE,
                    nullptr);
      ranges.pop_back();
    }
  }

  void on_call(CUpti_CallbackDomain domain, CUpti_CallbackId id, const CUpti_CallbackData& call) {
    // Tracing may begin in the middle of a call.
    call_depth = std::max(call_depth + (call.callbackSite == CUPTI_API_ENTER ? 1 : -1), 0);
    if (call.callbackSite == CUPTI_API_ENTER || call_depth > 0) return;
    const int error = result_of(call);
    if (is_device_fault(error)) return blame_kernel(error, call);
    if (!queues_work(domain, id, call)) return;

    RankscopeLaunch launch = decode_launch(domain, id, call);
    const std::string name = work_name(call);
    const bool is_kernel = name.find("Memcpy") == std::string::npos;
    if (error != 0 && !is_kernel) return;
    const std::string refusal = error == 0 ? "" : describe_refusal(error, launch);
    launch.kernel = name.c_str();
    launch.error = refusal.c_str();
    uint32_t device = 0;
    if (call.context != nullptr && cuptiGetDeviceId(call.context, &device) == CUPTI_SUCCESS)
      launch.device_index = static_cast<int32_t>(device);
    const std::scoped_lock lock(mutex_);
    InFlight work{.stream = launch.stream, .is_kernel = is_kernel};
    if (!find_place(work.where)) return;
    work.id = rankscope_launch(recorder_, &work.where, &launch);
    work.where.site = nullptr;
    if (work.id == 0 || error != 0) return;
    // Launches into a graph that is being captured never end.
    if (in_flight_.size() == most_in_flight) in_flight_.erase(in_flight_.begin());
    in_flight_[call.correlationId] = work;
  }

  // The call that returns the error only noticed it.
  void blame_kernel(int error, const CUpti_CallbackData& call) {
    if (faulted_.exchange(true)) return;
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    const std::scoped_lock lock(mutex_);
    auto culprit =
        std::ranges::find_if(in_flight_, [](const auto& work) { return work.second.started; });
    if (culprit == in_flight_.end()) {
      culprit = std::ranges::find_if(in_flight_, [&](const auto& work) {
        return work.second.is_kernel && work.first > last_ended_[work.second.stream];
      });
    }
    if (culprit == in_flight_.end()) return;
    const std::string message = describe_error(error) + ", noticed by " + call.functionName;
    const RankscopeCompletion failure{sizeof(RankscopeCompletion), RANKSCOPE_OUTCOME_FAILED,
                                      message.c_str()};
    rankscope_complete(recorder_, &culprit->second.where, culprit->second.id, &failure);
    in_flight_.clear();
  }

  static void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = static_cast<uint8_t*>(std::malloc(buffer_bytes));
    *size = *buffer == nullptr ? 0 : buffer_bytes;
    *most_records = 0;
  }

  static void on_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t /*size*/,
                        size_t used) noexcept {
    const std::unique_ptr<uint8_t, decltype(&std::free)> owner(buffer, &std::free);
    size_t lost = 0;
    cuptiActivityGetNumDroppedRecords(context, stream, &lost);
    for (CUpti_Activity* record = nullptr;
         used > 0 && cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
      try {
        if (auto executed = decode_activity(*record)) get().complete(*executed);
      } catch (const std::exception&) {
        ++lost;
      }
    }
    if (lost > 0) get().count_lost(lost);
  }

  void complete(Executed& executed) {
    const std::scoped_lock lock(mutex_);
    const auto found = in_flight_.find(executed.correlation);
    if (found == in_flight_.end()) return;
    InFlight& work = found->second;
    if (executed.completion.device_end_ns == 0) {
      work.started = work.is_kernel && executed.completion.device_start_ns != 0;
      return;
    }
    executed.completion.message = executed.message.c_str();
    rankscope_complete(recorder_, &work.where, work.id, &executed.completion);
    if (work.is_kernel) last_ended_[work.stream] = std::max(last_ended_[work.stream], found->first);
    in_flight_.erase(found);
  }

  CUpti_SubscriberHandle subscriber_ = nullptr;
  std::atomic<bool> faulted_ = false;
  std::mutex mutex_;
  RankscopeRecorder* recorder_ = nullptr;
  bool own_sites_ = false;
  // By correlation, which rises with each call.
  std::map<uint32_t, InFlight> in_flight_;
  std::map<void*, uint32_t> last_ended_;  // by stream
};

}  // namespace
}  // namespace rankscope::cupti

const char* rankscope_cupti_attach(RankscopeRecorder* recorder) noexcept {
  return rankscope::cupti::Tracer::get().attach(recorder);
}

void rankscope_cupti_detach() noexcept { rankscope::cupti::Tracer::get().detach(); }
