"""A float32 matmul on the processor, from three plain loops to the speed of BLAS. docs/matmul.md explains each step.

Run it as `python examples/matmul_steps.py [size]`.
"""

import sys
import time

import numpy as np

import kernelgen as kg
from kernelgen import te

LANES = kg.target.Target.from_device("c").attrs["vector_bytes"] // 4


def define(n):
    A, B = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    k = te.reduce_axis((0, n), name="k")
    return A, B, te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def naive(A, B, C):
    return te.create_schedule(C.op)


def reordered(A, B, C):
    s = te.create_schedule(C.op)
    (i, j), [k] = C.op.axis, C.op.reduce_axis
    s[C].reorder(i, k, j)
    s[C].vectorize(j)
    return s


ROWS, COLUMNS = (4, 4 * LANES) if LANES == 16 else (4, 3 * LANES)


def tiled(A, B, C):
    s = te.create_schedule(C.op)
    tile = s.cache_write(C, "local")
    i_outer, j_outer, _, j_inner = s[C].tile(*C.op.axis, ROWS, COLUMNS)
    s[C].reorder(j_outer, i_outer)
    s[C].vectorize(j_inner)

    s[tile].compute_at(s[C], i_outer)
    (row, column), [k] = tile.op.axis, tile.op.reduce_axis
    vector, lane = s[tile].split(column, factor=LANES)
    s[tile].reorder(k, row, vector, lane)
    s[tile].unroll(row)
    s[tile].unroll(vector)
    s[tile].vectorize(lane)
    return s


def packed(A, B, C):
    s = tiled(A, B, C)
    panel = s.cache_read(B, "global", [s.find("C.local")])
    s[panel].compute_at(s[C], s[C].leaf_iter_vars[0])
    s[panel].vectorize(panel.op.axis[1])
    return s


def parallel(A, B, C):
    s = packed(A, B, C)
    s[C].parallel(s[C].leaf_iter_vars[0])
    return s


def automatic(A, B, C):
    return kg.auto_schedule(C, "c")


def median_seconds(function, *arrays):
    """Of up to 50 calls, and fewer if they take over a second."""
    times = []
    while sum(times) < 1 and len(times) < 50:
        start = time.perf_counter()
        function(*arrays)
        times.append(time.perf_counter() - start)
    return np.median(times)


def main(n=1024):
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    expected = a.astype("float64") @ b
    functions = {}
    for step in (naive, reordered, tiled, packed, parallel, automatic):
        tensors = define(n)
        functions[step.__name__] = kg.build(step(*tensors), tensors, "c")
    functions["NumPy"] = np.matmul

    for name, function in functions.items():
        # kernelgen's arrays start on a cache line, which NumPy's do only by luck.
        arrays = [np.from_dlpack(kg.nd.array(values)) for values in (a, b, np.full_like(a, np.nan))]
        function(*arrays)
        np.testing.assert_allclose(arrays[2], expected, atol=1e-6 * n)
        seconds = median_seconds(function, *arrays)
        print(f"{name:>10} {seconds * 1e3:9.1f} ms {2 * n**3 / seconds / 1e9:7.1f} GFLOP/s")
    print("Every step matches NumPy.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
