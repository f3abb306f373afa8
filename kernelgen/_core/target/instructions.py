"""Instructions that add a product of matrices to sums, `sums[m, n] += left[m, k] * right[k, n]`, as data.

Rules and passes choose from a target's `Capabilities.instructions`, and a dialect's template spells each by its name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelgen._core.dtype import DType, parse_dtype
from kernelgen.errors import ArgumentError


@dataclass(frozen=True)
class Fragment:
    """Which thread holds which element of one matrix of an `MatrixInstruction`.

    `lanes` says what each bit of a thread's number adds to the axes `m`, `n` and `k`, the lowest bit first, and
    `values` says that of an element's position in the thread. With `lanes="k2 k4 m1"` and `values="k1"`, thread 5
    holds the elements 2 and 3 of row 1. Narrow elements share words of 32 bits, the first in the lowest bits.
    """

    dtype: str
    values: str = ""
    lanes: str = ""
    # "shared" where the instruction reads the matrix from shared memory itself.
    scope: str = "local"

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)
        if wrong := [bit for bit in f"{self.lanes} {self.values}".split() if not re.fullmatch(r"[mnk]\d+", bit)]:
            raise ArgumentError(f"A fragment's bit is an axis (m, n or k) and a step, such as k2, not {wrong[0]!r}.")

    @property
    def count(self) -> int:
        """How many elements each thread holds."""
        return 1 << len(self.values.split())

    def element(self, lane: Any, value: Any) -> dict[str, Any]:
        """Its position on each axis. The arguments may be numbers or NumPy arrays."""
        position = dict.fromkeys("mnk", 0 * (lane + value))
        for number, bits in ((lane, self.lanes), (value, self.values)):
            for place, bit in enumerate(bits.split()):
                position[bit[0]] = position[bit[0]] + (number >> place) % 2 * int(bit[1:])
        return position


@dataclass(frozen=True)
class MatrixInstruction:
    """`sums[m, n] += left[m, k] * right[k, n]` in one instruction, which a template spells under this `name`.

    A target has it if its option `supports_<feature>` is on. One whose shape is (1, 1, k), with a word from each
    side, is a dot product: every lane of a vector, or every thread, does its own. Integer sums wrap.
    """

    name: str
    feature: str
    left: Fragment
    right: Fragment
    sums: Fragment
    # Whether it takes subnormal factors and sums for zero.
    flushes_subnormals: bool = False

    def __post_init__(self) -> None:
        sizes = dict(zip("mnk", self.shape, strict=True))
        for part, axes in ((self.left, "mk"), (self.right, "kn"), (self.sums, "mn")):
            bits = [f"{axis}{1 << place}" for axis in axes for place in range(sizes[axis].bit_length() - 1)]
            if sorted(f"{part.lanes} {part.values}".split()) != sorted(bits):
                raise ArgumentError(f"{self.name}: {part} must hold each element once, by the bits {' '.join(bits)}.")

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The extents of `m`, `n` and `k`."""
        left, sums = (part.element(-1, -1) for part in (self.left, self.sums))
        return sums["m"] + 1, sums["n"] + 1, left["k"] + 1

    @property
    def threads(self) -> int:
        """How many threads run it together."""
        return 1 << len(self.sums.lanes.split())

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Those of `left`, `right` and `sums`."""
        return tuple(parse_dtype(part.dtype) for part in (self.left, self.right, self.sums))

    @property
    def is_warp_product(self) -> bool:
        """Whether the lanes of one warp run it on their registers, which `WARP_LOADS` can fill."""
        return self.threads == 32 and all(part.scope == "local" for part in (self.left, self.right, self.sums))

    @property
    def is_dot_product(self) -> bool:
        """Whether it adds the products of the elements of two words to one sum."""
        rows, columns, depth = self.shape
        return rows == columns == self.threads == 1 and all(dtype.bits * depth == 32 for dtype in self.dtypes[:2])


def dot_product(name: str, feature: str, left: str, right: str, flushes_subnormals: bool = False) -> MatrixInstruction:
    """Of the elements of two words, added to an int32 or a float32."""
    dtype = parse_dtype(left)
    values, sums = "k1 k2" if dtype.bits == 8 else "k1", Fragment("float32" if dtype.is_float else "int32")
    return MatrixInstruction(name, feature, Fragment(left, values), Fragment(right, values), sums, flushes_subnormals)


# Of two that do the same, the first is taken.
PROCESSORS = (
    dot_product("vpdpbusd", "avx512_vnni", "uint8", "int8"),
    dot_product("vpdpbusd_vex", "avx_vnni", "uint8", "int8"),
    dot_product("vpdpwssd", "avx512_vnni", "int16", "int16"),
    dot_product("vpdpwssd_vex", "avx_vnni", "int16", "int16"),
    dot_product("vpmaddwd", "avx2", "int16", "int16"),
    dot_product("vdpbf16ps", "avx512_bf16", "bfloat16", "bfloat16", flushes_subnormals=True),
    dot_product("sdot", "dotprod", "int8", "int8"),
    dot_product("udot", "dotprod", "uint8", "uint8"),
    dot_product("bfdot", "bf16", "bfloat16", "bfloat16", flushes_subnormals=True),
)

_BYTES = list(itertools.product(("int8", "uint8"), repeat=2))


def _warp_product(left: str, right: str) -> MatrixInstruction:
    """NVIDIA's `mma.sync` of 16 x 8 sums: m16n8k16 of 16-bit floats, and m16n8k32 of bytes."""
    is_float = parse_dtype(left).is_float
    word, quad, half = ("k1", "k2 k4", "k8") if is_float else ("k1 k2", "k4 k8", "k16")
    return MatrixInstruction(
        f"multiply_{left}" if left == right else f"multiply_{left}_{right}",
        f"{left if is_float else 'int8'}_matrices",
        Fragment(left, f"{word} m8 {half}", f"{quad} m1 m2 m4"),
        Fragment(right, f"{word} {half}", f"{quad} n1 n2 n4"),
        Fragment("float32" if is_float else "int32", "n1 m8", "n2 n4 m1 m2 m4"),
    )


GPUS = (
    *(_warp_product(*dtypes) for dtypes in (("float16", "float16"), ("bfloat16", "bfloat16"), *_BYTES)),
    *(dot_product(f"dp4a_{left}_{right}", "integer_dot_product", left, right) for left, right in _BYTES),
)
BUILT_IN = (*PROCESSORS, *GPUS)

# What a warp's loads from shared memory leave in four words of each lane, by name and by the bits of an element.
# Each lane points to 16 aligned bytes. Here `m` is the lane that points to an element, and `k` its place in those.
WARP_LOADS = {
    ("load_matrices", 16): Fragment("uint16", "k1 m8 m16", "k2 k4 m1 m2 m4"),
    ("load_matrices", 8): Fragment("uint8", "k1 k2 m8 m16", "k4 k8 m1 m2 m4"),
    ("load_matrices_transposed", 16): Fragment("uint16", "m1 m8 m16", "m2 m4 k1 k2 k4"),
    ("load_matrices_of_bytes_transposed", 8): Fragment("uint8", "m1 m8 k1 m16", "m2 m4 k2 k4 k8"),
}


def available(instructions: Iterable[MatrixInstruction], options: Mapping[str, Any]) -> tuple[MatrixInstruction, ...]:
    return tuple(each for each in instructions if options.get(f"supports_{each.feature}"))
