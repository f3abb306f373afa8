"""A float16 matmul on tensor cores: each warp computes 32 x 32 values, from double-buffered tiles in shared memory."""

import numpy as np

import kernelgen as kg
from kernelgen import te

BLOCK, WARP, DEPTH = 64, 32, 32


def padded(X, *tile):
    def element(i, j):
        return te.if_then_else(te.all(i < X.shape[0], j < X.shape[1]), X[i, j], 0)

    shape = [(size + side - 1) // side * side for size, side in zip(X.shape, tile, strict=True)]
    return te.compute(shape, element, name=f"{X.name}.padded")


def matmul(m, n, k, dtype="float16"):
    """The schedule and arguments of `C = A @ B`. The sizes may be symbolic, and need not divide."""
    A = te.placeholder((m, k), dtype, name="A")
    B = te.placeholder((k, n), dtype, name="B")
    # Tensor cores take whole tiles, so the operands are padded with zeros. Only their tiles are ever stored.
    left, right = padded(A, BLOCK, DEPTH), padded(B, DEPTH, BLOCK)
    r = te.reduce_axis((0, left.shape[1]), name="k")
    shape = left.shape[0], right.shape[1]
    product = te.compute(shape, lambda i, j: te.sum(left[i, r] * right[r, j], axis=r), name="product")
    C = te.compute((m, n), lambda i, j: product[i, j], name="C")

    s = te.create_schedule(C.op)
    threads = te.thread_axis("threadIdx.x")

    # Lane 4*g + t of a warp has row g, and the columns 2*t and 2*t + 1, of every 8 x 8 values.
    block_i, block_j, i, j = s[C].tile(*s[C].op.axis, BLOCK, BLOCK)
    warp_i, warp_j, i, j = s[C].tile(i, j, WARP, WARP)
    virtual_i, virtual_j, g, j = s[C].tile(i, j, 8, 8)
    t, pair = s[C].split(j, factor=2)
    s[C].reorder(virtual_i, virtual_j, warp_i, warp_j, g, t)
    thread = s[C].fuse(warp_i, warp_j, g, t)
    s[C].bind(block_i, te.thread_axis("blockIdx.y"))
    s[C].bind(block_j, te.thread_axis("blockIdx.x"))
    s[C].bind(virtual_i, te.thread_axis("vthread"))
    s[C].bind(virtual_j, te.thread_axis("vthread"))
    s[C].bind(thread, threads)
    s[C].vectorize(pair)

    s[product].compute_at(s[C], thread)
    k_outer, k_inner = s[product].split(product.op.reduce_axis[0], factor=DEPTH)
    s[product].reorder(k_outer, k_inner, *product.op.axis)
    s[product].unroll(product.op.axis[1])
    s[product].pragma(k_inner, "tensor_core")

    for tile in (left, right):
        s[tile].set_scope("shared")
        s[tile].compute_at(s[product], k_outer)
        s[tile].storage_align(tile.op.axis[0], 16, 8)  # eight rows then lie in different banks
        s[tile].double_buffer()
        rest, lanes = s[tile].split(s[tile].fuse(*tile.op.axis), factor=8)
        rest, loader = s[tile].split(rest, factor=32 * (BLOCK // WARP) ** 2)
        s[tile].bind(loader, threads)
        s[tile].unroll(rest)
        s[tile].vectorize(lanes)
    return s, [A, B, C]


def main(m=100, n=72, k=90):
    device = kg.cuda() if kg.cuda().exist else kg.device("sim")
    function = kg.build(*matmul(m, n, k), device, name="matmul")

    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, k)).astype(np.float16), rng.standard_normal((k, n)).astype(np.float16)
    c = kg.nd.empty((m, n), "float16", device)
    function(kg.nd.array(a, device), kg.nd.array(b, device), c)
    np.testing.assert_allclose(c.numpy(), a.astype(np.float32) @ b.astype(np.float32), rtol=1e-3, atol=1e-3)
    print(f"{m} x {k} by {k} x {n} matmul on {device.device_name}: matches NumPy")


if __name__ == "__main__":
    main()
