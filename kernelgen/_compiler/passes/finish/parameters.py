"""Settles how scalars reach a kernel: each as a parameter, or in buffers where they would not fit the target's list.

A kernel that uses more arrays than the target can pass is refused.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernelgen._core.dtype import INDEX, INT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Var
from kernelgen._core.ir.program import Binding, Kernel, ScalarPack
from kernelgen._core.ir.signature import POINTER_BYTES, parameter_bytes
from kernelgen._core.ir.stmt import Let
from kernelgen._core.ir.walk import substitute_in
from kernelgen._core.target.capabilities import Capabilities
from kernelgen.errors import CompileError


def pass_sizes(kernel: Kernel, sizes: Collection[Var], index_type: DType) -> Kernel:
    """A size may outgrow its declared type. As an index it is then exact, and as a value it wraps."""
    bindings, wide = [], dict[Expr, Expr]()
    for binding in kernel.bindings:
        size = binding.param
        if isinstance(size, Var) and size in sizes:
            exact = make.cast(size, INDEX)
            binding = Binding(size, make.cast(exact, size.dtype))
            if size.dtype.limits[1] < index_type.limits[1]:
                wide[exact] = param = Var(size.name, INDEX)
                bindings.append(Binding(param, exact))
        bindings.append(binding)
    return replace(kernel, bindings=tuple(bindings), body=substitute_in(kernel.body, wide) if wide else kernel.body)


def pack_scalars(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Where the parameters are too many, the scalars go into one buffer for each type."""
    limit = capabilities.max_parameter_bytes
    if parameter_bytes(kernel.bindings) <= limit:
        _check_arrays(kernel, kernel.bindings, capabilities.max_buffers)
        return kernel
    bindings = [binding for binding in kernel.bindings if isinstance(binding.param, Buffer)]
    by_type: dict[DType, list[tuple[Var, Expr]]] = {}
    for binding in kernel.bindings:
        if isinstance(binding.param, Var) and isinstance(binding.source, Expr):
            by_type.setdefault(binding.param.dtype, []).append((binding.param, binding.source))
    reads = []
    for dtype, scalars in by_type.items():
        pack = Buffer(f"scalars.{dtype}", dtype, (make.index(len(scalars)),))
        bindings.append(Binding(pack, ScalarPack(tuple(source for _, source in scalars))))
        reads += [Let(param, Load(pack, [Const(k, INT32)])) for k, (param, _) in enumerate(scalars)]
    _check_arrays(kernel, bindings, capabilities.max_buffers or limit // POINTER_BYTES)
    return replace(kernel, bindings=tuple(bindings), body=(*reads, *kernel.body))


def _check_arrays(kernel: Kernel, bindings: Collection[Binding], most: int | None) -> None:
    count = sum(isinstance(binding.param, Buffer) for binding in bindings)
    if most is not None and count > most:
        rule = f"This kernel uses {count} arrays, but the target can pass only {most}."
        raise CompileError(kernel.origin.explain(rule, "Compute it in several stages that each read fewer tensors."))
