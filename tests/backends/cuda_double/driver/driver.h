// What the double's entry points share: one lock, each thread's contexts, the fault, and the rules of graph capture.
#pragma once
#include <cuda.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <mutex>

#include "ptx.h"

struct CUctx_st {
  int retained;
};

struct CUstream_st {
  unsigned flags;
};

struct CUevent_st {
  std::optional<std::chrono::steady_clock::time_point> recorded;
  // The number of the capture that it was last recorded in, or 0.
  cuuint64_t capture = 0;
};

namespace driver {

inline std::mutex lock;
inline pid_t initialised_in = 0;
inline thread_local CUcontext contexts[64];
inline thread_local size_t depth = 0;
inline std::optional<fibers::Fault> fault;

inline CUcontext current() { return depth ? contexts[depth - 1] : nullptr; }

inline CUresult code_of(const fibers::Fault& fault) {
  if (fault.cause == fibers::kIllegalAddress) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (fault.cause == fibers::kMisalignedAddress) return CUDA_ERROR_MISALIGNED_ADDRESS;
  return fault.cause == fibers::kIllegalInstruction ? CUDA_ERROR_ILLEGAL_INSTRUCTION : CUDA_ERROR_LAUNCH_FAILED;
}

enum Needs { kDriver, kContext, kWorkingContext };

template <class Body>
CUresult call(Needs needs, Body body) {
  // Tested before locking: a forked child may have inherited the lock while it was held.
  if (initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard held(lock);
  if (needs >= kContext && (!current() || !current()->retained)) return CUDA_ERROR_INVALID_CONTEXT;
  // As on a GPU, a kernel's fault surfaces in a later call, and then in every call.
  if (needs == kWorkingContext && fault) return code_of(*fault);
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return CUDA_SUCCESS;
  } else {
    return body();
  }
}

inline CUresult require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  return condition ? CUDA_SUCCESS : otherwise;
}

// The stream that a handle means to this thread.
inline CUstream resolved(CUstream stream) {
  thread_local CUstream own = new CUstream_st{CU_STREAM_DEFAULT};
  return stream == CU_STREAM_LEGACY ? nullptr : stream == CU_STREAM_PER_THREAD ? own : stream;
}

// graphs.cpp. A call that a capture forbids also spoils that capture.
using Work = std::function<CUresult()>;
// Does the work now, or adds it to the stream's graph.
CUresult enqueue(CUstream stream, Work work);
// For allocating, freeing and unloading, which only a thread in the relaxed mode may do during a capture.
CUresult check_unsafe_call();
// For the host's waiting for one stream, or with no value, for all.
CUresult check_wait(std::optional<CUstream> stream);
CUresult check_record(CUevent event, CUstream stream);
CUresult check_order(CUevent event, CUstream stream);

}  // namespace driver
