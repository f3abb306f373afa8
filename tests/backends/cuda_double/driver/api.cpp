// The entry points of libcuda.so.1, for one device with an A100's limits. build.py makes the rest "not supported".
#include <dlfcn.h>
#include <elf.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "driver.h"

using namespace driver;
using namespace fibers;

struct CUfunc_st {
  const Contents* module;
  const Kernel* kernel;
  size_t static_shared_bytes, max_dynamic_shared_bytes, local_bytes;
  CUcontext context;
};

struct CUmod_st {
  void* library;
  std::vector<CUfunc_st> functions;
};

namespace {

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// A process can ask for another GPU, as in 61, and for another driver, as in 12040.
const int kCapability = setting("CUDA_DOUBLE_CAPABILITY", 80), kMajor = kCapability / 10, kMinor = kCapability % 10;
const int kDriverVersion = setting("CUDA_DOUBLE_DRIVER", CUDA_VERSION);
constexpr uint3 kMaxBlock = {1024, 1024, 64}, kMaxGrid = {0x7fffffff, 65535, 65535};
constexpr unsigned kMaxSharedBytes = 49152, kMaxOptInSharedBytes = 166912;
constexpr size_t kCores = 108, kResidentThreads = kCores * 2048;
// Far less than an A100's, since timing copies twice as much before each call.
constexpr int kCacheBytes = 1 << 16;
// build.py notes where the host build starts in the padding of the cubin's ELF header.
constexpr size_t kHostBuildField = 12;

CUctx_st primary;
// The context of each allocation, by its start.
std::map<CUdeviceptr, CUcontext> owners;
size_t allocator_calls = 0;
// What has been given to streams, a line for each call, while a test wants to know.
std::optional<std::string> history;
std::set<CUfunction> loaded_functions;

void note(const char* what, CUstream stream, const void* event = nullptr) {
  auto number = [](const void* handle) { return " " + std::to_string(reinterpret_cast<uintptr_t>(handle)); };
  if (history) *history += what + number(resolved(stream)) + number(event) + "\n";
}

template <class Body>
CUresult call_on(CUdevice device, Body body) {
  return device == 0 ? call(kDriver, body) : CUDA_ERROR_INVALID_DEVICE;
}

void* on_host(CUdeviceptr pointer) { return reinterpret_cast<void*>(pointer); }

template <class T>
CUresult fill(CUdeviceptr to, T value, size_t count) {
  return call(kWorkingContext, [&] {
    if (to % sizeof(T) || !is_allocated(to, count * sizeof(T))) return CUDA_ERROR_INVALID_VALUE;
    std::fill_n(static_cast<T*>(on_host(to)), count, value);
    return CUDA_SUCCESS;
  });
}

CUresult copy(void* to, const void* from, size_t bytes, std::initializer_list<CUdeviceptr> on_device,
              CUstream stream = nullptr) {
  return call(kWorkingContext, [&] {
    note("copy", stream);
    return enqueue(stream, [=, pointers = std::vector(on_device)] {
      for (CUdeviceptr pointer : pointers)
        if (bytes && !is_allocated(pointer, bytes)) return CUDA_ERROR_INVALID_VALUE;
      memmove(to, from, bytes);
      return CUDA_SUCCESS;
    });
  });
}

bool fits(uint3 size, uint3 limit) {
  return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

bool is_block(uint3 size) { return fits(size, kMaxBlock) && size.x * size.y * size.z <= kMaxThreadsPerBlock; }

// Where the real compiler's figures are.
struct Cubin {
  const char* start;
  std::vector<Elf64_Shdr> sections;
  size_t names;

  Cubin(const char* image, const Elf64_Ehdr& header) : start(image), sections(header.e_shnum) {
    memcpy(sections.data(), image + header.e_shoff, sections.size() * sizeof(Elf64_Shdr));
    names = sections[header.e_shstrndx].sh_offset;
  }

  template <class T>
  T at(size_t offset) const {
    T value;
    return memcpy(&value, start + offset, sizeof value), value;
  }

  Elf64_Shdr section(const std::string& name) const {
    for (const Elf64_Shdr& section : sections)
      if (start + names + section.sh_name == name) return section;
    return {};
  }

  size_t static_shared_bytes(const std::string& kernel) const { return section(".nv.shared." + kernel).sh_size; }

  // A record of `.nv.info` has a format, an attribute and, in format 4, the size of what follows.
  size_t local_bytes(const std::string& kernel) const {
    constexpr uint8_t kSized = 4, kFrameSize = 0x11;
    Elf64_Shdr info = section(".nv.info"), symbols = section(".symtab");
    for (size_t record = info.sh_offset; record < info.sh_offset + info.sh_size; record += 4) {
      if (at<uint8_t>(record) != kSized) continue;
      if (at<uint8_t>(record + 1) == kFrameSize) {
        auto symbol = at<Elf64_Sym>(symbols.sh_offset + at<uint32_t>(record + 4) * sizeof(Elf64_Sym));
        if (start + sections[symbols.sh_link].sh_offset + symbol.st_name == kernel) return at<uint32_t>(record + 8);
      }
      record += at<uint16_t>(record + 2);
    }
    return 0;
  }
};

CUresult load(CUmodule* module, const char* image) {
  if (strncmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  uint32_t start, size;
  memcpy(&start, image + kHostBuildField, sizeof start);
  if (header.e_machine != EM_CUDA || !start) return CUDA_ERROR_INVALID_IMAGE;
  // Version 8 of the cubin format moved the architecture up a byte.
  int architecture = header.e_flags >> (header.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
  // For these GPUs that version came with CUDA 13, whose code no older driver loads.
  if (header.e_ident[EI_ABIVERSION] >= 8 && kDriverVersion < 13000) return CUDA_ERROR_INVALID_IMAGE;
  if (architecture / 10 != kMajor || architecture % 10 > kMinor) return CUDA_ERROR_NO_BINARY_FOR_GPU;

  memcpy(&size, image + start, sizeof size);
  void* library = open_library(image + start + sizeof size, size);
  if (!library) return CUDA_ERROR_SHARED_OBJECT_INIT_FAILED;
  auto contents = &contents_of(library);
  *module = new CUmod_st{library, {}};
  Cubin cubin(image, header);
  for (const Kernel& kernel : std::span(contents->kernels, contents->kernel_count)) {
    size_t shared_bytes = cubin.static_shared_bytes(kernel.name), local_bytes = cubin.local_bytes(kernel.name);
    (*module)->functions.push_back(
        {contents, &kernel, shared_bytes, kMaxSharedBytes - shared_bytes, local_bytes, current()});
  }
  for (CUfunc_st& function : (*module)->functions) loaded_functions.insert(&function);
  return CUDA_SUCCESS;
}

}  // namespace

// Not part of CUDA: gives the message of the fault, if there is one, and makes the context usable again.
extern "C" const char* cuda_double_take_fault() {
  std::lock_guard held(lock);
  static std::optional<Fault> taken;
  taken = std::exchange(fault, std::nullopt);
  return taken ? taken->message.c_str() : nullptr;
}

// Not part of CUDA: gives the lines "call stream event" since it was last called, and says whether to keep more.
extern "C" const char* cuda_double_take_history(bool keeps_more) {
  std::lock_guard held(lock);
  static std::string taken;
  taken = std::exchange(history, keeps_more ? std::optional<std::string>("") : std::nullopt).value_or("");
  return taken.c_str();
}

// Not part of CUDA: from now on launches are checked but not run, or are run again. It is for timing the host alone.
static bool skips_kernels = false;
extern "C" void cuda_double_skip_kernels(bool skips) { skips_kernels = skips; }

// Not part of CUDA: how many times memory has been allocated or freed, and how many kernels are loaded.
extern "C" size_t cuda_double_allocator_calls() { return allocator_calls; }
extern "C" size_t cuda_double_loaded_kernels() { return loaded_functions.size(); }

// Not part of CUDA: a pool has given out the start of an allocation, which is then as strict and undefined as a new one.
extern "C" void cuda_double_reuse(CUdeviceptr pointer, size_t bytes) {
  std::lock_guard held(lock);
  reuse(pointer, bytes);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  static const std::map<CUresult, const char*> names = {
#include "error_names.inc"
  };
  std::lock_guard held(lock);
  thread_local std::string message;
  message = names.at(code) + (fault && code_of(*fault) == code ? ": " + fault->message : "");
  *text = message.c_str();
  return CUDA_SUCCESS;
}

// The device

CUresult cuInit(unsigned flags) {
  if (!initialised_in) initialised_in = getpid();
  return call(kDriver, [&] { return require(flags == 0); });
}

CUresult cuDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call(kDriver, [&] { *count = 1; });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call_on(ordinal, [&] { *device = ordinal; });
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return call_on(device, [&] { *bytes = kMemoryBytes; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call_on(device, [&] { snprintf(name, size, "CUDA test double"); });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  return call_on(device, [&] { *major = kMajor, *minor = kMinor; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  static const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, kMajor},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, kMinor},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kMaxThreadsPerBlock},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, kMaxBlock.x},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, kMaxBlock.y},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, kMaxBlock.z},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, kMaxGrid.x},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, kMaxGrid.y},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, kMaxGrid.z},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, kMaxSharedBytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kMaxOptInSharedBytes},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kCores},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, kCacheBytes},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, kWarpSize},
  };
  return call_on(device, [&] {
    if (!values.contains(attribute)) return CUDA_ERROR_NOT_SUPPORTED;
    *value = values.at(attribute);
    return CUDA_SUCCESS;
  });
}

