// What the machine offers to a driver's double, which must make one call at a time.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "abi.h"

namespace fibers {

// Fills whatever has no defined value. It reads as NaN in every float type.
constexpr int kPoison = 0xff;
constexpr unsigned kMaxThreadsPerBlock = 1024;
constexpr size_t kMemoryBytes = size_t(8) << 30;

enum Cause { kIllegalAddress, kMisalignedAddress, kIllegalInstruction, kUndefinedBehaviour };

struct Fault {
  Cause cause;
  std::string message;
};

struct Launch {
  uint3 grid, block;
  size_t shared_bytes;
  const char* arguments;
  unsigned warp_size;
  void (*before_block)() = [] {};
};

// memory.cpp
char* map_between_guards(size_t bytes);
uintptr_t allocate(size_t bytes);
// Only this many bytes of an allocation are in bounds from now on, and their values are undefined.
void reuse(uintptr_t pointer, size_t bytes);
bool release(uintptr_t pointer);
size_t allocated_bytes();
bool is_allocated(uintptr_t pointer, size_t bytes);

// modules.cpp
// Gives what `dlclose` takes, or null.
void* open_library(const char* bytes, size_t size);
const Contents& contents_of(void* library);
const Kernel* find_kernel(void* library, const char* name);

// threads.cpp
std::optional<Fault> run_grid(const Contents&, const Kernel&, const Launch&);
// The running thread's number in its block.
unsigned thread_number();
// Waits until all lanes of the warp have called this from the same line.
void meet_warp(int line);
char* shared_pointer(unsigned address);
bool is_on_own_stack(uintptr_t address, size_t bytes);
// Ends the launch from inside one of its threads.
[[noreturn, gnu::format(printf, 2, 3)]] void fail(Cause cause, const char* format, ...);

}  // namespace fibers
