// What the interpreter of inline PTX needs from the driver's entry points.
#pragma once
#include "machine.h"

namespace fibers {

constexpr unsigned kWarpSize = 32;

// Drops the asynchronous copies that the last block never waited for.
void forget_copies();

}  // namespace fibers
