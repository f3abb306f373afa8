// Runs a grid, one block at a time. Each GPU thread is a fiber that runs until a barrier, a shuffle or its end.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <span>

#include "machine.h"

namespace fibers {
namespace {

// A GPU gives a thread at most 512 KiB of local memory.
constexpr size_t kStackBytes = 1 << 20;

enum class State { ready, at_barrier, at_shuffle, exited };

struct Exchange {
  Shuffle kind;
  Lanes mask;
  unsigned source_lane;
  size_t bytes;
  uint64_t offered, received;
};

struct Thread {
  char* stack;
  jmp_buf start, paused;
  bool has_started;
  uint3 index;
  State state;
  int line;
  Exchange exchange;
};

Thread pool[kMaxThreadsPerBlock];
Thread* running;
jmp_buf scheduler;

struct : Launch {
  const Kernel* kernel;
  uint3 block_index;
  std::optional<Fault> fault;
} launch;

void record_fault(Cause cause, const Thread& thread, const std::string& what) {
  auto show = [](uint3 i) {
    return "(" + std::to_string(i.x) + ", " + std::to_string(i.y) + ", " + std::to_string(i.z) + ")";
  };
  std::string where = ", in thread " + show(thread.index) + " of block " + show(launch.block_index);
  launch.fault = Fault{cause, std::string(launch.kernel->name) + ": " + what + where};
}

void pause(State state, int line) {
  running->state = state;
  running->line = line;
  if (!_setjmp(running->paused)) _longjmp(scheduler, 1);
}

// Never returns, so that `start` stays valid for every later block, even after a fault.
void fiber_main() {
  _setjmp(running->start);
  launch.kernel->run(launch.arguments);
  pause(State::exited, 0);
}

// ucontext only makes the fiber: switching with it costs a system call, and _longjmp does not.
[[gnu::noinline]] void enter_new_fiber(Thread& thread) {
  thread.stack = map_between_guards(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void resume(Thread& thread) {
  running = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.has_started) _longjmp(thread.paused, 1);
  thread.has_started = true;
  if (thread.stack) _longjmp(thread.start, 1);
  enter_new_fiber(thread);
}

bool names(Lanes mask, unsigned lane) { return mask >> lane & 1; }

// A shuffle completes once every lane of its mask that has not exited is at the same kind of shuffle, with that mask.
bool complete_shuffle(std::span<Thread> warp, const Exchange& wanted) {
  auto takes_part = [&](unsigned lane) {
    return lane < warp.size() && names(wanted.mask, lane) && warp[lane].state != State::exited;
  };
  for (unsigned lane = 0; lane < warp.size(); ++lane) {
    const Exchange& other = warp[lane].exchange;
    bool matches = other.mask == wanted.mask && other.kind == wanted.kind && other.bytes == wanted.bytes;
    if (takes_part(lane) && !(warp[lane].state == State::at_shuffle && matches)) return false;
  }
  for (unsigned lane = 0; lane < warp.size(); ++lane) {
    if (!takes_part(lane)) continue;
    Exchange& own = warp[lane].exchange;
    // Reading a lane that takes no part is allowed, and gives an undefined value.
    memset(&own.received, kPoison, sizeof own.received);
    if (takes_part(own.source_lane)) own.received = warp[own.source_lane].exchange.offered;
    warp[lane].state = State::ready;
  }
  return true;
}

// Runs a warp as far as it goes without the others, so that a missing barrier between warps shows.
void run_warp(std::span<Thread> warp, bool backwards) {
  for (bool progressed = true; progressed;) {
    for (size_t i = 0; i < warp.size() && !launch.fault; ++i) {
      Thread& thread = warp[backwards ? warp.size() - 1 - i : i];
      if (thread.state == State::ready) resume(thread);
    }
    if (launch.fault) return;
    progressed = false;
    for (Thread& thread : warp)
      if (thread.state == State::at_shuffle) progressed |= complete_shuffle(warp, thread.exchange);
  }
  for (Thread& thread : warp)
    if (thread.state == State::at_shuffle)
      return record_fault(kUndefinedBehaviour, thread,
                          "not every lane in the mask reaches the shuffle on line " + std::to_string(thread.line));
}

// Says whether the block goes on.
bool pass_barrier(std::span<Thread> block) {
  const Thread* waiting = nullptr;
  for (const Thread& thread : block)
    if (!waiting && thread.state == State::at_barrier) waiting = &thread;
  if (!waiting) return false;
  for (Thread& thread : block) {
    if (thread.state != State::at_barrier || thread.line != waiting->line) {
      record_fault(kUndefinedBehaviour, thread,
                   "the barrier on line " + std::to_string(waiting->line) + " is not reached");
      return false;
    }
    thread.state = State::ready;
  }
  return true;
}

uint3 unflatten(uint64_t i, uint3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

void run_block(std::span<Thread> block, bool backwards) {
  for (size_t i = 0; i < block.size(); ++i) {
    block[i].index = unflatten(i, launch.block);
    block[i].state = State::ready;
    block[i].has_started = false;
  }
  size_t warps = (block.size() + launch.warp_size - 1) / launch.warp_size;
  do {
    for (size_t i = 0; i < warps && !launch.fault; ++i) {
      size_t first = (backwards ? warps - 1 - i : i) * launch.warp_size;
      run_warp(block.subspan(first, std::min<size_t>(launch.warp_size, block.size() - first)), backwards);
    }
  } while (!launch.fault && pass_barrier(block));
}

std::span<char> dynamic_shared, static_shared;
// Where dynamic shared memory begins among the addresses of 32 bits.
constexpr unsigned kDynamicSharedAddress = 1 << 24;

}  // namespace

std::optional<Fault> run_grid(const Contents& module, const Kernel& kernel, const Launch& wanted) {
  launch = {wanted, &kernel, {}, {}};
  const uint3 grid = wanted.grid, block = wanted.block;
  const size_t shared_bytes = wanted.shared_bytes;
  dynamic_shared = {shared_bytes ? reinterpret_cast<char*>(allocate(shared_bytes)) : nullptr, shared_bytes};
  static_shared = {module.shared_begin, module.shared_end};
  for (uint64_t i = 0; i < uint64_t(grid.x) * grid.y * grid.z && !launch.fault; ++i) {
    launch.block_index = unflatten(i, grid);
    std::fill(module.shared_begin, module.shared_end, char(kPoison));
    std::fill_n(dynamic_shared.data(), shared_bytes, char(kPoison));
    wanted.before_block();
    // Odd blocks run their threads last to first, so that a result which depends on the order comes out wrong.
    run_block({pool, block.x * block.y * block.z}, i % 2);
  }
  release(reinterpret_cast<uintptr_t>(dynamic_shared.data()));
  return launch.fault;
}

bool is_on_own_stack(uintptr_t address, size_t bytes) {
  return address - uintptr_t(running->stack) <= kStackBytes - bytes;
}

void fail(Cause cause, const char* format, ...) {
  char what[200];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  record_fault(cause, *running, what);
  _longjmp(scheduler, 1);
}

uint3 thread_index() { return running->index; }
uint3 block_index() { return launch.block_index; }
uint3 block_size() { return launch.block; }
uint3 grid_size() { return launch.grid; }
void* dynamic_shared_memory() { return dynamic_shared.data(); }

unsigned thread_number() { return running - pool; }

unsigned shared_address(const void* pointer) {
  auto byte = static_cast<const char*>(pointer);
  if (size_t offset = byte - static_shared.data(); offset < static_shared.size()) return offset;
  if (size_t offset = byte - dynamic_shared.data(); offset < dynamic_shared.size()) return kDynamicSharedAddress + offset;
  fail(kIllegalAddress, "an address is not in shared memory");
}

char* shared_pointer(unsigned address) {
  if (address < kDynamicSharedAddress) return static_shared.data() + address;
  return dynamic_shared.data() + (address - kDynamicSharedAddress);
}

void barrier(int line) { pause(State::at_barrier, line); }

void meet_warp(int line) {
  int next_lanes_line = line;
  shuffle(Shuffle::index, ~Lanes(0), &next_lanes_line, sizeof line, thread_number() + 1, launch.warp_size, line);
  if (next_lanes_line != line) fail(kUndefinedBehaviour, "not all of the warp runs the instruction on line %d", line);
}

void shuffle(Shuffle kind, Lanes mask, void* value, Size bytes, unsigned operand, int width, int line) {
  unsigned lane = (running - pool) % launch.warp_size;
  if (!names(mask, lane))
    fail(kUndefinedBehaviour, "the shuffle on line %d leaves its caller out of the mask", line);
  if (width < 1 || width > int(launch.warp_size) || (width & (width - 1)))
    fail(kUndefinedBehaviour, "the shuffle on line %d has a width of %d", line, width);

  // A lane whose source lies outside its group of `width` keeps its own value.
  unsigned first = lane / width * width, end = first + width, source = lane;
  operand %= launch.warp_size;
  if (kind == Shuffle::index) source = first + operand % width;
  if (kind == Shuffle::up && lane >= first + operand) source = lane - operand;
  if (kind == Shuffle::down && lane + operand < end) source = lane + operand;
  if (kind == Shuffle::butterfly && (lane ^ operand) < end) source = lane ^ operand;

  running->exchange = {kind, mask, source, bytes, 0, 0};
  memcpy(&running->exchange.offered, value, bytes);
  pause(State::at_shuffle, line);
  memcpy(value, &running->exchange.received, bytes);
}

}  // namespace fibers
