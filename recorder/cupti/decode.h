// Reads CUPTI's callbacks and activity records. It calls nothing in CUDA or CUPTI.
#pragma once

#include <cupti.h>

#include <optional>
#include <string>

#include "rankscope/rankscope.h"

namespace rankscope::cupti {

// Whether an API call launches a kernel or a graph, or copies.
bool queues_work(CUpti_CallbackDomain domain, CUpti_CallbackId id, const CUpti_CallbackData& call);

// Geometry, stream and correlation of such a call, as it was asked for. Without strings.
RankscopeLaunch decode_launch(CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const CUpti_CallbackData& call);
std::string work_name(const CUpti_CallbackData& call);

// What a call returned. The runtime and the driver number their errors alike.
int result_of(const CUpti_CallbackData& call);
// An earlier kernel raised it, and every call from then on returns it.
bool is_device_fault(int error);
std::string describe_error(int error);
// The error, and the limits that the launch breaks.
std::string describe_refusal(int error, const RankscopeLaunch& launch);

struct Executed {
  uint32_t correlation = 0;
  RankscopeCompletion completion{};  // its end is 0 if it never finished
  std::string message;
};

// Of a kernel or a copy.
std::optional<Executed> decode_activity(const CUpti_Activity& record);

// The name of an NVTX range that the call opens.
std::optional<std::string> pushed_range(CUpti_CallbackId id, const CUpti_NvtxData& call);

}  // namespace rankscope::cupti
