"""Linear algebra, as in `numpy.linalg`. The last two axes are the matrices, and any others a batch.

A matrix that has no solution or factor is an error at the next synchronisation, which is also NumPy's `LinAlgError`.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from kernelgen import te
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _creation, _joining, _math, _products, _reductions, _shapes
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted, copy, where
from kernelgen.ops._elimination import eliminated
from kernelgen.ops._sizes import is_known, shape_of

__all__ = ["cholesky", "det", "inv", "matrix_power", "slogdet", "solve"]

# A longer product of pivots may overflow on its way to a determinant that does not.
_MOST_FACTORS = 8


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _square(call: OpCall, a: object) -> Tensor:
    matrices = call.tensor(a)
    if matrices.ndim < 2:
        call.refuse("A matrix has two dimensions, and a batch of them more.")
    call.require(shape_of(matrices)[-2], "eq", shape_of(matrices)[-1], "The matrix is {0} by {1}, and must be square.")
    return call.unchanged(matrices)


def _inexact(call: OpCall, x: Tensor) -> Tensor:
    if types.type_of(x).is_small_float:
        call.refuse(f"There is no linear algebra in {x.dtype}.", 'Convert with .astype("float32").')
    return converted(x, types.quotient(types.type_of(x)))


def _solved(call: OpCall, matrices: Tensor, sides: Tensor) -> Tensor:
    call.agree(shape_of(matrices)[-1], shape_of(sides)[-2], "The rows of the matrix and of the right-hand side")
    batch = call.broadcast(shape_of(matrices)[:-2], shape_of(sides)[:-2])
    parts = [_shapes.broadcast_to(_inexact(call, x), (*batch, *shape_of(x)[-2:])) for x in (matrices, sides)]
    return eliminated(call, _joining.concatenate(parts, -1), "solutions")


def solve(a: object, b: object) -> Tensor:
    """The `x` for which `a @ x` is `b`, by elimination with partial pivoting. `b` is a vector, or matrices."""
    call = OpCall("solve")
    matrices, sides = _square(call, a), call.tensor(b)
    if not sides.ndim:
        call.refuse("The right-hand side must be a vector or a matrix.")
    if sides.ndim > 1:
        return _solved(call, matrices, sides)
    return _shapes.squeeze(_solved(call, matrices, _shapes.expand_dims(sides, -1)), -1)


def inv(a: object) -> Tensor:
    """The inverse of each matrix."""
    call = OpCall("inv")
    matrices = _square(call, a)
    return _solved(call, matrices, _creation.eye(shape_of(matrices)[-1], dtype=matrices.dtype))


def _pivots(call: OpCall, a: object) -> Tensor:
    return eliminated(call, _inexact(call, _square(call, a)), "pivots")


def det(a: object) -> Tensor:
    """The determinant of each matrix."""
    call = OpCall("det")
    if is_known(n := shape_of(_square(call, a))[-1]) and n <= _MOST_FACTORS:
        return _reductions.prod(_pivots(call, a), (-2, -1))
    sign, size = slogdet(a)
    determinant: Tensor = sign * _math.exp(size)
    return determinant


def slogdet(a: object) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its magnitude, which does not overflow."""
    pivots = _pivots(OpCall("slogdet"), a)
    return SlogdetResult(_math.sign(pivots).prod((-2, -1)), _math.log(abs(pivots)).sum((-2, -1)))


def cholesky(a: object, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ L.conj().T` is `a`, or else its adjoint. Only that triangle is read."""
    call = OpCall("cholesky")
    given = _inexact(call, _square(call, a))
    given = given if upper else given.mT.conj()
    whole = where(_creation.tril(_creation.ones(shape_of(given)[-2:], "bool"), -1), given.mT.conj(), given)
    rows = eliminated(call, whole, "triangle")

    def element(*indices: Any) -> Any:
        *batch, i, j = indices if upper else (*indices[:-2], indices[-1], indices[-2])
        root, entry = te.sqrt(rows(*batch, i, i).real), rows(*batch, i, j)
        return te.if_then_else(j > i, (entry if upper else entry.conj()) / root, te.if_then_else(j == i, root, 0))

    return call.compute(shape_of(rows), element)


def matrix_power(a: object, n: int) -> Tensor:
    """Each matrix multiplied by itself `n` times, by squaring. A negative power is one of the inverse."""
    call = OpCall("matrix_power")
    matrices, count = _square(call, a), call.integer(n, "The power")
    if not count:
        identity = _creation.eye(shape_of(matrices)[-1], dtype=matrices.dtype)
        return copy(_shapes.broadcast_to(identity, shape_of(matrices)))
    squares = [inv(matrices) if count < 0 else copy(matrices)]
    while len(squares) < count.bit_length():
        squares.append(_products.matmul(squares[-1], squares[-1]))
    return functools.reduce(_products.matmul, [x for bit, x in enumerate(squares) if abs(count) >> bit & 1])


def __dir__() -> list[str]:
    return __all__
