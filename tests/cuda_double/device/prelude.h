// CUDA C's built-ins, for g++. It includes no system header, because it is compiled once for every kernel.
// What is absent here fails the host build; what is absent from CUDA has already failed the real one.
#pragma once
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so one copy serves them all.
#define __shared__ static __attribute__((section("cuda_shared")))

#define threadIdx (cuda_double::thread_index())
#define blockIdx (cuda_double::block_index())
#define blockDim (cuda_double::block_size())
#define gridDim (cuda_double::grid_size())

inline void __syncthreads(int line = __builtin_LINE()) { cuda_double::barrier(line); }

#define CUDA_DOUBLE_SHUFFLE(name, kind)                                                           \
  template <class T>                                                                              \
  auto name(unsigned mask, T value, unsigned operand, int width = 32, int line = __builtin_LINE()) { \
    auto moved = +value; /* Types narrower than int are promoted. */                              \
    cuda_double::shuffle(cuda_double::Shuffle::kind, mask, &moved, sizeof moved, operand, width, line); \
    return moved;                                                                                 \
  }
CUDA_DOUBLE_SHUFFLE(__shfl_sync, index)
CUDA_DOUBLE_SHUFFLE(__shfl_up_sync, up)
CUDA_DOUBLE_SHUFFLE(__shfl_down_sync, down)
CUDA_DOUBLE_SHUFFLE(__shfl_xor_sync, butterfly)

inline unsigned __cvta_generic_to_shared(const void* pointer) { return cuda_double::shared_address(pointer); }

// The alignments are those of CUDA's vector_types.h.
#define CUDA_DOUBLE_VECTORS(name, T)                                           \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct __align__(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDA_DOUBLE_VECTORS(char, signed char)
CUDA_DOUBLE_VECTORS(uchar, unsigned char)
CUDA_DOUBLE_VECTORS(short, short)
CUDA_DOUBLE_VECTORS(ushort, unsigned short)
CUDA_DOUBLE_VECTORS(int, int)
CUDA_DOUBLE_VECTORS(uint, unsigned)
CUDA_DOUBLE_VECTORS(longlong, long long)
CUDA_DOUBLE_VECTORS(ulonglong, unsigned long long)
CUDA_DOUBLE_VECTORS(float, float)
CUDA_DOUBLE_VECTORS(double, double)

#define CUDA_DOUBLE_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define CUDA_DOUBLE_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
CUDA_DOUBLE_UNARY(acos) CUDA_DOUBLE_UNARY(acosh) CUDA_DOUBLE_UNARY(asin) CUDA_DOUBLE_UNARY(asinh)
CUDA_DOUBLE_UNARY(atan) CUDA_DOUBLE_UNARY(atanh) CUDA_DOUBLE_UNARY(cos) CUDA_DOUBLE_UNARY(cosh)
CUDA_DOUBLE_UNARY(sin) CUDA_DOUBLE_UNARY(sinh) CUDA_DOUBLE_UNARY(tan) CUDA_DOUBLE_UNARY(tanh)
CUDA_DOUBLE_UNARY(exp) CUDA_DOUBLE_UNARY(exp2) CUDA_DOUBLE_UNARY(exp10) CUDA_DOUBLE_UNARY(expm1)
CUDA_DOUBLE_UNARY(log) CUDA_DOUBLE_UNARY(log2) CUDA_DOUBLE_UNARY(log10) CUDA_DOUBLE_UNARY(log1p)
CUDA_DOUBLE_UNARY(ceil) CUDA_DOUBLE_UNARY(floor) CUDA_DOUBLE_UNARY(trunc) CUDA_DOUBLE_UNARY(round)
CUDA_DOUBLE_UNARY(rint) CUDA_DOUBLE_UNARY(nearbyint) CUDA_DOUBLE_UNARY(fabs) CUDA_DOUBLE_UNARY(sqrt)
CUDA_DOUBLE_UNARY(erf)
CUDA_DOUBLE_BINARY(atan2) CUDA_DOUBLE_BINARY(copysign) CUDA_DOUBLE_BINARY(fmax) CUDA_DOUBLE_BINARY(fmin)
CUDA_DOUBLE_BINARY(fmod) CUDA_DOUBLE_BINARY(hypot) CUDA_DOUBLE_BINARY(nextafter) CUDA_DOUBLE_BINARY(pow)
extern "C" float ldexpf(float, int), fmaf(float, float, float);
extern "C" double ldexp(double, int), fma(double, double, double);
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#define CUDA_DOUBLE_ORDERED(T)                       \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
CUDA_DOUBLE_ORDERED(int)
CUDA_DOUBLE_ORDERED(unsigned)
CUDA_DOUBLE_ORDERED(long long)
CUDA_DOUBLE_ORDERED(unsigned long long)

