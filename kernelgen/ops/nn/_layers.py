"""Dense layers, embeddings and attention."""

from __future__ import annotations

import math
from typing import Any

from kernelgen import te
from kernelgen._language.tensor.gradients import held_constant
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall
from kernelgen.ops._elementwise import converted, elementwise
from kernelgen.ops._indexing import index_tensor
from kernelgen.ops._joining import repeat
from kernelgen.ops._products import Labelled, batch_labels, multiply_out
from kernelgen.ops._reductions import Reducing
from kernelgen.ops._shapes import reshaped
from kernelgen.ops._sizes import broadcast_read, is_known, shape_of


def along(call: OpCall, vector: Tensor, x: Tensor, axis: int, what: str) -> Tensor:
    """A vector, shaped to be broadcast along one axis of `x`."""
    d = call.axis(axis, x.ndim)
    if vector.ndim != 1:
        call.refuse(f"{what} must be a vector.")
    call.broadcast_to(shape_of(vector), shape_of(x)[d : d + 1], what)
    return reshaped(call, vector, [*shape_of(vector), *[1] * (x.ndim - 1 - d)])


def bias_add(x: object, bias: object, axis: int = 1) -> Tensor:
    """`x` plus a vector, which is broadcast along `axis`."""
    call = OpCall("bias_add")
    tensor = call.tensor(x)
    result: Tensor = elementwise(
        "bias_add", lambda a, b: a + b, tensor, along(call, call.tensor(bias), tensor, axis, "The bias")
    )
    return result


def dense(x: object, weight: object, bias: object = None, out_dtype: object = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of the shape (outputs, inputs)."""
    call = OpCall("dense")
    data, weights = call.tensor(x), call.tensor(weight)
    if not data.ndim or weights.ndim != 2:
        call.refuse("The input must have an axis of features, and the weight must be a matrix.")
    rows = batch_labels(data.ndim - 1)
    result = multiply_out(call, [Labelled(data, [*rows, "k"]), Labelled(weights, "jk")], [*rows, "j"], out_dtype)
    return result if bias is None else bias_add(result, converted(call.tensor(bias), types.type_of(result)), -1)


def embedding(indices: object, weight: object) -> Tensor:
    """The rows of `weight` that `indices` name. One outside the table is an error at the next synchronisation."""
    call = OpCall("embedding")
    chosen, table = index_tensor(call, indices), call.tensor(weight)
    if table.ndim != 2:
        call.refuse("The weight must be a matrix.")
    return call.compute([*shape_of(chosen), shape_of(table)[1]], lambda *i: table(chosen(*i[:-1]), i[-1]))


def _softmax(r: Reducing, dtype: object = None, allows_empty_rows: bool = False) -> Tensor:
    result = types.chosen(dtype, types.floating(r.dtype))
    inner, name = types.working(types.floating(r.dtype)), r.call.name
    top = held_constant(r.reduce(te.max, lambda *i: r.x(*i).astype(inner), f"{name}_max"))

    def shifted(*i: Any) -> Any:
        shift = r.at(top, i)
        return r.x(*i).astype(inner) - (te.max(shift, te.min_value(inner)) if allows_empty_rows else shift)

    if name == "log_softmax":
        # The greatest powers, which are 1, are counted apart, so that the others are not lost beside them.
        ones = r.reduce(te.sum, lambda *i: (shifted(*i) == 0).astype(inner), f"{name}_ones")
        rest = r.reduce(te.sum, lambda *i: te.exp(shifted(*i)) - (shifted(*i) == 0).astype(inner), f"{name}_sum")
        log = r.finish(lambda *i: te.log1p(ones(*i) - 1 + rest(*i)), f"{name}_log")
        return r.call.compute(r.shape, lambda *i: (shifted(*i) - r.at(log, i)).astype(result))
    powers = r.call.compute(r.shape, lambda *i: te.exp(shifted(*i)), f"{name}_exp")
    total = r.reduce(te.sum, powers, f"{name}_sum")
    divisor = total
    if allows_empty_rows:  # the greatest power is 1, so only the sum of a row that is all -inf is below that
        divisor = r.finish(lambda *i: te.if_then_else(total(*i) < 1, 1, total(*i)), f"{name}_divisor")
    return r.call.compute(r.shape, lambda *i: (powers(*i) / r.at(divisor, i)).astype(result))


def softmax(x: object, axis: Axes = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`. -inf gives 0, and a row of nothing else gives NaN."""
    return _softmax(Reducing("softmax", x, axis))


def log_softmax(x: object, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _softmax(Reducing("log_softmax", x, axis))


def _shared_heads(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values whose heads each serve several of the query's."""
    heads, wanted = (shape_of(t)[-3] if t.ndim > 2 else 1 for t in (x, query))
    is_grouped = is_known(heads, wanted) and 1 < heads < wanted and wanted % heads == 0
    return repeat(x, wanted // heads, -3) if is_grouped else x


def attention(
    q: object, k: object, v: object, mask: object = None, scale: Any = None, causal: bool | str = False
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v`, as PyTorch's `scaled_dot_product_attention`.

    A bool mask is true where a key takes part. `causal` leaves out the keys after each query's own position. With
    `causal="end"` the queries are the last positions, as when the keys are a longer cache. Keys and values may have
    fewer heads, each of which serves a group of the query's. `scale` is `1 / sqrt(features)` by default. A query with
    no key gives zeros.
    """
    call = OpCall("attention")
    query, key, value = map(call.tensor, (q, k, v))
    if min(query.ndim, key.ndim, value.ndim) < 2:
        call.refuse("Queries, keys and values must have the shape (..., positions, features).")
    is_at_end = isinstance(causal, str) and call.choice(causal, ("start", "end"), "causal") == "end"
    key, value = _shared_heads(key, query), _shared_heads(value, query)
    result = types.floating(types.common(*map(types.type_of, (query, key, value))))
    inner, features = types.working(result), shape_of(query)[-1]
    if scale is None:
        scale = 1 / math.sqrt(features or 1) if is_known(features) else te.rsqrt(te.max(features, 1).astype(inner))

    def term(x: Tensor, last: str) -> Labelled:
        return Labelled(x, [*batch_labels(x.ndim - 2), *last])

    def product(a: Labelled, b: Labelled, last: str, dtype: object, name: str) -> Tensor:
        kept = [*batch_labels(max(a.tensor.ndim, b.tensor.ndim) - 2), *last]
        return multiply_out(call, [a, b], kept, dtype, name)

    scores = product(term(query, "ik"), term(key, "jk"), "ij", inner, "attention_scores")
    shape, masking = shape_of(scores), None if mask is None else call.tensor(mask)
    if masking is not None:
        call.broadcast_to(shape_of(masking)[-2:], shape[-2:], "The mask")
        shape = call.broadcast(shape, shape_of(masking))

    def logit(*i: Any) -> Any:
        score = broadcast_read(scores, i) * types.cast(scale() if isinstance(scale, Tensor) else scale, inner)
        if masking is not None:
            entry = broadcast_read(masking, i)
            score = te.if_then_else(entry, score, -math.inf) if masking.dtype == "bool" else score + entry.astype(inner)
        is_seen = i[-1] - shape[-1] <= i[-2] - shape[-2] if is_at_end else i[-1] <= i[-2]
        return te.if_then_else(is_seen, score, -math.inf) if causal else score

    logits = call.compute(shape, logit, "attention_logits")
    weights = _softmax(Reducing("softmax", logits, -1), result, allows_empty_rows=masking is not None or is_at_end)
    return product(term(weights, "ij"), term(value, "jf"), "if", result, "attention")
