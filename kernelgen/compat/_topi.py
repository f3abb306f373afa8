"""`tvm.topi`: the operators of `kg.ops`, with the classic names, argument orders and result types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import kernelgen as kg
from kernelgen import ops, te
from kernelgen._language.tensor import context
from kernelgen._language.tensor.whole import Whole
from kernelgen.compat import _topi_nn
from kernelgen.compat._adapt import with_old_keywords
from kernelgen.graph._ir.classic_operators import new_axes, sliced
from kernelgen.ops._call import listed
from kernelgen.ops._elementwise import elementwise
from kernelgen.ops._sizes import tidy, unflatten
from kernelgen.target import Target

Names = dict[str, Any]

_UNCHANGED = """abs acos acosh add asin asinh atan atanh bitwise_and bitwise_not bitwise_or bitwise_xor broadcast_to
ceil concatenate cos cosh equal erf exp floor floor_divide full_like greater greater_equal isfinite isinf isnan
left_shift less less_equal log log10 log2 logical_and logical_not logical_or logical_xor maximum minimum multiply
negative not_equal power reinterpret repeat right_shift round rsqrt sigmoid sign sin sinh split sqrt squeeze stack
subtract tan tanh tensordot tile transpose trunc_divide where"""
# The modules that hold schedules, and the target that each means when none is current.
_TARGETS = {"generic": "llvm", "x86": "llvm", "arm_cpu": "llvm", "cuda": "cuda", "gpu": "cuda", "rocm": "rocm"}
_TARGETS |= dict.fromkeys(("mali", "bifrost", "adreno", "intel_graphics"), "opencl")


def _reduction(function: Callable[..., Any], keeps_type: bool = False) -> Callable[..., Any]:
    def reduce(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
        axes = None if axis is None else listed(axis) or None
        return function(data, axes, keepdims=keepdims, **({"dtype": data.dtype} if keeps_type else {}))

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def find(data: Any, axis: Any = None, keepdims: bool = False, select_last_index: bool = False) -> Any:
        return function(data, axis, keepdims=keepdims, last=select_last_index, dtype="int32")

    return find


def _running(function: Callable[..., Any]) -> Callable[..., Any]:
    def scan(data: Any, axis: Any = None, dtype: Any = None, exclusive: Any = None) -> Any:
        return function(data, axis, dtype or data.dtype, exclusive=bool(exclusive))

    return scan


def matmul(a: Any, b: Any, transp_a: bool = False, transp_b: bool = False) -> Any:
    return ops.matmul(a.mT if transp_a else a, b.mT if transp_b else b)


def expand_dims(a: Any, axis: int, num_newaxis: int = 1) -> Any:
    return ops.expand_dims(a, new_axes(axis, num_newaxis))


def take(a: Any, indices: Any, axis: Any = None, batch_dims: int = 0, mode: str = "clip") -> Any:
    if batch_dims:
        raise kg.DefinitionError("topi.take with batch_dims is not available. Use kg.ops.take_along_axis.")
    return ops.take(a, indices, axis, mode="raise" if mode == "fast" else mode)


def gather(data: Any, axis: int, indices: Any) -> Any:
    window = [slice(None) if d == axis % data.ndim else slice(size) for d, size in enumerate(indices.shape)]
    return ops.take_along_axis(data[tuple(window)], indices, axis)


def _reducing_by(word: str) -> str | None:
    return None if word == "update" else word


def argsort(data: Any, valid_count: Any = None, axis: int = -1, is_ascend: Any = 1, dtype: str = "float32") -> Any:
    if valid_count is not None:
        raise kg.DefinitionError("topi.argsort with valid_count is not available. See examples/segmented_argsort.py.")
    return ops.argsort(data, axis, descending=not is_ascend, dtype=dtype)


def topk(
    data: Any, k: int = 1, axis: int = -1, ret_type: str = "both", is_ascend: Any = False, dtype: str = "int64"
) -> Any:
    values, indices = ops.topk(
        data, data.shape[axis] if isinstance(k, int) and k < 1 else k, axis, not is_ascend, dtype=dtype
    )
    return {"values": values, "indices": indices}.get(ret_type, [values, indices])


def layout_transform(array: Any, src_layout: str, dst_layout: str) -> Any:
    return ops.einsum(f"{src_layout}->{dst_layout}", array)


def operators() -> Names:
    return {
        **{name: getattr(ops, name) for name in _UNCHANGED.split()},
        **{name: _reduction(getattr(ops, name)) for name in ("max", "min", "any", "all", "logsumexp")},
        **{name: _reduction(getattr(ops, name), keeps_type=True) for name in ("sum", "prod")},
        **{name: _position(getattr(ops, name)) for name in ("argmax", "argmin")},
        **{name: _running(getattr(ops, name)) for name in ("cumsum", "cumprod")},
        **{f"fast_{name}": getattr(ops, name) for name in ("erf", "exp", "tanh")},
        **{f.__name__: f for f in (argsort, expand_dims, gather, layout_transform, matmul, take, topk)},
        "adv_index": lambda data, indices: data[tuple(indices)],
        "arange": lambda start, stop=None, step=1, dtype="float32": ops.arange(start, stop, step, dtype),
        "cast": ops.astype,
        "clip": with_old_keywords(ops.clip, a_min="min", a_max="max"),
        "divide": lambda lhs, rhs: elementwise("divide", te.div, lhs, rhs),
        "einsum": ops.einsum,
        "elemwise_sum": lambda xs: functools.reduce(ops.add, xs),
        "flip": lambda a, axis=0: ops.flip(a, axis),
        "floor_mod": ops.remainder,
        "full": lambda shape, dtype, fill_value: ops.full(shape, fill_value, dtype),
        "gather_nd": lambda a, indices: a[ops.unstack(indices)],
        "identity": ops.copy,
        "meshgrid": lambda a_tuple, indexing: list(ops.meshgrid(*a_tuple, indexing=indexing)),
        "mod": ops.fmod,
        "one_hot": lambda indices, on_value, off_value, depth, axis, dtype: ops.one_hot(
            indices, depth, axis, dtype, on_value, off_value
        ),
        "reshape": with_old_keywords(ops.reshape, newshape="shape"),
        "scatter_add": ops.scatter_add,
        "scatter_elements": lambda data, indices, updates, axis=0, reduction="update": ops.scatter(
            data, indices, updates, axis, _reducing_by(reduction)
        ),
        "scatter_nd": lambda data, indices, updates, mode: ops.scatter(
            data, ops.unstack(indices), updates, 0, _reducing_by(mode)
        ),
        "sort": lambda data, axis=-1, is_ascend=1: ops.sort(data, axis, descending=not is_ascend),
        "strided_slice": sliced,
        "trilu": lambda data, k, upper: (ops.triu if upper else ops.tril)(data, k),
        "trunc_mod": ops.fmod,
    }


def get_const_tuple(in_tuple: Any) -> tuple[Any, ...]:
    """Symbolic sizes stay as they are."""
    return tuple(map(tidy, in_tuple))


def traverse_inline(s: Any, final_op: Any, callback: Callable[[Any], None]) -> None:
    """Inlines what is no reduction and no output, going back from `final_op`, and calls `callback` on each op met."""
    visited = set()

    def visit(op: Any) -> None:
        if op in visited:
            return
        visited.add(op)
        if isinstance(op, te.ComputeOp) and not op.reduce_axis:
            if op not in s.outputs:
                s[op].compute_inline()
            for tensor in op.input_tensors:
                if isinstance(tensor.op, te.ComputeOp):
                    visit(tensor.op)
        callback(op)

    visit(final_op)


_UTILS: Names = {
    "equal_const_int": lambda expr, value: isinstance(known := tidy(expr), int) and known == value,
    "get_const_float": float,
    "get_const_int": int,
    "get_const_tuple": get_const_tuple,
    "get_float_tuple": lambda in_tuple: tuple(map(float, in_tuple)),
    "prod": math.prod,
    "simplify": tidy,
    "traverse_inline": traverse_inline,
    "unravel_index": unflatten,
}


def _schedules(default: str) -> Callable[[str], Any]:
    """What a module gives for a name that it lacks: every `schedule_*` is the automatic schedule."""

    def schedule(outs: Any, *unused: Any) -> Any:
        return kg.auto_schedule([outs] if isinstance(outs, Whole) else list(outs), Target.current() or default)

    return lambda name: schedule if name.startswith("schedule_") else None


def _with_classic_types(functions: Names) -> Names:
    return {name: context.changed(is_classic=True)(function) for name, function in functions.items()}


def namespaces() -> dict[str, Names]:
    tensors, nn = _with_classic_types(operators()), _with_classic_types(_topi_nn.operators())
    modules = {
        "": tensors,
        ".nn": nn,
        ".image": _topi_nn.IMAGE,
        ".testing": _topi_nn.references(),
        **dict.fromkeys((".broadcast", ".math", ".reduction", ".tensor", ".transform"), tensors),
        **dict.fromkeys((".util", ".utils"), _UTILS),
        **dict.fromkeys((".nn.util", ".nn.utils"), nn),
        **{f".{name}": tensors | nn | {"_fallback": _schedules(kind)} for name, kind in _TARGETS.items()},
    }
    # Before 0.7 it was a package of its own.
    return {root + name: names for root in ("tvm.topi", "topi") for name, names in modules.items()}
