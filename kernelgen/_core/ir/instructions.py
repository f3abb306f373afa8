"""Instructions that a GPU may have besides C's operations. Each stands alone, in an `Evaluate`.

    load_matrices(&registers[k], &shared[...]), and the others of `WARP_LOADS` in `_core/target/instructions.py`
        Fills four registers of each lane of a warp.
    multiply_float16(&sum, ..., left, ..., right, ...), and any other `MatrixInstruction` that a warp runs
        Takes the address of each of a lane's sums, and then the words of its two factors, in their fragments' order.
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
    return isinstance(node, Instruction) and not orders_copies(node) and node.name not in ASYNC_COPIES.values()
