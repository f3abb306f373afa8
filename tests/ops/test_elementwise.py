import math

import numpy as np

from kernelgen import ops
from tests.ops.checking import Batch, integers, like_numpy, normal

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 1e-6, -1e-6, 3.5, 27, np.inf, -np.inf, np.nan])
UNARY = """abs negative sign signbit square reciprocal floor ceil trunc rint round isnan isinf isfinite sqrt cbrt exp
exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh deg2rad rad2deg
logical_not nan_to_num"""
BINARY = """divide floor_divide remainder fmod power maximum minimum fmax fmin equal not_equal less greater_equal
logical_and logical_or logical_xor arctan2 hypot copysign nextafter logaddexp isclose"""


def test_each_function_at_special_values():
    with Batch(x=SPECIAL, y=SPECIAL[:, None].copy()) as batch:
        batch.like_numpy(";".join(f"xp.{name}(x)" for name in UNARY.split()))
        batch.like_numpy(";".join(f"xp.{name}(x, y)" for name in BINARY.split()))
        batch.like_numpy("x ** 3; x ** -1; x ** -2; x ** 4; x ** 0.5; x ** 1.5; 2 ** x; xp.round(x, 1)")
        batch.like_numpy("xp.expm1(x[6:8]); xp.rsqrt(x) -> 1 / np.sqrt(x); xp.sigmoid(x) -> 1 / (1 + np.exp(-x))")
        batch.expect("erf", ops.erf(batch.tensor(SPECIAL)), np.float32([*map(math.erf, SPECIAL)]))


def test_operators_broadcast_and_take_scalars():
    like_numpy(
        """
        a + v; v - c; a * c / v; 2 - a; 1 / a; a // 0.3; 5 % a; -a; +a; abs(a); a + s; s * 2; s / s; s > 0
        a < v; 0 >= a; a == a[0]; a != v; (a > 0) & (v < 0) | ~(c > 0) ^ True; (a == 0) + 1
        np.float32(2) * a; a * np.float32(2); np.int8(3) < a; a * a.shape[0]; a / a.size; a[0] + a[-1]; a[1, 2] * a
        a * np.arange(4, dtype="float32"); np.arange(4, dtype="float32") - a
        a + [1, 2, 3, 4]; a * [0.1]; xp.where(a > 0, 0.1, 0.7); a * np.float64(2)
        xp.where(a > 0, a, v); xp.where(c, 1.5, a); xp.clip(a, -0.5, v); a.clip(None, 0); a.clip(max=c); e + v[:1]
        """,
        a=normal(3, 4),
        v=normal(4),
        c=normal(3, 1),
        s=normal(),
        e=normal(2, 0),
    )


def test_result_types():
    like_numpy(
        """
        i / 3; i / i; 7 / u; u / 255; m / m; i // 2; i % -3; i ** 2; 2 ** (i & 7); i << 2; 255 >> u; ~i; i ^ 5; u + 200
        u + i; b + u; b * b; u > 300; -1 < u; u == -1; u != 256; u.clip(-5, 300); u * u.shape[0]; m + m; m * u
        i * 0.5; u / 255.0; i + h; u + h; u + np.int64(10); m * 0.5; m + 1; m << m; u > 0.1; u < 100.00000001
        h * 0.1; h + 1; h * np.float32(3); h * h.shape[0] ** -0.5; d * 0.1; d + h; xp.exp(h); xp.exp(i); xp.sqrt(d)
        xp.sqrt(u); xp.sign(b); xp.sign(u); xp.round(i * 7, -1); xp.bitwise_count(b)
        i.astype("uint8"); (d * 9).astype(np.int16); h.astype(bool); m.astype("float16"); xp.ldexp(d, i); xp.fmod(i, 4)
        xp.trunc_divide(i, 4) -> np.int32(i / 4); xp.reinterpret(h, "uint16") -> h.view("uint16")
        """,
        i=integers(6),
        u=integers(6, low=0, high=256, dtype="uint8"),
        b=integers(6, low=-128, high=128, dtype="int8"),
        m=normal(6) > 0,
        h=normal(6, dtype="float16"),
        d=normal(6, dtype="float64"),
    )


def test_numpy_functions_take_tensors():
    like_numpy(
        """
        np.exp(a); np.add(a, 1); np.maximum(0, a); np.sum(a, axis=0); np.mean(a, 1, keepdims=True); np.amax(a)
        np.where(a > 0, a, 0); np.concatenate([a, a], 1); np.clip(a, a_min=0, a_max=1); np.dot(a, a.T); np.add.reduce(a)
        np.transpose(a); np.reshape(a, (-1,)); np.linalg.norm(a, axis=1); np.linalg.norm(a); np.einsum("ij,kj", a, a)
        np.zeros_like(a) + np.shape(a)[1]; np.matmul(a, a[0]); np.eye(3, dtype="float32") @ a; np.abs(a[1])
        a / float(np.sqrt(a.shape[1])); np.float32(1) - np.exp(a[0, 0]) * a
        """,
        a=normal(3, 4),
    )
