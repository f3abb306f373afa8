// The built-ins that CUDA C and HIP share, for g++. It includes no system header, because it is compiled once for
// every kernel. What is absent here fails the host build; what is absent from the language fails the real one.
#pragma once
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so one copy serves them all.
#define __shared__ static __attribute__((section("fibers_shared")))

#define threadIdx (fibers::thread_index())
#define blockIdx (fibers::block_index())
#define blockDim (fibers::block_size())
#define gridDim (fibers::grid_size())

inline void __syncthreads(int line = __builtin_LINE()) { fibers::barrier(line); }

// The alignments are those of CUDA's vector_types.h.
#define STAND_IN_VECTORS(name, T)                                           \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct __align__(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STAND_IN_VECTORS(char, signed char)
STAND_IN_VECTORS(uchar, unsigned char)
STAND_IN_VECTORS(short, short)
STAND_IN_VECTORS(ushort, unsigned short)
STAND_IN_VECTORS(int, int)
STAND_IN_VECTORS(uint, unsigned)
STAND_IN_VECTORS(longlong, long long)
STAND_IN_VECTORS(ulonglong, unsigned long long)
STAND_IN_VECTORS(float, float)
STAND_IN_VECTORS(double, double)

#define STAND_IN_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define STAND_IN_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
STAND_IN_UNARY(acos) STAND_IN_UNARY(acosh) STAND_IN_UNARY(asin) STAND_IN_UNARY(asinh)
STAND_IN_UNARY(atan) STAND_IN_UNARY(atanh) STAND_IN_UNARY(cos) STAND_IN_UNARY(cosh)
STAND_IN_UNARY(sin) STAND_IN_UNARY(sinh) STAND_IN_UNARY(tan) STAND_IN_UNARY(tanh)
STAND_IN_UNARY(exp) STAND_IN_UNARY(exp2) STAND_IN_UNARY(exp10) STAND_IN_UNARY(expm1)
STAND_IN_UNARY(log) STAND_IN_UNARY(log2) STAND_IN_UNARY(log10) STAND_IN_UNARY(log1p)
STAND_IN_UNARY(ceil) STAND_IN_UNARY(floor) STAND_IN_UNARY(trunc) STAND_IN_UNARY(round)
STAND_IN_UNARY(rint) STAND_IN_UNARY(nearbyint) STAND_IN_UNARY(fabs) STAND_IN_UNARY(sqrt)
STAND_IN_UNARY(erf)
STAND_IN_BINARY(atan2) STAND_IN_BINARY(copysign) STAND_IN_BINARY(fmax) STAND_IN_BINARY(fmin)
STAND_IN_BINARY(fmod) STAND_IN_BINARY(hypot) STAND_IN_BINARY(nextafter) STAND_IN_BINARY(pow)
extern "C" float ldexpf(float, int), fmaf(float, float, float);
extern "C" double ldexp(double, int), fma(double, double, double);
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#define STAND_IN_ORDERED(T)                       \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
STAND_IN_ORDERED(int)
STAND_IN_ORDERED(unsigned)
STAND_IN_ORDERED(long long)
STAND_IN_ORDERED(unsigned long long)

#define STAND_IN_BITS(name, From, To) inline To name(From x) { return __builtin_bit_cast(To, x); }
STAND_IN_BITS(__float_as_int, float, int)
STAND_IN_BITS(__float_as_uint, float, unsigned)
STAND_IN_BITS(__int_as_float, int, float)
STAND_IN_BITS(__uint_as_float, unsigned, float)
STAND_IN_BITS(__double_as_longlong, double, long long)
STAND_IN_BITS(__longlong_as_double, long long, double)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// A thread runs until it waits, so every update is atomic. The types are those of CUDA's own overloads.
#define STAND_IN_ATOMIC(name, T, updated) \
  inline T name(T* address, T value) { T old = *address; *address = updated; return old; }
#define STAND_IN_ORDERED_ATOMICS(T)               \
  STAND_IN_ATOMIC(atomicMin, T, min(old, value)) \
  STAND_IN_ATOMIC(atomicMax, T, max(old, value)) \
  STAND_IN_ATOMIC(atomicAnd, T, old & value)     \
  STAND_IN_ATOMIC(atomicOr, T, old | value)      \
  STAND_IN_ATOMIC(atomicXor, T, old ^ value)
#define STAND_IN_INTEGER_ATOMICS(T)                                   \
  STAND_IN_ORDERED_ATOMICS(T)                                         \
  STAND_IN_ATOMIC(atomicAdd, T, (unsigned long long)old + value)     \
  STAND_IN_ATOMIC(atomicExch, T, value)                               \
  inline T atomicCAS(T* address, T expected, T value) {                  \
    return atomicExch(address, *address == expected ? value : *address); \
  }
STAND_IN_INTEGER_ATOMICS(int)
STAND_IN_INTEGER_ATOMICS(unsigned)
STAND_IN_INTEGER_ATOMICS(unsigned long long)
STAND_IN_ORDERED_ATOMICS(long long)
STAND_IN_ATOMIC(atomicAdd, float, old + value)
STAND_IN_ATOMIC(atomicAdd, double, old + value)
STAND_IN_ATOMIC(atomicExch, float, value)
