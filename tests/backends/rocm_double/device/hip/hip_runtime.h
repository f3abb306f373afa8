// Stands in for HIP's header of the same name.
#pragma once
#include "cuda_c.h"

// Every lane that has not exited takes part, and a width is always given.
#define STAND_IN_SHUFFLE(name, kind)                                                                   \
  template <class T>                                                                                   \
  T name(T value, int operand, int width, int line = __builtin_LINE()) {                               \
    fibers::shuffle(fibers::Shuffle::kind, ~fibers::Lanes(0), &value, sizeof value, operand, width, line); \
    return value;                                                                                      \
  }
STAND_IN_SHUFFLE(__shfl, index)
STAND_IN_SHUFFLE(__shfl_down, down)

#define __hip_atomic_fetch_min(address, value, order, scope) atomicMin(address, value)
#define __hip_atomic_fetch_max(address, value, order, scope) atomicMax(address, value)
