// Turns NVTX ranges into scopes, and knows where each thread is. Not thread-safe.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include <map>
#include <string>
#include <thread>
#include <vector>

#include "recorder/gpu/cupti/decode.h"

namespace rankscope::cupti {

class Ranges {
 public:
  void take_sites() { names_sites_ = true; }
  void forget_open() { open_.clear(); }

  void on_call(RankscopeRecorder* recorder, CUpti_CallbackId id, const CUpti_NvtxData& call);

  // Of the calling thread. False for the recorder's own CUDA calls.
  bool find_place(RankscopeRecorder* recorder, RankscopeWhere& where) const;

 private:
  struct Range {
    const void* domain = nullptr;
    std::string name;
    RankscopeId id = 0;
    RankscopeWhere where{};
  };

  [[nodiscard]] std::string name_in(const nvtxEventAttributes_t* attributes) const;
  void push(RankscopeRecorder* recorder, const void* domain, std::string name);
  void pop(RankscopeRecorder* recorder, const void* domain);

  bool names_sites_ = false;
  // Not thread_local, since destructors that run at exit still call CUDA and NVTX.
  std::map<std::thread::id, std::vector<Range>> open_;
  std::map<const void*, std::string> registered_;
};

// For a program that names no sites itself. Call it before the trace is opened.
void take_sites_from_ranges();

}  // namespace rankscope::cupti
