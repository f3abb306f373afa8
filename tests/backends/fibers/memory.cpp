// Device memory, and the checks that g++'s sanitizers call from a kernel.
//
// A guard page alone would miss the first bytes past an allocation, which is where a lost tail guard writes. So
// kernels are built to report each access here, and it is held to the exact bounds of an allocation or shared array.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "machine.h"

namespace fibers {
namespace {

constexpr size_t kGuardBytes = 1 << 16;

class Regions {
 public:
  void add(uintptr_t begin, size_t bytes) { sizes_[begin] = bytes; }

  // Gives the size of what was removed, or 0.
  size_t remove(uintptr_t begin) {
    auto removed = sizes_.extract(begin);
    return removed ? removed.mapped() : 0;
  }

  bool hold(uintptr_t address, size_t bytes) const {
    auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    auto [begin, size] = *--after;
    return bytes <= size && address - begin <= size - bytes;
  }

 private:
  std::map<uintptr_t, size_t> sizes_;
};

// Never destroyed: modules unregister their arrays as the process exits.
Regions& allocations = *new Regions;
Regions& module_arrays = *new Regions;
Regions& mappings = *new Regions;
size_t bytes_in_use = 0;

void check_access(const char* kind, uintptr_t address, size_t bytes) {
  if (is_on_own_stack(address, bytes) || allocations.hold(address, bytes) || module_arrays.hold(address, bytes)) return;
  fail(kIllegalAddress, "%s of %zu bytes at %#zx is out of bounds", kind, bytes, address);
}

}  // namespace

char* map_between_guards(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* begin = static_cast<char*>(mapped) + kGuardBytes;
  return mprotect(begin, bytes, PROT_READ | PROT_WRITE) ? nullptr : begin;
}

uintptr_t allocate(size_t bytes) {
  char* begin = bytes <= kMemoryBytes - bytes_in_use ? map_between_guards(bytes) : nullptr;
  if (!begin) return 0;
  mappings.add(uintptr_t(begin), bytes);
  reuse(uintptr_t(begin), bytes);
  bytes_in_use += bytes;
  return uintptr_t(begin);
}

void reuse(uintptr_t pointer, size_t bytes) {
  if (!mappings.hold(pointer, bytes)) abort();
  memset(reinterpret_cast<void*>(pointer), kPoison, bytes);
  allocations.add(pointer, bytes);
}

bool release(uintptr_t pointer) {
  allocations.remove(pointer);
  size_t bytes = mappings.remove(pointer);
  bytes_in_use -= bytes;
  return bytes && munmap(reinterpret_cast<void*>(pointer - kGuardBytes), bytes + 2 * kGuardBytes) == 0;
}

size_t allocated_bytes() { return bytes_in_use; }

bool is_allocated(uintptr_t pointer, size_t bytes) { return allocations.hold(pointer, bytes); }

extern "C" {

#define CHECK_ACCESSES_OF(bytes)                                                                 \
  void __asan_load##bytes##_noabort(uintptr_t address) { check_access("read", address, bytes); } \
  void __asan_store##bytes##_noabort(uintptr_t address) { check_access("write", address, bytes); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(uintptr_t address, size_t bytes) { check_access("read", address, bytes); }
void __asan_storeN_noabort(uintptr_t address, size_t bytes) { check_access("write", address, bytes); }

// The sanitizer's record of a static array. The compiler leaves a gap after each.
struct StaticArray {
  uintptr_t begin, bytes, unused[6];
};

void __asan_register_globals(const StaticArray* arrays, size_t count) {
  for (size_t i = 0; i < count; ++i) module_arrays.add(arrays[i].begin, arrays[i].bytes);
}

void __asan_unregister_globals(const StaticArray* arrays, size_t count) {
  for (size_t i = 0; i < count; ++i) module_arrays.remove(arrays[i].begin);
}

// Every report of undefined behaviour begins with one.
struct Location {
  const char* file;
  uint32_t line;
};

#define REPORT(handler, code, what) \
  void __ubsan_handle_##handler(const Location* at) { fail(code, what " on line %u", at->line); }
REPORT(type_mismatch_v1, kMisalignedAddress, "misaligned access")
REPORT(out_of_bounds, kIllegalAddress, "array index out of bounds")
REPORT(add_overflow, kUndefinedBehaviour, "signed overflow")
REPORT(sub_overflow, kUndefinedBehaviour, "signed overflow")
REPORT(mul_overflow, kUndefinedBehaviour, "signed overflow")
REPORT(negate_overflow, kUndefinedBehaviour, "signed overflow")
REPORT(divrem_overflow, kUndefinedBehaviour, "undefined integer division")
REPORT(shift_out_of_bounds, kUndefinedBehaviour, "shift count out of range")

}  // extern "C"
}  // namespace fibers
