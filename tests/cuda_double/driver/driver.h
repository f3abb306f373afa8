// What the parts of the driver's double offer one another. Every call holds the lock in api.cpp.
#pragma once
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "../device/abi.h"

namespace cuda_double {

// Fills whatever has no defined value. It reads as NaN in every float type.
constexpr int kPoison = 0xff;
constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreadsPerBlock = 1024;
constexpr size_t kMemoryBytes = size_t(8) << 30;

struct Fault {
  CUresult code;
  std::string message;
};

// memory.cpp
char* map_between_guards(size_t bytes);
CUdeviceptr allocate(size_t bytes);
bool release(CUdeviceptr pointer);
size_t allocated_bytes();
bool is_allocated(CUdeviceptr pointer, size_t bytes);

// threads.cpp
std::optional<Fault> run_grid(const Contents&, const Kernel&, uint3 grid, uint3 block, size_t shared_bytes,
                              const char* arguments);
// The running thread's number in its block.
unsigned thread_number();
// Waits until all 32 lanes of the warp have called this from the same line.
void meet_warp(int line);
char* shared_pointer(unsigned address);
bool is_on_own_stack(uintptr_t address, size_t bytes);
// Ends the launch from inside a CUDA thread.
[[noreturn, gnu::format(printf, 2, 3)]] void fail(CUresult code, const char* format, ...);

// ptx.cpp
void forget_copies();

}  // namespace cuda_double
