"""Refuses a launch that the device cannot take.

A build checks the limits of its target, but a module may be called on a smaller device than that,
and some drivers end the process where they should report an error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Scope, int_value
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Barrier, Evaluate
from kernelgen._core.ir.walk import allocations, expressions, postorder, statements
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._runtime.devices.backend import BackendKernel, KernelLimits
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import DeviceError


def check_device_limits(kernel: Kernel, threads: int, dynamic_bytes: int, target: Target, device: Device) -> None:
    assumed, real = capabilities_of(target), capabilities_of(device._target())
    if not real.has_blocks or (assumed == real and not dynamic_bytes):
        return
    shared_bytes, local_bytes = static_bytes(kernel, "shared"), static_bytes(kernel, "local")
    needs = [
        ("threads per block", threads, real.max_threads_per_block),
        ("bytes of shared memory", shared_bytes, real.max_shared_bytes),
        ("bytes of shared memory", shared_bytes + dynamic_bytes, real.max_dynamic_shared_bytes),
        ("bytes of local memory per thread", local_bytes, real.max_local_bytes_per_thread),
    ]
    if _barriers(kernel):
        needs.append(("bytes of local memory per block", local_bytes * threads, real.max_local_bytes_per_block))
    if assumed.max_vector_lanes > real.max_vector_lanes:
        needs.append(("lanes in a vector", _lanes(kernel), real.max_vector_lanes))
    for what, needed, limit in needs:
        if needed > limit:
            raise DeviceError(
                kernel.origin.explain(
                    f"This needs {needed:,} {what}, and {device} allows {limit:,}.",
                    "Build for the device itself, with Target.from_device(device).",
                )
            )


def check_own_limits(
    kernel: Kernel, limits: KernelLimits | None, threads: int, dynamic_bytes: int, device: Device
) -> None:
    if limits and threads > limits.threads:
        rule = f"This needs {threads:,} threads per block, and {device} allows this kernel {limits.threads:,}."
        remedy = f"Bind shorter loops to threads, or schedule it automatically with -max_num_threads={limits.threads}."
    elif limits and (excess := dynamic_bytes - limits.spare_shared_bytes) > 0:
        rule = f"As the driver of {device} compiled it, this needs {excess:,} bytes more shared memory than there is."
        remedy = "Use smaller tiles."
    else:
        return
    raise DeviceError(kernel.origin.explain(rule, remedy))


def may_exceed_own_limits(kernel: Kernel) -> bool:
    has_shared = any(allocation.buffer.scope == "shared" for allocation in allocations(kernel.body))
    return has_shared or any(extent is not make.ONE for extent in kernel.block)


def smaller_target(kernels: Mapping[Kernel, BackendKernel], target: Target) -> Target | None:
    """One whose limits the kernels that are too large for the driver would have exceeded. None if all fit."""
    threads, shared = [], []
    for kernel, loaded in kernels.items():
        dynamic_bytes = int_value(kernel.dynamic_shared_bytes) or 0
        if loaded.limits and (int_value(make.product(kernel.block)) or 0) > loaded.limits.threads:
            threads.append(loaded.limits.threads)
        if loaded.limits and dynamic_bytes > (spare := loaded.limits.spare_shared_bytes):
            shared.append(max(static_bytes(kernel, "shared") + spare, 0))
    options = {"max_num_threads": min(threads)} if threads else {}
    if shared:
        options |= dict.fromkeys(("max_shared_memory_per_block", "max_dynamic_shared_memory_per_block"), min(shared))
    return Target(target._fields() | options) if options else None


def static_bytes(kernel: Kernel, scope: Scope) -> int:
    return sum(
        buffer.dtype.itemsize * math.prod(int(evaluate(extent, {})) for extent in buffer.shape)
        for buffer in (allocation.buffer for allocation in allocations(kernel.body))
        if buffer.scope == scope and not buffer.is_dynamic
    )


def outline(kernel: Kernel) -> Kernel:
    """The kernel, with only as much of a body as `check_device_limits` reads."""
    arrays = [Allocate(allocation.buffer, allocation.origin) for allocation in allocations(kernel.body)]
    widest = Evaluate(make.broadcast(make.ZERO, _lanes(kernel)), kernel.origin)
    return replace(kernel, body=(*arrays, *_barriers(kernel)[:1], widest))


def _barriers(kernel: Kernel) -> list[Barrier]:
    return [stmt for stmt in statements(kernel.body) if isinstance(stmt, Barrier)]


def _lanes(kernel: Kernel) -> int:
    return max((node.dtype.lanes for node in postorder(expressions(kernel.body))), default=1)