#define CUDA_DOUBLE_BITS(name, From, To) inline To name(From x) { return __builtin_bit_cast(To, x); }
CUDA_DOUBLE_BITS(__float_as_int, float, int)
CUDA_DOUBLE_BITS(__float_as_uint, float, unsigned)
CUDA_DOUBLE_BITS(__int_as_float, int, float)
CUDA_DOUBLE_BITS(__uint_as_float, unsigned, float)
CUDA_DOUBLE_BITS(__double_as_longlong, double, long long)
CUDA_DOUBLE_BITS(__longlong_as_double, long long, double)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// A thread runs until it waits, so every update is atomic. The types are those of CUDA's own overloads.
#define CUDA_DOUBLE_ATOMIC(name, T, updated) \
  inline T name(T* address, T value) { T old = *address; *address = updated; return old; }
#define CUDA_DOUBLE_ORDERED_ATOMICS(T)               \
  CUDA_DOUBLE_ATOMIC(atomicMin, T, min(old, value)) \
  CUDA_DOUBLE_ATOMIC(atomicMax, T, max(old, value)) \
  CUDA_DOUBLE_ATOMIC(atomicAnd, T, old & value)     \
  CUDA_DOUBLE_ATOMIC(atomicOr, T, old | value)      \
  CUDA_DOUBLE_ATOMIC(atomicXor, T, old ^ value)
#define CUDA_DOUBLE_INTEGER_ATOMICS(T)                                   \
  CUDA_DOUBLE_ORDERED_ATOMICS(T)                                         \
  CUDA_DOUBLE_ATOMIC(atomicAdd, T, (unsigned long long)old + value)     \
  CUDA_DOUBLE_ATOMIC(atomicExch, T, value)                               \
  inline T atomicCAS(T* address, T expected, T value) {                  \
    return atomicExch(address, *address == expected ? value : *address); \
  }
CUDA_DOUBLE_INTEGER_ATOMICS(int)
CUDA_DOUBLE_INTEGER_ATOMICS(unsigned)
CUDA_DOUBLE_INTEGER_ATOMICS(unsigned long long)
CUDA_DOUBLE_ORDERED_ATOMICS(long long)
CUDA_DOUBLE_ATOMIC(atomicAdd, float, old + value)
CUDA_DOUBLE_ATOMIC(atomicAdd, double, old + value)
CUDA_DOUBLE_ATOMIC(atomicExch, float, value)

// The linker defines these, if the module has any shared memory.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_cuda_shared[], __stop_cuda_shared[];

namespace cuda_double {

// Arguments arrive in one buffer, each at its own alignment.
constexpr Size align_up(Size offset, Size alignment) { return (offset + alignment - 1) / alignment * alignment; }

template <class T>
[[gnu::no_sanitize_address]] T next_argument(const char* arguments, Size& end) {
  end = align_up(end, alignof(T)) + sizeof(T);
  return *reinterpret_cast<const T*>(arguments + end - sizeof(T));
}

template <auto function, class Signature = decltype(function)> struct Entry;

template <auto function, class... Parameters>
struct Entry<function, void (*)(Parameters...)> {
  Entry(Parameters... values) { function(values...); }

  static void run(const char* arguments) {
    Size end = 0;
    Entry{next_argument<Parameters>(arguments, end)...};  // Braces evaluate from left to right.
  }

  static constexpr Kernel describe(const char* name, unsigned max_threads) {
    Size end = 0;
    ((end = align_up(end, alignof(Parameters)) + sizeof(Parameters)), ...);
    return {name, run, end, max_threads};
  }
};

}  // namespace cuda_double
