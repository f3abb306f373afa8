// Capturing a stream's work in a graph, and replaying it. A capture here cannot spread to a second stream.
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"

using namespace driver;

struct CUuserObject_st {
  void* argument;
  CUhostFn destroy;
  ~CUuserObject_st() { std::thread(destroy, argument).join(); }
};

struct CUgraph_st {
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> objects;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  cuuint64_t number;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraph graph;
  bool is_spoilt = false;
};

std::map<CUstream, Capture> captures;
cuuint64_t captures_begun = 0;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Capture* capture_of(CUstream stream) {
  auto found = captures.find(resolved(stream));
  return found == captures.end() ? nullptr : &found->second;
}

template <class Forbids>
CUresult spoil(CUresult code, Forbids forbids) {
  CUresult result = CUDA_SUCCESS;
  for (auto& [stream, capture] : captures)
    if (forbids(stream, capture)) capture.is_spoilt = true, result = code;
  return result;
}

// The legacy stream waits for every blocking one.
CUresult check_legacy(CUstream used) {
  return spoil(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               [&](CUstream stream, Capture&) { return !resolved(used) && stream->flags != CU_STREAM_NON_BLOCKING; });
}

}  // namespace

CUresult driver::enqueue(CUstream stream, Work work) {
  Capture* capture = capture_of(stream);
  if (!capture) return check_legacy(stream) ?: work();
  if (capture->is_spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  capture->graph->nodes.push_back(work);
  return CUDA_SUCCESS;
}

CUresult driver::check_unsafe_call() {
  return spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](CUstream, Capture& capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    return capture.thread == std::this_thread::get_id() ||
           (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

CUresult driver::check_wait(std::optional<CUstream> waited) {
  auto is_waited = [&](CUstream stream, Capture&) { return !waited || stream == resolved(*waited); };
  return spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, is_waited) ?: waited ? check_legacy(*waited) : CUDA_SUCCESS;
}

CUresult driver::check_record(CUevent event, CUstream stream) {
  Capture* capture = capture_of(stream);
  event->capture = capture ? capture->number : 0;
  return check_legacy(stream);
}

CUresult driver::check_order(CUevent event, CUstream waiting) {
  return spoil(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, [&](CUstream stream, Capture& capture) {
    return (stream == resolved(waiting)) != (event->capture == capture.number);
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(kDriver, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return call(kWorkingContext, [&] {
    if (!resolved(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (capture_of(stream)) return CUDA_ERROR_ILLEGAL_STATE;
    captures[resolved(stream)] = {++captures_begun, mode, std::this_thread::get_id(), new CUgraph_st};
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call(kContext, [&] {
    if (!capture_of(stream)) return CUDA_ERROR_ILLEGAL_STATE;
    Capture capture = captures.extract(resolved(stream)).mapped();
    *graph = capture.is_spoilt ? nullptr : capture.graph;
    if (capture.is_spoilt) delete capture.graph;
    return require(!capture.is_spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

// The spelling that drivers have had since CUDA 11.3.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* number,
                                              CUgraph* graph, const CUgraphNode**, size_t*) {
  return call(kContext, [&] {
    Capture* capture = capture_of(stream);
    *status = !capture             ? CU_STREAM_CAPTURE_STATUS_NONE
              : capture->is_spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (number) *number = capture->number;
    if (graph) *graph = capture->graph;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  return call(kWorkingContext, [&] { *instance = new CUgraphExec_st{*graph}; });
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  return call(kWorkingContext, [&] {
    for (const Work& node : instance->nodes)
      if (CUresult result = fault ? CUDA_SUCCESS : enqueue(stream, node)) return result;
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(kDriver, [&] { delete graph; });
}
CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return call(kDriver, [&] { delete instance; });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn destroy, unsigned count, unsigned flags) {
  return call(kDriver, [&] {
    if (count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_NOT_SUPPORTED;
    *object = new CUuserObject_st{argument, destroy};
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  return call(kDriver, [&] {
    if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_NOT_SUPPORTED;
    graph->objects.emplace_back(object);
    return CUDA_SUCCESS;
  });
}
