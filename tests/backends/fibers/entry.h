// Describes the kernels of a host build, and hands each its arguments.
#pragma once
#include "abi.h"

// The linker defines these, if the module has any shared memory.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_fibers_shared[], __stop_fibers_shared[];

namespace fibers {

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

}  // namespace fibers
