"""Definitions that between them reach every rule. Each is a function of tensors, with the shapes to give it."""

import kernelgen as kg
from kernelgen import ops, te
from kernelgen.ops import nn


def placeholders(specs):
    """A spec is a shape, in which a string is a symbolic size, and optionally ends with a dtype."""
    sizes, tensors = {}, []
    for position, spec in enumerate(specs):
        *shape, dtype = spec if spec and str(spec[-1]).startswith(("float", "int", "uint", "bf")) else (*spec, None)
        shape = [sizes.setdefault(n, te.var(n)) if isinstance(n, str) else n for n in shape]
        tensors.append(te.placeholder(shape, dtype, name="xyzw"[position]))
    return tensors


def define(function, *specs):
    """The outputs, and the arguments of a build."""
    inputs = placeholders(specs)
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    return outputs, [*inputs, *outputs]


def scheduled(target, function, *specs):
    outputs, args = define(function, *specs)
    return kg.auto_schedule(outputs, target), args


def blur(x):
    return (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] + x[1:-1, 1:-1]) * 0.2


def clamped_blur(x):
    h, w = x.shape

    def at(i, j):
        return x[te.min(te.max(i, 0), h - 1), te.min(te.max(j, 0), w - 1)]

    return te.compute(x.shape, lambda i, j: sum(at(i + a, j + b) for a in (-1, 0, 1) for b in (-1, 0, 1)) / 9)


def repeated(function, count):
    def run(x):
        for _ in range(count):
            x = function(x)
        return x

    return run


def convolution_padded_in_place(x, w):
    (n, channels, size, _), filters = x.shape, w.shape[0]
    c, dy, dx = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx")

    def element(b, f, i, j):
        y, z = i + dy - 1, j + dx - 1
        pixel = te.if_then_else(te.all(y >= 0, y < size, z >= 0, z < size), x[b, c, y, z], 0.0)
        return te.sum(pixel * w[f, c, dy, dx], axis=[c, dy, dx])

    return te.compute((n, filters, size, size), element)


def shortest_paths(x, y):
    k = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute((x.shape[0], y.shape[1]), lambda i, j: te.min(x[i, k] + y[k, j], axis=k))


def lower_triangle_sums(x):
    def element(i):
        k = te.reduce_axis((0, i + 1), "k")
        return te.sum(x[i, k], axis=k)

    return te.compute((x.shape[0],), element)


def recurrent(x, w):
    state = te.placeholder(x.shape, name="state")
    k = te.reduce_axis((0, w.shape[0]), "k")
    first = te.compute((1, *x.shape[1:]), lambda _, b, j: x[0, b, j])
    mixed = te.compute(x.shape, lambda t, b, j: te.sum(state[t - 1, b, k] * w[k, j], axis=k))
    return te.scan(first, te.compute(x.shape, lambda t, b, j: te.tanh(mixed[t, b, j] / 8 + x[t, b, j])), state)


def heads(x, w):
    return (x @ w + 1).reshape(2, 19, 4, 12).transpose(0, 2, 1, 3)


def group_norm(x):
    grouped = x.reshape(2, 4, 6, 9, 11)
    centred = grouped - grouped.mean(axis=(2, 3, 4), keepdims=True)
    return centred.reshape(x.shape)


def edges(x):
    grey = (x[..., 0].astype("uint16") * 77 + x[..., 1].astype("uint16") * 150) >> 8
    smooth = (grey[:-2] + 2 * grey[1:-1] + grey[2:]) >> 2
    smooth = ((smooth[:, :-2] + 2 * smooth[:, 1:-1] + smooth[:, 2:]) >> 2).astype("int16")
    return ops.minimum(abs(smooth[2:, 1:-1] - smooth[:-2, 1:-1]) + abs(smooth[1:-1, 2:] - smooth[1:-1, :-2]), 255)


