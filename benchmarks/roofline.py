"""Measures a device's limits: its multiply-add peak, and its bandwidth over data of each size."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks import timing
from benchmarks.contestants import Contestant, PyTorch
from benchmarks.device_clock import clock_for
from benchmarks.results import Bandwidth, Roofline
from benchmarks.schedules import GPU_THREADS, is_cpu
from kernelgen import te
from kernelgen.backends._tools import work_folder
from kernelgen.backends.cpu.compiler import compile_for_host

# Does some work, and gives its amount in a second.
Probe = Callable[[], float]

FOOTPRINTS = tuple(2**power for power in range(19, 30))
# The work in one sample: bytes moved, and steps of a chain of multiply-adds.
TRAFFIC, STEPS = 2**29, 2**21
GPU_UNROLLED, GPU_THREADS_PER_UNIT = 128, 8192
# The values of `enum way` in roofline.c.
_READS, _COPIES = (0, 1), (2, 3)


def _best_rates(groups: Sequence[Sequence[Probe]], rounds: int) -> list[float]:
    """A limit is the best that any probe of a group ever did. Noise only lowers a sample."""
    time.sleep(timing.PAUSE_SECONDS)
    samples = [[max(probe() for probe in group) for group in groups] for _ in range(1 + rounds)]
    return [max(column) for column in zip(*samples, strict=True)]


def _rate(work: Callable[..., float], *arguments: object) -> float:
    start = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - start)


@cache
def _cpu_probes() -> ctypes.CDLL:
    """In C, so that the limits do not depend on kernelgen's code."""
    host = kg.target.Target("c")
    source = f"#define BYTES {host.attrs['vector_bytes']}\n#pragma GCC visibility push(default)\n"
    with work_folder() as folder:
        compiled = compile_for_host(source + Path(__file__).with_suffix(".c").read_text(), host)
        (folder / "roofline.so").write_bytes(compiled)
        library = ctypes.CDLL(str(folder / "roofline.so"))
    library.multiply_add.restype = library.stream.restype = ctypes.c_double
    return library


def _aligned_memory(size: int) -> ctypes.c_void_p:
    data = np.ones(size + 64, np.uint8)
    return data[-data.ctypes.data % 64 :].ctypes.data_as(ctypes.c_void_p)


def plain_reads(size: int) -> dict[str, timing.Sampler]:
    """Ways for a CPU to read so many bytes, and do nothing with them."""
    read = partial(_cpu_probes().stream, _aligned_memory(size), ctypes.c_size_t(size), ctypes.c_size_t(1))
    return {f"plain read {way}": timing.batched(partial(read, way), lambda: None) for way in _READS}


def _on_cpu(rounds: int) -> Roofline:
    library, start = _cpu_probes(), _aligned_memory(FOOTPRINTS[-1])
    groups: list[list[Probe]] = [[partial(_rate, library.multiply_add, ctypes.c_size_t(STEPS))] * 16]
    for size in FOOTPRINTS:
        stream = partial(_rate, library.stream, start, ctypes.c_size_t(size), ctypes.c_size_t(max(1, TRAFFIC // size)))
        groups += [[partial(stream, way) for way in ways] for ways in (_READS, _COPIES)]
    peak, *rates = _best_rates(groups, rounds)
    return Roofline(peak, list(map(Bandwidth, FOOTPRINTS, rates[::2], rates[1::2])))


def _gpu_call(target: str, s: Any, source: Any, result: Any) -> Callable[[], object]:
    arrays = [kg.nd.array(np.full(int(source.shape[0]), 0.5, np.float32), kg.device(target)) for _ in range(2)]
    return partial(kg.build(s, [source, result], target), *arrays)


def _gpu_copy(target: str, length: int) -> Callable[[], object]:
    A = te.placeholder((length,))
    B: Any = te.compute((length,), lambda i: A[i])
    s: Any = te.create_schedule(B.op)
    vectors, lane = s[B].split(B.op.axis[0], factor=4)
    s[B].vectorize(lane)
    for axis, tag in zip(s[B].split(vectors, factor=GPU_THREADS), ("blockIdx.x", "threadIdx.x"), strict=True):
        s[B].bind(axis, te.thread_axis(tag))
    return _gpu_call(target, s, A, B)


def _gpu_multiply_adds(target: str, length: int, steps: int) -> Callable[[], object]:
    """One chain to a thread: a GPU hides its latency behind other threads."""

    def body(ins: Any, outs: Any) -> Any:
        ib: Any = kg.tir.ir_builder.create()
        block, thread = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
        ib.scope_attr(block, "thread_extent", length // GPU_THREADS)
        ib.scope_attr(thread, "thread_extent", GPU_THREADS)
        i = block.var * GPU_THREADS + thread.var
        half, total = ib.let("half", ib.buffer_ptr(ins[0])[i]), ib.allocate("float32", 1, scope="local")
        total[0] = half
        with ib.for_range(0, steps // GPU_UNROLLED), ib.for_range(0, GPU_UNROLLED, kind="unroll"):
            total[0] = total[0] * half + half
        ib.buffer_ptr(outs[0])[i] = total[0]
        return ib.get()

    A = te.placeholder((length,))
    B: Any = te.extern((length,), [A], body, dtype="float32")
    return _gpu_call(target, te.create_schedule(B.op), A, B)


def _on_gpu(target: str, peers: Sequence[Contestant], rounds: int) -> Roofline:
    """Reading is taken to be as fast as copying."""
    device, clock = kg.device(target), clock_for(target)

    def probe(call: Callable[[], object], count: int, work: int) -> Probe:
        def run() -> float:
            for _ in range(count):
                call()
            device.sync()
            return count * work

        return (lambda: work / clock.seconds_per_call(call, count)) if clock else partial(_rate, run)

    # Vulkan and OpenGL do not say how many cores a GPU has.
    length, steps = (device.multi_processor_count or 128) * GPU_THREADS_PER_UNIT, STEPS // 8
    groups = [[probe(_gpu_multiply_adds(target, length, steps), 1, 2 * length * steps)]]
    for size in FOOTPRINTS:
        count = min(256, 16 * TRAFFIC // size)
        try:
            groups.append([probe(_gpu_copy(target, size // 8), count, size)])
        except (kg.DeviceError, kg.ScheduleError):  # its buffers or its grids end here
            if size == FOOTPRINTS[0]:
                raise
            break
        for peer in peers:
            if isinstance(peer, PyTorch) and peer.name == PyTorch.name and peer.clock:
                to, source = peer.torch.zeros((2, size // 8), device=peer.device)
                groups[-1].append(probe(partial(to.copy_, source), count, size))
    peak, *rates = _best_rates(groups, rounds)
    return Roofline(peak, list(map(Bandwidth, FOOTPRINTS, rates, rates)))


def measure_roofline(target: str, peers: Sequence[Contestant], rounds: int) -> Roofline:
    return _on_cpu(rounds) if is_cpu(target) else _on_gpu(target, peers, rounds)
