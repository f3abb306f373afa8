"""The comment that opens a kernel: what it computes, and how it is launched."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._compiler.emit.layout import comment
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr
from kernelgen._core.ir.printer import format_as_code, identifier
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import For, is_parallel
from kernelgen._core.ir.walk import statements, written_buffers
from kernelgen._core.target.capabilities import Capabilities


def heading(kernel: Kernel, capabilities: Capabilities) -> str:
    arrays = {binding.param for binding in kernel.bindings if isinstance(binding.source, Buffer)}
    written = [identifier(buffer.name) for buffer in written_buffers(kernel.body) if buffer in arrays]
    what = f"Computes {', '.join(written) or 'no array'}{':' if kernel.summary else '.'}"
    formulas = (comment(f"  {formula}", hang="      ") for formula in kernel.summary)
    return "\n".join([comment(what), *formulas, comment(_launch(kernel) if capabilities.has_blocks else _call(kernel))])


def _launch(kernel: Kernel) -> str:
    shared = kernel.dynamic_shared_bytes
    memory = "" if shared is make.ZERO else f", with {_count([shared], 'byte')} of dynamic shared memory"
    return f"Launched as {_count(kernel.grid, 'block')} of {_count(kernel.block, 'thread')}{memory}."


def _call(kernel: Kernel) -> str:
    loops = [stmt for stmt in statements(kernel.body) if isinstance(stmt, For) and is_parallel(stmt)]
    names = " and ".join(dict.fromkeys(identifier(loop.var.name) for loop in loops))
    return f"Called as a function. {f'The cores share the loop over {names}' if loops else 'It runs on one core'}."


def _count(extents: Sequence[Expr], noun: str) -> str:
    """Such as "4 x 2 blocks". Axes of one at the end are left out."""
    texts = [f"({format_as_code(extent)})" if extent.args else format_as_code(extent) for extent in extents]
    while texts[1:] and texts[-1] == "1":
        texts.pop()
    return f"{' x '.join(texts)} {noun}{'s' * (texts != ['1'])}"
