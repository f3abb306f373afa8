"""Matrix products and Einstein sums. Each product of two tensors is one `te.sum`."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen import te
from kernelgen._core.dtype import DType
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.whole import UsuallyTensor
from kernelgen._language.tensor.wording import counted
from kernelgen.ops import _math, _reductions
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._elementwise import converted
from kernelgen.ops._joining import stack
from kernelgen.ops._shapes import diagonal, expand_dims, moveaxis, ravel
from kernelgen.ops._sizes import Size, is_known, same, shape_of

# What a symbolic size is taken to be, to choose an order of products.
_TYPICAL_SIZE = 256
# Of a complex product, for it to be worth taking its operands apart.
_LEAST_SIDE = 32


def sum_of_products(factors: Sequence[Any], axes: Sequence[Any], dtype: DType, where: Any = None) -> Any:
    """The body of a contraction, in `dtype`. Sums of bools are `or`, as in NumPy."""
    term = math.prod((factor.astype(dtype) for factor in factors[1:]), start=factors[0].astype(dtype))
    if not axes:
        return term if where is None else te.if_then_else(where, term, te.const(0, dtype))
    return (te.max if dtype.is_bool else te.sum)(term, axis=list(axes), where=where)


def product_types(operands: Sequence[Tensor], out_dtype: object) -> tuple[DType, DType]:
    """The type of a contraction's stage and that of its result. A narrow result does not narrow the operands."""
    natural = types.common(*map(types.type_of, operands))
    result = types.chosen(out_dtype, natural)
    return (types.common(natural, result) if natural.is_inexact else result), result


class Labelled(NamedTuple):
    tensor: Tensor
    # One for each axis.
    labels: Sequence[Hashable]


def label_sizes(call: OpCall, terms: Sequence[Labelled], strict: Sequence[Hashable] = ()) -> dict[Hashable, Size]:
    """The size of each label. An axis of size 1 is broadcast, unless its label is `strict`."""
    sizes: dict[Hashable, Size] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, shape_of(tensor), strict=True):
            if label in strict:
                sizes[label] = call.agree(sizes.get(label, size), size, "The sizes that are summed over")
            else:
                (sizes[label],) = call.broadcast([sizes.get(label, 1)], [size])
    return sizes


def contract(
    call: OpCall,
    terms: Sequence[Labelled],
    kept: Sequence[Hashable],
    sizes: Mapping[Hashable, Size],
    dtype: DType,
    name: str = "",
) -> Tensor:
    """The product of the terms, summed over every label that is not kept."""
    if dtype.is_complex and _is_large_matmul(terms, kept, sizes):
        return _in_parts(call, terms, kept, sizes, dtype, name)

    def element(*i: Any) -> Any:
        summed = [label for label in dict.fromkeys(l for term in terms for l in term.labels) if label not in kept]
        axes = [te.reduce_axis((0, sizes[label]), label if isinstance(label, str) else "k") for label in summed]
        at = dict(zip([*kept, *summed], [*i, *axes], strict=True))

        def read(tensor: Tensor, labels: Sequence[Hashable]) -> Any:
            own = zip(labels, shape_of(tensor), strict=True)
            return tensor(*(at[l] if not same(size, 1) or same(sizes[l], 1) else 0 for l, size in own))

        return sum_of_products([read(*term) for term in terms], axes, dtype)

    return call.compute([sizes[label] for label in kept], element, name)


def _volume(labels: Iterable[Hashable], sizes: Mapping[Hashable, Size]) -> int:
    return math.prod(sizes[label] if is_known(sizes[label]) else _TYPICAL_SIZE for label in set(labels))


def _is_large_matmul(terms: Sequence[Labelled], kept: Sequence[Hashable], sizes: Mapping[Hashable, Size]) -> bool:
    left, right = (set(term.labels) for term in (terms[0], terms[-1]))
    spans = left - right, right - left, (left & right).difference(kept)
    return min(_volume(span, sizes) for span in spans) >= _LEAST_SIDE


