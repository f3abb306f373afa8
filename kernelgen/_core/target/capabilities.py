"""What a device can do. Passes read these, and never a target's name."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen._core.target.instructions import MatrixInstruction


@dataclass(frozen=True)
class Capabilities:
    # Whether one work-item alone is so slow that a stage with no bound axis deserves a warning.
    is_gpu: bool
    # False on a host's cores, where a kernel is one function that runs the whole launch.
    has_blocks: bool
    # False where the driver miscompiles them. One thread then does the work of a block that would wait.
    has_barriers: bool

    max_threads_per_block: int
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    max_shared_bytes: int
    # Static and dynamic shared memory together.
    max_dynamic_shared_bytes: int
    max_local_bytes_per_thread: int
    # CPU drivers keep the private data of a whole block on one stack.
    max_local_bytes_per_block: int
    max_parameter_bytes: int
    # The arrays that one kernel can be passed, if there is a limit besides that on its parameters.
    max_buffers: int | None
    # Scalars that take more than this reach a shader in a uniform buffer.
    max_push_constant_bytes: int

    # False in shading languages, where an array is declared outside the kernel, with one type for all accesses.
    has_pointers: bool
    # Whether memory can be accessed by single bytes and pairs of them, and not only by words.
    has_narrow_memory: bool
    # Whether the language has C's math functions, accurate to a few ulp, and C's remainder of negative integers.
    has_c_library: bool
    # Whether floats follow IEEE's rules only in what is assigned to a `precise` variable.
    needs_precise: bool
    # False where the compiler takes `x * 0.0` for 0 and `x + 0.0` for x even then. It must not see a zero.
    has_zero_literals: bool
    # False where the compiler unrolls short loops unasked, and then takes seconds over their accesses to memory.
    unrolls_cheaply: bool

    warp_size: int
    has_warp_shuffle: bool
    has_float64: bool
    has_int64: bool
    has_int64_atomics: bool
    # Besides add and the exchanges.
    has_all_int64_atomics: bool
    # Between float32 and the bits of a float16.
    has_half_conversions: bool
    has_float_atomic_add: bool
    # For integers.
    has_atomic_min_max: bool
    # From global to shared memory, without passing through registers.
    has_async_copy: bool
    # How many products of 16-bit floats one instruction of a tensor core adds to each sum.
    matrix_depth: int
    # Those that multiply matrices, or words of narrow elements.
    instructions: tuple[MatrixInstruction, ...]

    # Without vector arithmetic, only aligned loads and stores are vectors, of at most `vector_bytes`.
    has_vector_arithmetic: bool
    # The width of a vector register, or of the widest memory access.
    vector_bytes: int
    # The most lanes that one vector may have in source.
    max_vector_lanes: int