PROGRAMS = {
    "chain": (lambda x, y: nn.relu(x * y + 1) - x, (37, 1003), (37, 1003)),
    "broadcast": (lambda x, y, z: x * y + z, (5, 1, 70), (33, 1), (70,)),
    "short-rows": (lambda x, y: x + y, (1001, 3), (3,)),
    "scalar": (lambda x: x + 1, ()),
    "empty": (lambda x, y: x @ y, (0, 5), (5, 7)),
    "empty-reduction": (lambda x, y: x @ y, (20, 0), (0, 30)),
    "transpose": (lambda x: x.T, (131, 77)),
    "transpose-bytes": (lambda x: x.transpose(0, 2, 1), (3, 40, 50, "uint8")),
    "channels-first": (lambda x: x.transpose(2, 0, 1), (21, 33, 3)),
    "strided": (lambda x: x[::2, 1::2] + x[::2, ::2][:, ::-1], (30, 90)),
    "concatenate": (lambda x, y: ops.concatenate([x * 2, y], axis=1), (20, 45), (20, 19)),
    "two-outputs": (lambda x: (x.sum(axis=1), x - x.sum(axis=1, keepdims=True), x * 2), (21, 90)),
    "sum-rows": (lambda x: x.sum(axis=1), (37, 1003)),
    "sum-long-rows": (lambda x: x.sum(axis=1), (9, 9001)),
    "sum-columns": (lambda x: x.sum(axis=0), (1501, 75)),
    "sum-middle": (lambda x: x.mean(axis=1), (3, 200, 21)),
    "sum-outer": (lambda x: x.sum(axis=(0, 2, 3)), (6, 10, 13, 13)),
    "sum-all": (lambda x: x.sum(), (301, 1003)),
    "sum-halves": (lambda x: x.sum(axis=1), (7, 700, "float16")),
    "sum-bytes": (lambda x: x.sum(axis=0), (300, 50, "uint8")),
    "max-short": (lambda x: x.max(axis=1), (100, 5)),
    "argmax": (lambda x: (x.argmax(axis=1), x.argmin(axis=0)), (150, 301)),
    "ragged": (lower_triangle_sums, (50, 50)),
    "matrix-vector": (lambda x, y: x @ y, (67, 515), (515,)),
    "vector-matrix": (lambda x, y: x @ y, (300,), (300, 131)),
    "matmul": (lambda x, y: x @ y, (67, 53), (53, 101)),
    "matmul-epilogue": (lambda x, y, z: nn.relu(x @ y.T + z), (48, 64), (96, 64), (96,)),
    "matmul-transposed": (lambda x, y: x.T @ y, (130, 70), (130, 50)),
    "matmul-deep": (lambda x, y: x @ y, (10, 7001), (7001, 20)),
    "matmul-few-rows": (lambda x, y: (x @ y, x @ y.T), (5, 150), (150, 150)),
    "matmul-batched": (lambda x, y: x @ y, (5, 17, 9), (5, 9, 26)),
    "matmul-halves": (lambda x, y: x @ y, (33, 40, "float16"), (40, 50, "float16")),
    "matmul-doubles": (lambda x, y: x @ y, (33, 40, "float64"), (40, 21, "float64")),
    "matmul-bytes": (lambda x, y: x.astype("int32") @ y.astype("int32"), (33, 40, "int8"), (40, 21, "int8")),
    "gram": (lambda x: x @ x.T, (45, 30)),
    "heads": (heads, (2, 19, 16), (16, 48)),
    "min-plus": (shortest_paths, (30, 20), (20, 35)),
    "convolution": (lambda x, w: nn.relu(nn.conv2d(x, w, padding=1)), (2, 5, 14, 14), (20, 5, 3, 3)),
    "convolution-strided": (lambda x, w: nn.conv2d(x, w, strides=2, padding=3), (1, 3, 21, 21), (16, 3, 7, 7)),
    "convolution-1x1": (nn.conv2d, (1, 12, 9, 9), (30, 12, 1, 1)),
    "convolution-groups": (lambda x, w: nn.conv2d(x, w, padding=1, groups=2), (1, 8, 9, 9), (32, 4, 3, 3)),
    "convolution-by-hand": (convolution_padded_in_place, (1, 4, 10, 10), (16, 4, 3, 3)),
    "depthwise": (lambda x, w: nn.conv2d(x, w, padding=1, groups=6), (2, 6, 28, 28), (6, 1, 3, 3)),
    "pooling": (lambda x: nn.max_pool2d(x, 3, 2, 1), (1, 4, 41, 41)),
    "softmax": (nn.softmax, (37, 301)),
    "softmax-short": (nn.softmax, (301, 10)),
    "softmax-columns": (lambda x: nn.softmax(x, axis=0), (201, 150)),
    "layer-norm": (nn.layer_norm, (3, 29, 384), (384,), (384,)),
    "group-norm": (group_norm, (2, 24, 9, 11)),
    "attention-weights": (lambda q, k: nn.softmax(q @ k.T * 0.125, axis=-1), (101, 16), (75, 16)),
    "attention": (nn.attention, (3, 70, 16), (3, 50, 16), (3, 50, 24)),
    "stencil": (blur, (523, 531)),
    "stencils": (repeated(blur, 3), (150, 301)),
    "stencils-clamped": (repeated(clamped_blur, 3), (150, 201)),
    "image": (edges, (70, 501, 3, "uint8")),
    "recurrent": (recurrent, (4, 10, 20), (20, 20)),
    "symbolic-chain": (lambda x, y: x * y + 1, ("n", "m"), ("m",)),
    "symbolic-sums": (lambda x: (x.sum(), x.sum(axis=0), x.sum(axis=1)), ("n", "m")),
    "symbolic-matmul": (lambda x, y: x @ y, ("m", "k"), ("k", "n")),
    "symbolic-softmax": (nn.softmax, ("n", "m")),
    "symbolic-attention": (nn.attention, (2, "n", 16), (2, "n", 16), (2, "n", 16)),
    "symbolic-stencils": (repeated(clamped_blur, 2), ("n", "m")),
    "symbolic-convolution": (lambda x, w: nn.conv2d(x, w, padding=1), ("n", 4, 8, 8), (16, 4, 3, 3)),
}
