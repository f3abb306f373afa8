"""A float32 matmul for CPUs that keeps up with BLAS: a packed operand and a tile of vector registers."""

import numpy as np

import kernelgen as kg
from kernelgen import te

# Rows and vectors of the accumulator, by bytes in a vector. It must leave a few registers free.
REGISTER_TILES = {64: (4, 4), 32: (4, 3), 16: (4, 3)}
BLOCK_COLUMNS = 64


def matmul(m, n, k, target):
    """The schedule and arguments of `C = A @ B`, with tiles that suit the target's vector unit."""
    if isinstance(target, str):
        target = kg.target.Target.from_device(kg.device(target))
    vector_bytes = target.attrs["vector_bytes"]
    lanes = vector_bytes // 4
    rows, vectors = REGISTER_TILES[vector_bytes]
    columns = vectors * lanes

    A = te.placeholder((m, k), name="A")
    B = te.placeholder((k, n), name="B")
    # B in panels of `columns` columns, so that the inner loop reads it in order.
    packed = te.compute(
        (-(-n // columns), k, columns),
        lambda panel, row, column: te.if_then_else(panel * columns + column < n, B[row, panel * columns + column], 0.0),
        name="packed",
    )
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * packed[j // columns, r, j % columns], axis=r), name="C")

    s = te.create_schedule(C.op)
    tile = s.cache_write(C, "local")
    i_outer, j_outer, i_inner, j_inner = s[C].tile(*C.op.axis, rows, columns)
    # A core packs a block of panels, which stays in its second-level cache while the rows of A pass by.
    block, panel = s[C].split(j_outer, factor=BLOCK_COLUMNS // columns)
    s[C].reorder(block, i_outer, panel)
    s[C].parallel(block)
    s[packed].compute_at(s[C], block)
    s[packed].reorder(packed.op.axis[1], packed.op.axis[0])
    s[tile].compute_at(s[C], panel)
    k_outer, k_inner = s[tile].split(r, factor=4)
    s[tile].reorder(k_outer, k_inner, *tile.op.axis)

    s[tile].unroll(k_inner)
    s[C].unroll(i_inner)
    s[tile].unroll(tile.op.axis[0])
    for stage, column in ((s[C], j_inner), (s[tile], tile.op.axis[1]), (s[packed], packed.op.axis[2])):
        vector, lane = stage.split(column, factor=lanes)
        stage.unroll(vector)
        stage.vectorize(lane)
    return s, [A, B, C]


def main(size=1024):
    # On a GPU, this schedule would run as a few blocks of one thread.
    has_opencl_cpu = kg.opencl().exist and "opencl_cpu" in kg.target.Target.from_device(kg.opencl()).keys
    device = kg.opencl() if has_opencl_cpu else kg.cpu()
    target = kg.target.Target.from_device(device)
    function = kg.build(*matmul(size, size, size, target), target, name="matmul")

    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    arrays = [kg.nd.array(a, device), kg.nd.array(b, device), kg.nd.empty((size, size), "float32", device)]
    function(*arrays)
    np.testing.assert_allclose(arrays[2].numpy(), a @ b, atol=1e-3)
    print(f"{size} x {size} matmul on {device.device_name}: matches NumPy")


if __name__ == "__main__":
    main()
