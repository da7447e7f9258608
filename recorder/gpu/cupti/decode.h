// Reads CUPTI's callbacks and activity records. It calls nothing in CUDA or CUPTI.
#pragma once

#include <cupti.h>

#include <optional>
#include <string>

#include "rankscope/rankscope.h"

namespace rankscope::cupti {

// What an API call queues.
enum class Work : uint8_t { none, kernel, graph, copy };
Work work_of(CUpti_CallbackDomain domain, CUpti_CallbackId id, const CUpti_CallbackData& call);

// Geometry, stream and correlation of such a call, as it was asked for. Without strings.
RankscopeLaunch decode_launch(CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const CUpti_CallbackData& call);
std::string demangled(const char* symbol);

// What a call returned. The runtime and the driver number their errors alike.
int result_of(const CUpti_CallbackData& call);
// An earlier kernel raised it, and every call from then on returns it.
bool is_device_fault(int error);
// The call was right, but memory, the GPU or the runtime itself was gone.
bool is_outside_failure(int error);
std::string describe_error(int error);
// The error, and the limits that the launch breaks.
std::string describe_refusal(int error, const RankscopeLaunch& launch);

struct Executed {
  uint32_t correlation = 0;
  RankscopeCompletion completion{};  // its end is 0 if it never finished
  std::string message;
};

// Of a kernel, a graph or a copy.
std::optional<Executed> decode_activity(const CUpti_Activity& record);

}  // namespace rankscope::cupti
