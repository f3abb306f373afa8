// Loads host builds. The C functions let a double that is written in Python use the machine.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>

#include "machine.h"

namespace fibers {

void* open_library(const char* bytes, size_t size) {
  std::string path = std::string(getenv("TMPDIR") ?: "/tmp") + "/host-build-XXXXXX";
  int file = mkstemp(path.data());
  bool written = write(file, bytes, size) == ssize_t(size);
  close(file);
  void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  if (!library) fprintf(stderr, "A host build did not load: %s\n", written ? dlerror() : strerror(errno));
  unlink(path.c_str());
  return library;
}

const Contents& contents_of(void* library) { return *static_cast<const Contents*>(dlsym(library, "fibers_module")); }

const Kernel* find_kernel(void* library, const char* name) {
  for (const Kernel& kernel : std::span(contents_of(library).kernels, contents_of(library).kernel_count))
    if (!strcmp(kernel.name, name)) return &kernel;
  return nullptr;
}

extern "C" {

uintptr_t fibers_allocate(size_t bytes) { return allocate(bytes); }
void fibers_release(uintptr_t pointer) { release(pointer); }
void* fibers_open(const char* bytes, size_t size) { return open_library(bytes, size); }

// Gives the message of a fault, or null.
const char* fibers_run(void* library, const char* name, const uint3* grid_and_block, size_t shared_bytes,
                       const char* arguments, unsigned warp_size) {
  static std::optional<Fault> fault;
  Launch launch = {grid_and_block[0], grid_and_block[1], shared_bytes, arguments, warp_size};
  fault = run_grid(contents_of(library), *find_kernel(library, name), launch);
  return fault ? fault->message.c_str() : nullptr;
}

}  // extern "C"
}  // namespace fibers
