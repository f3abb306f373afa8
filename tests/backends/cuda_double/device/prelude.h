// The built-ins that only CUDA C has.
#pragma once
#include "cuda_c.h"

#define STAND_IN_SHUFFLE(name, kind)                                                           \
  template <class T>                                                                              \
  auto name(unsigned mask, T value, unsigned operand, int width = 32, int line = __builtin_LINE()) { \
    auto moved = +value; /* Types narrower than int are promoted. */                              \
    fibers::shuffle(fibers::Shuffle::kind, mask, &moved, sizeof moved, operand, width, line); \
    return moved;                                                                                 \
  }
STAND_IN_SHUFFLE(__shfl_sync, index)
STAND_IN_SHUFFLE(__shfl_up_sync, up)
STAND_IN_SHUFFLE(__shfl_down_sync, down)
STAND_IN_SHUFFLE(__shfl_xor_sync, butterfly)

inline unsigned __cvta_generic_to_shared(const void* pointer) { return fibers::shared_address(pointer); }

// Each digit of the selector picks one of the eight bytes of y and x.
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  unsigned long long bytes = (unsigned long long)y << 32 | x;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
