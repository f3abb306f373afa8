// What the host build of a module and the machine that runs it know of each other.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace fibers {

using Size = decltype(sizeof 0);
// A bit for each lane of a warp.
using Lanes = Size;

struct Kernel {
  const char* name;
  void (*run)(const char* arguments);
  Size argument_bytes;
  unsigned max_threads;
};

// Each module exports one of these, as `fibers_module`.
struct Contents {
  const Kernel* kernels;
  Size kernel_count;
  char *shared_begin, *shared_end;
};

enum class Shuffle { index, up, down, butterfly };

// These describe or suspend the thread that is running.
[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] uint3 block_size();
[[gnu::const]] uint3 grid_size();
[[gnu::const]] void* dynamic_shared_memory();
void barrier(int line);
void shuffle(Shuffle kind, Lanes mask, void* value, Size bytes, unsigned operand, int width, int line);

// An operand of inline PTX: the bits of an input, or the place of an output.
struct Operand {
  unsigned long long bits;
  void* output;
};
void run_ptx(const char* text, const Operand* operands, int line);
// Shared memory has addresses of 32 bits.
unsigned shared_address(const void* pointer);

}  // namespace fibers
