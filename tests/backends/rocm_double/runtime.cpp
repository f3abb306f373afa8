// The entry points of libamdhip64.so that hip-python looks up, for a gfx90a and a gfx1030.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "machine.h"

using namespace fibers;

namespace {

// The values of hipError_t.
enum Error {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
};
enum Direction { kHostToDevice = 1, kDeviceToHost, kDeviceToDevice };

// The fields of hipDeviceProp_tR0600 that matter here.
struct Properties {
  char name[256], identity[32];
  size_t memory_bytes, shared_bytes;
  int registers, warp_size;
  size_t pitch;
  int threads, block[3], grid[3], clock;
  size_t constant_bytes;
  int major, minor;
  char textures[20];
  int cores;
  char features[768], architecture[256], rest[56];
};

const struct {
  const char *processor, *features;
  int major, minor, warp_size, cores;
} kDevices[] = {{"gfx90a", ":sramecc+:xnack-", 9, 0, 64, 104}, {"gfx1030", "", 10, 3, 32, 40}};
constexpr size_t kMaxSharedBytes = 65536;

// attach.py writes this before the host build.
struct Image {
  char processor[16];
  uint64_t bytes;
};

struct Function {
  void* library;
  int device;
};

std::mutex lock;
pid_t started_in = 0;
thread_local int current_device = 0;
// Never destroyed, since Python may free memory as the process exits.
auto& module_devices = *new std::map<void*, int>;
auto& functions = *new std::map<const Kernel*, Function>;
std::optional<Fault> fault;

// A kernel's fault surfaces in a later call, and then in every call but those that clean up.
template <class Body>
Error call(Body body, bool is_cleaning = false) {
  if (!started_in) started_in = getpid();
  if (started_in != getpid()) return kNotInitialized;
  std::lock_guard held(lock);
  return fault && !is_cleaning ? kLaunchFailure : body();
}

bool is_device(int device) { return device == 0 || device == 1; }

}  // namespace

extern "C" {

// Not part of HIP: gives the message of the fault, if there is one, and clears it.
const char* rocm_double_take_fault() {
  std::lock_guard held(lock);
  static std::optional<Fault> taken;
  taken = std::exchange(fault, std::nullopt);
  return taken ? taken->message.c_str() : nullptr;
}

size_t rocm_double_allocated_bytes() { return allocated_bytes(); }

Error hipGetDeviceCount(int* count) {
  return call([&] { return *count = 2, kSuccess; });
}
Error hipGetDevice(int* device) { return *device = current_device, kSuccess; }
Error hipSetDevice(int device) { return is_device(device) ? (current_device = device, kSuccess) : kInvalidDevice; }

Error hipGetDevicePropertiesR0600(Properties* found, int device) {
  if (!is_device(device)) return kInvalidDevice;
  const auto& own = kDevices[device];
  *found = {"ROCm test double", "", kMemoryBytes, kMaxSharedBytes, 65536, own.warp_size, 0, kMaxThreadsPerBlock,
            {1024, 1024, 1024}, {0x7fffffff, 65536, 65536}, 0, 0, own.major, own.minor, "", own.cores};
  snprintf(found->architecture, sizeof found->architecture, "%s%s", own.processor, own.features);
  return kSuccess;
}

Error hipDeviceSynchronize() {
  return call([] { return kSuccess; });
}

Error hipMalloc(uintptr_t* pointer, size_t bytes) {
  return call([&] { return (*pointer = bytes ? allocate(bytes) : 0) || !bytes ? kSuccess : kOutOfMemory; });
}

Error hipFree(uintptr_t pointer) {
  return call([&] { return !pointer || release(pointer) ? kSuccess : kInvalidValue; }, true);
}

// A direction that does not match the pointers is undefined in HIP, and refused here.
Error hipMemcpy(void* to, const void* from, size_t bytes, Direction direction) {
  return call([&] {
    if (bytes && (is_allocated(uintptr_t(to), bytes) != (direction != kDeviceToHost) ||
                  is_allocated(uintptr_t(from), bytes) != (direction != kHostToDevice)))
      return kInvalidValue;
    return memmove(to, from, bytes), kSuccess;
  });
}

Error hipModuleLoadData(void** module, const Image* image) {
  return call([&] {
    if (strcmp(image->processor, kDevices[current_device].processor)) return kNoBinaryForGpu;
    if (!(*module = open_library(reinterpret_cast<const char*>(image + 1), image->bytes))) return kInvalidValue;
    return module_devices[*module] = current_device, kSuccess;
  });
}

Error hipModuleUnload(void* module) {
  return call(
      [&] {
        if (!module_devices.erase(module)) return kInvalidHandle;
        std::erase_if(functions, [&](const auto& each) { return each.second.library == module; });
        return dlclose(module), kSuccess;
      },
      true);
}

Error hipModuleGetFunction(const Kernel** found, void* module, const char* name) {
  return call([&] {
    if (!module_devices.contains(module)) return kInvalidHandle;
    if (!(*found = find_kernel(module, name))) return kNotFound;
    return functions[*found] = {module, module_devices[module]}, kSuccess;
  });
}

Error hipModuleLaunchKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** pointers,
                            void** extra) {
  return call([&] {
    if (!functions.contains(kernel)) return kInvalidHandle;
    auto [library, device] = functions[kernel];
    if (device != current_device) return kInvalidDevice;
    // 1 and 2 are HIP_LAUNCH_PARAM_BUFFER_POINTER and HIP_LAUNCH_PARAM_BUFFER_SIZE.
    if (stream || pointers || !extra || uintptr_t(extra[0]) != 1 || uintptr_t(extra[2]) != 2) return kInvalidValue;
    for (uint64_t threads : {uint64_t(grid_x) * block_x, uint64_t(grid_y) * block_y, uint64_t(grid_z) * block_z})
      if (!threads || threads >> 32) return kInvalidValue;
    if (uint64_t(block_x) * block_y * block_z > kernel->max_threads || shared_bytes > kMaxSharedBytes ||
        *static_cast<size_t*>(extra[3]) != kernel->argument_bytes)
      return kInvalidValue;
    Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                     static_cast<const char*>(extra[1]), unsigned(kDevices[device].warp_size)};
    fault = run_grid(contents_of(library), *kernel, launch);
    return kSuccess;
  });
}

}  // extern "C"
