"""A float32 matmul on the best device here, with a schedule made for that device, checked and timed beside NumPy."""

import sys
import time
import timeit

import numpy as np

import kernelgen as kg
from kernelgen import te

CALLS, REPEATS = 5, 7


def best_device():
    """A GPU, else the processor through OpenCL, else the processor through the C compiler."""
    present = [device for device in (kg.cuda(), kg.opencl()) if device.exist]
    return present[0] if present else kg.cpu()


def time_numpy(a, b, out):
    seconds = np.median(timeit.repeat(lambda: np.matmul(a, b, out=out), number=CALLS, repeat=REPEATS)) / CALLS
    time.sleep(0.2)  # its threads spin for a while, and would slow whatever came next
    return seconds


def main(size=1024):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    expected = a @ b
    # NumPy goes first, while no driver has threads of its own.
    numpy = time_numpy(a, b, expected)

    device = best_device()
    A, B = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    k = te.reduce_axis((0, size), name="k")
    C = te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    function = kg.build(kg.auto_schedule(C, device), [A, B, C], device, name="matmul")

    arrays = [kg.nd.array(a, device), kg.nd.array(b, device), kg.nd.empty((size, size), "float32", device)]
    function(*arrays)
    np.testing.assert_allclose(arrays[2].numpy(), expected, atol=1e-6 * size + 1e-5)
    print(f"{size} x {size} matmul on {device.kind} ({device.device_name}): matches NumPy")

    ours = function.time_evaluator("matmul", device, number=CALLS, repeat=REPEATS)(*arrays).median
    for name, seconds in (("kernelgen", ours), ("NumPy", numpy)):
        print(f"{name:>10}: {seconds * 1e3:7.3f} ms, {2 * size**3 / seconds / 1e9:4.0f} GFLOP/s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
