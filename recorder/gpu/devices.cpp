#include "recorder/gpu/devices.h"

#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <utility>

namespace rankscope::recorder {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long a close waits for a GPU that finishes nothing.
constexpr auto stall_timeout = 10s;
// Far more than a host runs ahead of its GPU.
constexpr size_t most_pending = 1 << 16;

constinit thread_local bool is_starting = false;

// From the program itself, or else from the module beside this library.
template <typename Function>
Function* find_function(const char* module, const char* name, const char* purpose) {
  void* function = dlsym(RTLD_DEFAULT, name);
  Dl_info own{};
  if (function == nullptr && dladdr(reinterpret_cast<void*>(&rankscope_abi_version), &own) != 0) {
    const auto path = std::filesystem::path(own.dli_fname).replace_filename(module);
    if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_NODELETE))
      function = dlsym(handle, name);
  }
  if (function == nullptr) {
    const char* reason = dlerror();
    std::fprintf(stderr, "rankscope: %s are not recorded: %s\n", purpose, reason ? reason : module);
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

void Devices::trace_kernels(RankscopeRecorder* recorder) {
  constexpr const char* module = "librankscope-cupti.so";
  auto* attach =
      find_function<decltype(rankscope_cupti_attach)>(module, "rankscope_cupti_attach", "kernels");
  if (attach == nullptr) return;
  if (const char* reason = attach(recorder)) {
    std::fprintf(stderr, "rankscope: kernels are not recorded: %s\n", reason);
    return;
  }
  detach_ =
      find_function<decltype(rankscope_cupti_detach)>(module, "rankscope_cupti_detach", "kernels");
}

bool Devices::starting() { return is_starting; }

void Devices::start(Pending pending, const DeviceRequest& request) noexcept {
  try {
    static auto* const start_job = find_function<decltype(rankscope_cuda_start)>(
        "librankscope-cuda.so", "rankscope_cuda_start", "the values of CUDA tensors");
    const std::scoped_lock lock(mutex_);
    if (start_job == nullptr || finishing_ || queue_.size() == most_pending) return;
    is_starting = true;
    pending.job.reset(start_job(&request));
    is_starting = false;
    if (!pending.job) return;
    if (!thread_.joinable()) thread_ = std::thread(&Devices::run, this);
    queue_.push_back(std::move(pending));
    if (queue_.size() == 1) changed_.notify_one();
  } catch (const std::exception&) {
    is_starting = false;
  }
}

void Devices::run() {
  // Signals are for the job's own threads.
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGBUS);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  is_starting = true;
  DeviceResult result;
  std::unique_lock lock(mutex_);
  for (auto progress = Clock::now();
       !finishing_ || (!queue_.empty() && Clock::now() < progress + stall_timeout);) {
    if (queue_.empty()) {
      changed_.wait(lock);
      progress = Clock::now();
      continue;
    }
    Pending& first = queue_.front();
    lock.unlock();
    const DeviceJob::Status status = first.job->poll(result);
    if (status == DeviceJob::Status::running) {
      std::this_thread::sleep_for(500us);
    } else {
      first.where.site = first.site.c_str();
      if (status == DeviceJob::Status::done) deliver_(first, result);
      first.job.reset();
      progress = Clock::now();
    }
    lock.lock();
    if (!first.job) queue_.pop_front();
  }
  queue_.clear();
}

void Devices::finish() {
  {
    const std::scoped_lock lock(mutex_);
    finishing_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
  if (auto* detach = std::exchange(detach_, nullptr)) detach();
}

}  // namespace rankscope::recorder