def _in_parts(
    call: OpCall,
    terms: Sequence[Labelled],
    kept: Sequence[Hashable],
    sizes: Mapping[Hashable, Size],
    dtype: DType,
    name: str,
) -> Tensor:
    """A complex product as one real one, which the rules make fast. `c + di` is the matrix `[[c, -d], [d, c]]`."""

    def split(term: Labelled, *labels: str) -> Labelled:
        def element(*i: Any) -> Any:
            z = term.tensor(*i[len(labels) :])
            if labels[1:]:
                return te.if_then_else(i[0] == i[1], z.real, te.if_then_else(i[0] == 0, -z.imag, z.imag))
            return te.if_then_else(i[0] == 0, z.real, z.imag)

        shape = [*[2] * len(labels), *shape_of(term.tensor)]
        return Labelled(call.compute(shape, element, f"{term.tensor.name}_parts"), [*labels, *term.labels])

    are_complex = [types.type_of(term.tensor).is_complex for term in terms]
    if all(are_complex):
        terms = [split(terms[0], "side"), split(terms[1], "part", "side")]
    else:
        terms = [
            split(term, "part") if is_complex else term for term, is_complex in zip(terms, are_complex, strict=True)
        ]
    parts = contract(call, terms, ["part", *kept], {**sizes, "part": 2, "side": 2}, dtype.part, f"{call.name}_parts")
    return call.compute(shape_of(parts)[1:], lambda *i: te.complex(parts(0, *i), parts(1, *i)), name)


def multiply_out(
    call: OpCall, terms: Sequence[Labelled], kept: Sequence[Hashable], out_dtype: object, name: str = ""
) -> Tensor:
    """A contraction whose summed axes must agree exactly."""
    sizes = label_sizes(call, terms, [label for term in terms for label in term.labels if label not in kept])
    inner, result = product_types([term.tensor for term in terms], out_dtype)
    return converted(contract(call, terms, kept, sizes, inner, name), result)


def batch_labels(rank: int) -> list[Hashable]:
    """Labels for axes that are aligned from the right."""
    return list(range(-rank, 0))


def matmul(a: object, b: object, *, out_dtype: object = None) -> Tensor:
    """`a @ b`, with vectors and broadcast batches as in NumPy. `out_dtype` is the type of the sums."""
    call = OpCall("matmul")
    left, right = call.tensor(a), call.tensor(b)
    if not left.ndim or not right.ndim:
        call.refuse("A scalar has no matrix product.", "Use * instead.")
    rows, columns = ["i"][: left.ndim - 1], ["j"][: right.ndim - 1]
    terms = [
        Labelled(left, [*batch_labels(left.ndim - 2), *rows, "k"]),
        Labelled(right, [*batch_labels(right.ndim - 2), "k", *columns]),
    ]
    return multiply_out(call, terms, [*batch_labels(max(left.ndim, right.ndim) - 2), *rows, *columns], out_dtype)


def tensordot(a: object, b: object, axes: Any = 2, *, out_dtype: object = None) -> Tensor:
    """The sum of products over the last `axes` of `a` and the first of `b`, or over two lists of axes."""
    call = OpCall("tensordot")
    left, right = call.tensor(a), call.tensor(b)
    if len(listed(axes)) == 1:
        count = call.integer(axes, "The number of axes", 0)
        axes = range(-count, 0), range(count)
    first, second = call.axes(axes[0], left.ndim), call.axes(axes[1], right.ndim)
    if len(first) != len(second):
        call.refuse(f"{counted(len(first), 'axis')} cannot be paired with {len(second)}.")
    labels = [first[second.index(d)] if d in second else left.ndim + d for d in range(right.ndim)]
    kept = [label for label in [*range(left.ndim), *labels] if label not in first]
    return multiply_out(call, [Labelled(left, range(left.ndim)), Labelled(right, labels)], kept, out_dtype)


def dot(a: object, b: object) -> UsuallyTensor:
    """The sum of products over the last axis of `a` and the last but one of `b`, or its only one."""
    ranks = [OpCall("dot").tensor(x).ndim for x in (a, b)]
    return tensordot(a, b, (-1, max(ranks[1] - 2, 0))) if all(ranks) else _math.multiply(a, b)


def outer(a: object, b: object) -> Tensor:
    """The product of each element of `a` with each of `b`, as a matrix."""
    return tensordot(ravel(a), ravel(b), 0)


def kron(a: object, b: object) -> UsuallyTensor:
    """A block for each element of `a`, which is that element times `b`."""
    call = OpCall("kron")
    rank = max(call.tensor(x).ndim for x in (a, b))
    left, right = (expand_dims(x, range(rank - x.ndim)) for x in map(call.tensor, (a, b)))
    blocks = expand_dims(left, range(1, 2 * rank, 2)) * expand_dims(right, range(0, 2 * rank, 2))
    return blocks.reshape([m * n for m, n in zip(shape_of(left), shape_of(right), strict=True)])


