"""Instructions that a GPU may have besides C's operations. Each stands alone, in an `Evaluate`.

A warp holds an 8 x 8 matrix of 16-bit values in one uint32 of each lane: lane `4*g + t` has the elements
`2*t` and `2*t + 1` of row `g`, the first in the low half.

    load_matrices(&registers[k], &shared[...])
        Lane `8*m + r` points to row `r` of matrix `m`: 16 aligned bytes. `registers[k + m]` gets that matrix.
    load_matrices_transposed(...)
        The same, but each lane points to a column.
    multiply_float16(&c0, &c1, &c2, &c3, a0, a1, a2, a3, b0, b1), multiply_bfloat16(...)
        Adds the product of [[a0, a2], [a1, a3]] and the transpose of [b0, b1] to 16 x 8 sums in float32.
        Lane `4*g + t` has the columns `2*t` and `2*t + 1` of row `g` in c0 and c1, and of row `g + 8` in c2 and c3.
    copy_async_4(&shared[...], &global[...]), copy_async_8, copy_async_16
        Starts to copy that many aligned bytes.
    commit_copies()
        Makes a group of the copies that this thread has started since its last group, even if there are none.
    wait_for_copies_0(), wait_for_copies_1(), ...
        Waits until at most that many of this thread's groups are in flight. Those are its latest.

In a kernel that commits, any store to a buffer of several stages, of what is read from global memory, may be a copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.dtype import INT32
from kernelgen._core.ir.expr import Expr, Extern

WARP_LANES, MATRIX_SIDE = 32, 8
MATRIX_LOADS = ("load_matrices", "load_matrices_transposed")
MATRIX_PRODUCTS = ("multiply_float16", "multiply_bfloat16")
ASYNC_COPIES = {size: f"copy_async_{size}" for size in (4, 8, 16)}
COMMIT, WAIT = "commit_copies", "wait_for_copies_"


class Instruction(Extern):
    __slots__ = ()

    @staticmethod
    def of(name: str, *args: Expr) -> Expr:
        return Instruction(name, INT32, args)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Instruction.of(self.name, *args)


def orders_copies(node: Expr) -> bool:
    return isinstance(node, Instruction) and node.name.startswith((COMMIT, WAIT))


def takes_whole_warp(node: Expr) -> bool:
    return isinstance(node, Instruction) and node.name in MATRIX_LOADS + MATRIX_PRODUCTS
