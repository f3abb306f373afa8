// Stands in for CUDA's header of the same name, which takes g++ longer than any kernel does.
#pragma once

struct __half {
  _Float16 value;
};

inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {_Float16(x)}; }
inline __half __double2half(double x) { return {_Float16(x)}; }
STAND_IN_BITS(__half_as_ushort, __half, unsigned short)
STAND_IN_BITS(__ushort_as_half, unsigned short, __half)