// Contexts. One that has ended is never freed, so that using it is an error and no crash.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call_on(device, [&] { ++primary.retained, *context = &primary; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call_on(device, [] { return require(primary.retained && primary.retained--, CUDA_ERROR_INVALID_CONTEXT); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call_on(device, [&] { *flags = 0, *active = primary.retained > 0; });
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  return call_on(device, [&] { *context = contexts[depth++] = new CUctx_st{1}; });
}

// As CUDA 12's headers spell it.
extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call(kDriver, [&] {
    if (!context || !context->retained || depth == std::size(contexts)) return CUDA_ERROR_INVALID_CONTEXT;
    contexts[depth++] = context;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call(kContext, [&] { *context = contexts[--depth]; });
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return call(kDriver, [&] { *context = current(); });
}
// pycuda ends with this when it drops a context that was never detached.
CUresult cuCtxDetach(CUcontext) {
  return call(kContext, [] { --contexts[--depth]->retained; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(kContext, [&] { *device = 0; });
}
CUresult cuCtxSynchronize() {
  return call(kWorkingContext, [] { return check_wait({}); });
}

// Memory

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return call(kWorkingContext, [&] {
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (CUresult refusal = check_unsafe_call()) return refusal;
    ++allocator_calls;
    *pointer = allocate(bytes);
    owners[*pointer] = current();
    return require(*pointer != 0, CUDA_ERROR_OUT_OF_MEMORY);
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return call(kContext, [&] {
    ++allocator_calls;
    return check_unsafe_call() ?: require(owners.erase(pointer) && release(pointer));
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return call(kDriver, [&] {
    if (!is_allocated(pointer, 1)) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return *static_cast<int*>(value) = 0, CUDA_SUCCESS;
    if (attribute != CU_POINTER_ATTRIBUTE_CONTEXT) return CUDA_ERROR_NOT_SUPPORTED;
    *static_cast<CUcontext*>(value) = std::prev(owners.upper_bound(pointer))->second;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return call(kWorkingContext, [&] { *available = kMemoryBytes - allocated_bytes(), *total = kMemoryBytes; });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return copy(on_host(to), from, bytes, {to}); }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return copy(to, on_host(from), bytes, {from}); }

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return copy(on_host(to), on_host(from), bytes, {to, from});
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) { return fill(to, value, count); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) { return fill(to, value, count); }

// Streams and events. All work is done by the time its call returns.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call(kWorkingContext, [&] { *stream = new CUstream_st{flags}; });
}
CUresult cuStreamDestroy(CUstream stream) {
  return call(kContext, [&] { delete stream; });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return call(kWorkingContext, [&] { return note("finish", stream), check_wait(stream); });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call(kWorkingContext, [&] { return note("wait", stream, event), check_order(event, stream); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy(on_host(to), from, bytes, {to}, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, on_host(from), bytes, {from}, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(on_host(to), on_host(from), bytes, {to, from}, stream);
}
CUresult cuEventCreate(CUevent* event, unsigned) {
  return call(kWorkingContext, [&] { *event = new CUevent_st; });
}
CUresult cuEventDestroy(CUevent event) {
  return call(kContext, [&] { delete event; });
}
CUresult cuEventSynchronize(CUevent event) {
  return call(kWorkingContext, [&] { return require(!event->capture, CUDA_ERROR_CAPTURED_EVENT); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(kWorkingContext, [&] {
    note("record", stream, event);
    event->recorded = std::chrono::steady_clock::now();
    return check_record(event, stream);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call(kWorkingContext, [&] {
    if (!start->recorded || !end->recorded) return CUDA_ERROR_INVALID_HANDLE;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->recorded - *start->recorded).count();
    return CUDA_SUCCESS;
  });
}

// As CUDA 12's headers spell it.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

// Modules and launches

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; ++i)
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      values[i] = nullptr;  // The logs are empty.
  return call(kWorkingContext, [&] { return load(module, static_cast<const char*>(image)); });
}

CUresult cuModuleUnload(CUmodule module) {
  return call(kContext, [&] {
    if (CUresult refusal = check_unsafe_call()) return refusal;
    for (CUfunc_st& function : module->functions) loaded_functions.erase(&function);
    dlclose(module->library);
    delete module;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
  return call(kWorkingContext, [&] {
    for (CUfunc_st& function : module->functions)
      if (!strcmp(function.kernel->name, name)) return *found = &function, CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return call(kWorkingContext, [&] {
    if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return *value = function->static_shared_bytes, CUDA_SUCCESS;
    if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) return *value = function->local_bytes, CUDA_SUCCESS;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return CUDA_ERROR_NOT_SUPPORTED;
    *value = function->kernel->max_threads;
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call(kWorkingContext, [&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
    if (function->static_shared_bytes + unsigned(value) > kMaxOptInSharedBytes) return CUDA_ERROR_INVALID_VALUE;
    function->max_dynamic_shared_bytes = value;
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncSetBlockShape(CUfunction, int x, int y, int z) {
  return call(kWorkingContext, [&] { return require(is_block({unsigned(x), unsigned(y), unsigned(z)})); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** pointers,
                        void** extra) {
  return call(kWorkingContext, [&] {
    if (!loaded_functions.contains(function) || function->context != current()) return CUDA_ERROR_INVALID_HANDLE;
    note("launch", stream);
    // pycuda always packs the arguments, and gives the buffer before its size.
    if (pointers || !extra || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE)
      return CUDA_ERROR_NOT_SUPPORTED;
    const Kernel& kernel = *function->kernel;
    uint3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    if (!fits(grid, kMaxGrid) || !is_block(block) || block_x * block_y * block_z > kernel.max_threads ||
        shared_bytes > function->max_dynamic_shared_bytes || *static_cast<size_t*>(extra[3]) != kernel.argument_bytes)
      return CUDA_ERROR_INVALID_VALUE;
    // Local memory is reserved for all the threads that the GPU can hold, however few are launched.
    if (function->local_bytes * kResidentThreads > kMemoryBytes - allocated_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    if (skips_kernels) return CUDA_SUCCESS;
    return enqueue(stream, [=, arguments = std::string(static_cast<const char*>(extra[1]), kernel.argument_bytes)] {
      if (!loaded_functions.contains(function)) return CUDA_ERROR_INVALID_HANDLE;
      Launch launch = {grid, block, shared_bytes, arguments.data(), kWarpSize, forget_copies};
      fault = run_grid(*function->module, *function->kernel, launch);
      return CUDA_SUCCESS;
    });
  });
}