def cross(a: object, b: object, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross product of vectors of 3 elements, or its one component for vectors of 2. `axis` sets all three."""
    call = OpCall("cross")
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = moveaxis(call.tensor(a), axisa, -1), moveaxis(call.tensor(b), axisb, -1)
    if u.shape[-1] != v.shape[-1] or u.shape[-1] not in (2, 3):
        call.refuse("The vectors must both have 3 elements, or both 2.")
    planes = [(0, 1)] if u.shape[-1] == 2 else [(1, 2), (2, 0), (0, 1)]
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in planes]
    return stack(parts, axisc) if parts[1:] else call.tensor(parts[0])


def trace(x: object, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a `diagonal`."""
    return _reductions.sum(diagonal(x, offset, axis1, axis2), -1)


def _labels(call: OpCall, text: str, rank: int | None, batch: int = 0) -> list[Hashable]:
    """The labels of one operand, or of the result, whose ellipsis stands for `batch` axes."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        call.refuse(f"{text!r} must be letters, with at most one ellipsis.")
    before, ellipsis, after = text.partition("...")
    if rank is not None:
        batch = rank - len(before) - len(after)
    if batch < 0 or (batch and not ellipsis):
        call.refuse(
            f"{text!r} does not name {counted(rank, 'axis')}." if rank is not None else "The result needs an ellipsis."
        )
    return [*before, *batch_labels(batch), *after]


def _parse(call: OpCall, subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[Labelled], list[Hashable]]:
    inputs, arrow, output = "".join(subscripts.split()).partition("->")
    texts = inputs.split(",")
    if len(texts) != len(tensors):
        call.refuse(f"{subscripts!r} describes {counted(len(texts), 'operand')}, but there are {len(tensors)}.")
    terms = [Labelled(x, _labels(call, text, x.ndim)) for x, text in zip(tensors, texts, strict=True)]
    uses = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    kept = _labels(call, output, None, sum(isinstance(label, int) for label in uses))
    if len(set(kept)) < len(kept) or not uses.keys() >= set(kept):
        call.refuse(f"Each letter of the result {output!r} must be there once, and belong to an operand.")
    for tensor, labels in terms:
        label_sizes(call, [Labelled(tensor, labels)], labels)  # a diagonal is square
    return terms, kept


def einsum(subscripts: str, *operands: object, out_dtype: object = None, optimize: object = True) -> Tensor:
    """The Einstein sum, as in NumPy. Operands are always multiplied two at a time, the cheapest pair first."""
    call = OpCall("einsum")
    if not isinstance(subscripts, str):
        call.refuse('The first argument must be a string such as "ij,jk->ik".')
    terms, kept = _parse(call, subscripts, [call.tensor(x) for x in operands])
    call.gives_a_view = len(terms) == 1 and set(terms[0].labels) == set(kept)
    sizes = label_sizes(call, terms)
    inner, result = product_types([term.tensor for term in terms], out_dtype)

    volume = functools.partial(_volume, sizes=sizes)

    def surviving(group: Sequence[int]) -> list[Hashable]:
        needed = {*kept, *(label for k, term in enumerate(terms) if k not in group for label in term.labels)}
        return [label for label in dict.fromkeys(l for k in group for l in terms[k].labels) if label in needed]

    def merge(group: Sequence[int]) -> None:
        labels = surviving(group)
        partial = contract(call, [terms[k] for k in group], labels, sizes, types.working(inner), "einsum_part")
        terms[:] = [
            Labelled(partial, labels) if k == group[0] else t for k, t in enumerate(terms) if k not in group[1:]
        ]

    for k in range(len(terms) if len(terms) > 1 else 0):
        if set(surviving([k])) != set(terms[k].labels):
            merge([k])
    while len(terms) > 2:
        pairs = itertools.combinations(range(len(terms)), 2)
        merge(min(pairs, key=lambda p: volume([*terms[p[0]].labels, *terms[p[1]].labels]) + volume(surviving(p))))
    inner = types.common(inner, *(types.type_of(term.tensor) for term in terms)) if inner.is_inexact else inner
    return converted(contract(call, terms, kept, sizes, inner), result)
