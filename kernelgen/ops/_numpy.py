"""What NumPy's own functions do when they are given a tensor: the operator of the same name."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._core import hooks
from kernelgen._core.dtype import FLOAT16
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, constant_of
from kernelgen._language.tensor.memory import lies_in_rows, now, set_order
from kernelgen._language.tensor.scalars import HostScalar, WeakElement, example_of
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of, unshared, view_in
from kernelgen._language.tensor.whole import Whole, constant_array, held_type
from kernelgen.ops import _numpy_formulas as formulas
from kernelgen.ops import fft, linalg
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, elementwise, is_scalar
from kernelgen.ops._in_place import WRITERS
from kernelgen.ops._masked_reductions import over_mask
from kernelgen.ops._masks import Masked
from kernelgen.ops._rebinding import updated_array
from kernelgen.ops._sizes import shape_of
from kernelgen.ops._updates import at, store

# Where NumPy's name is not ours, by module.
_NAMES = {
    "numpy": {
        "amax": "max",
        "amin": "min",
        "around": "round",
        "degrees": "rad2deg",
        "empty_like": "zeros_like",
        "expit": "sigmoid",
        "fix": "trunc",
        "radians": "deg2rad",
    },
    "numpy.linalg": {name: name for name in ("matmul", "matrix_transpose", "vecdot", "cross", "tensordot", "multi_dot")}
    | {name: f"linalg.{name}" for name in linalg.__all__},
    "numpy.fft": {name: f"fft.{name}" for name in fft.__all__},
    "numpy.lib.stride_tricks": {"sliding_window_view": "sliding_window_view"},
}
_KEYWORDS = {"a_min": "min", "a_max": "max", "newshape": "shape", "correction": "ddof"}
_DEFAULTS = {"out": None, "device": None, "where": True, "casting": "same_kind", "subok": True, "sorter": None}
# The order of a new array's memory shows only in whether a reshape is a view.
_ANY_ORDER = ("copy", "zeros_like", "ones_like", "full_like")
# A NumPy scalar on the left of an operator arrives as one of these.
_REFLECTED = {
    **{"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "floor_divide": "rfloordiv"},
    **{"remainder": "rmod", "power": "rpow", "left_shift": "rlshift", "right_shift": "rrshift"},
    **{"bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor", "equal": "eq", "not_equal": "ne"},
    **{"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"},
}
_PROPERTIES = ("shape", "ndim", "size")
_OF_TYPES = ("result_type", "can_cast", "common_type", "iscomplexobj", "isrealobj")
# The position of `dtype` among the arguments.
_DEFAULT_TYPES = {"zeros": 1, "ones": 1, "full": 2, "eye": 3, "arange": 3}
# How many of the first arguments become arrays, so that a Python number has a type of its own.
_TAKE_ARRAYS = {"clip": 1, "dot": 2}
# Even of no dimensions, where others give a scalar.
_GIVE_AN_ARRAY = ("where", "select", "tensordot", "broadcast_to", "empty_like", *_ANY_ORDER)
# All others give memory of their own, even where the operator needs no stage or is made of views.
_GIVE_A_VIEW = {"reshape", "ravel", "transpose", "matrix_transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze"}
_GIVE_A_VIEW |= {"flip", "fliplr", "flipud", "rot90", "atleast_1d", "atleast_2d", "atleast_3d", "diag", "diagonal"}
_GIVE_A_VIEW |= {"broadcast_to", "sliding_window_view", "asarray", "astype", "real", "imag", "einsum", "diff"}
# `np.resize` repeats elements, where ours interpolates.
_DIFFERENT = ("resize",)
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_BY_METHOD = {
    "reduce": _REDUCTIONS,
    "accumulate": {"add": "cumsum", "multiply": "cumprod", "maximum": "cummax", "minimum": "cummin"},
}


def _changes_nothing(name: str, key: str, value: object) -> bool:
    if key == "order":
        return value is None or name in _ANY_ORDER or (isinstance(value, str) and value == "C")
    return key in _DEFAULTS and (value is _DEFAULTS[key] or (isinstance(value, str) and value == _DEFAULTS[key]))


def _counterpart(call: OpCall, name: str | None, options: Mapping[str, Any]) -> Any:
    ops = hooks.operators()
    if name in formulas.WITH_OPTIONS and not formulas.WITH_OPTIONS[name][0].isdisjoint(options):
        return formulas.WITH_OPTIONS[name][1]
    if name in WRITERS:
        return WRITERS[name]
    if name in formulas.FUNCTIONS:
        return formulas.FUNCTIONS[name]
    if str(name).partition(".")[0] not in ops.__all__ or name in _DIFFERENT:
        call.refuse("This NumPy function has no counterpart for tensors.", "Write it with kg.ops or te.compute.")
    return operator.attrgetter(str(name))(ops)


def _by_keyword(name: str, ours: Any, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """NumPy takes by position what we take by keyword, or not at all."""
    kinds = [parameter.kind for parameter in inspect.signature(ours).parameters.values()]
    count = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if len(args) > count and inspect.Parameter.VAR_POSITIONAL not in kinds:
        with contextlib.suppress(AttributeError, ValueError):  # NumPy has no such function, or no signature for it
            names = list(inspect.signature(getattr(np, name)).parameters)
            return args[:count], dict(zip(names[count : len(args)], args[count:], strict=True))
    return args, {}


def _apply(call: OpCall, name: str | None, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    args, named = _by_keyword(name := name or "", _counterpart(call, name, {}), args)
    given, began = (named | dict(options)).items(), now()
    args = [_as_positions(x) if k else x for k, x in enumerate(args)]
    options = {_KEYWORDS.get(key, key): value for key, value in given if not _changes_nothing(name, key, value)}
    if "out" in options:
        return _stored(call, name, args, options)
    if "dtype" in options and isinstance(getattr(np, name, None), np.ufunc):
        return _computed_in(call, options.pop("dtype"), name, args, options)
    if args and isinstance(args[0], Masked) and (found := over_mask(call, name, args, options)) is not None:
        return found
    function = _counterpart(call, "nonzero" if name == "where" and len(args) == 1 else name, options)
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError as error:
        parameters = ", ".join(inspect.signature(function).parameters)
        call.refuse(f"On tensors this is {name}({parameters}): {error}.", "Write it with those parameters alone.")
    try:
        result = function(*args, **options)
    except formulas.UnsupportedError as error:
        call.refuse(str(error))
    if not (isinstance(result, Tensor) and context.stands_for_arrays()):
        return result
    if name in _ANY_ORDER:
        order = dict(given).get("order") or "K"
        set_order(buffer_of(result), order == "C" or (order != "F" and lies_in_rows(buffer_of(asarray(args[0])))))
    is_shared = view_in(result) or memory_of(result).born < began
    return unshared(result) if is_shared and name not in _GIVE_A_VIEW else result


def _as_positions(value: Any) -> Any:
    """Integers that are known may be widths, counts or axes."""
    return constant_array(value) if isinstance(value, Whole) and not held_type(value).is_float else value


def _stored(call: OpCall, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """For `out=`. An element-wise function is broadcast to that array, and its `where=` says what is written."""
    out, casting = options.pop("out"), options.pop("casting", "same_kind")
    out = out[0] if isinstance(out, tuple) else out
    ufunc = getattr(np, name, None)
    is_elementwise = name == "clip" or (isinstance(ufunc, np.ufunc) and not ufunc.signature)
    where = options.pop("where", True) if is_elementwise else True
    result = _apply(call, name, args, options)
    if not is_elementwise and isinstance(out, Whole):
        batches = max(out.ndim - np.ndim(result), 0) if name == "matmul" else 0  # which NumPy broadcasts to
        if np.ndim(result) != out.ndim - batches:
            call.refuse(f"The result has the shape {np.shape(result)}, but out= has {out.shape}.")
        for size, wanted in zip(shape_of(asarray(result)), shape_of(asarray(out))[batches:], strict=True):
            call.agree(size, wanted, "The sizes of the result and of out=")
    return store(call, out, result, where, casting)


def _computed_in(call: OpCall, dtype: Any, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if dtype is None:
        return _apply(call, name, args, options)
    wanted, args = np.dtype(dtype), [x if is_scalar(x) else call.tensor(x) for x in args]
    if all(np.can_cast(np.result_type(_sample(x), wanted), wanted, "same_kind") for x in args):
        result = _apply(call, name, [asarray(x, wanted) for x in args], options)
        if result.dtype == wanted:
            return result
    call.refuse(f"This cannot be computed in {wanted}.", "Use .astype on the operands or on the result.")


def numpy_method(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    defaults = {"order": "C"} if name == "copy" and len(args) == 1 else {}
    return _apply(OpCall(name), name, args, {**defaults, **options})


def numpy_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any], references: int = 0
) -> Any:
    """`references` is the count of the first array of `out=`."""
    name, first, last = ufunc.__name__, inputs[0], inputs[-1]
    if list(options) in (["out"], ["out", "axes"]) and options["out"][0] is first and isinstance(first, np.ndarray):
        return updated_array(first, references, lambda: numpy_ufunc(ufunc, method, inputs, {}))
    if method == "at":
        return at(ufunc, *inputs)
    is_reflected = name in _REFLECTED and method == "__call__" and not options and promote.number(first) is not None
    if is_reflected and not isinstance(last, HostScalar):
        return getattr(last, f"__{_REFLECTED[name]}__")(first)
    known = [constant_of(x) if isinstance(x, PrimExpr) else None if isinstance(x, ExprLike) else x for x in inputs]
    if all(value is not None for value in known) and not options:
        return getattr(ufunc, method)(*known)  # as in np.sqrt(x.shape[0])
    if method == "__call__" and name == "fabs" and not options:
        return elementwise(name, te.abs, first)
    if method == "outer" and len(inputs) == 2:
        a, b = map(asarray, inputs)
        return numpy_ufunc(ufunc, "__call__", (a[(..., *[None] * b.ndim)], b), options)
    if method == "__call__":
        return _apply(OpCall(f"np.{name}"), _NAMES["numpy"].get(name, name), inputs, options)
    return _apply(OpCall(f"np.{name}.{method}"), _BY_METHOD.get(method, {}).get(name), inputs, {"axis": 0, **options})


def numpy_function(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name, module = function.__name__, function.__module__
    if name in _PROPERTIES and len(args) == 1 and not options:
        return getattr(args[0] if isinstance(args[0], Whole) else np.empty(()), name)
    if name == "size":
        return _size(*args, **options)
    if name in _OF_TYPES:
        return function(*map(_sample, args), **options)
    call = OpCall(f"{module.replace('numpy', 'np')}.{name}")
    if module == "numpy" and name in _DEFAULT_TYPES:
        options = _with_numpys_type(name, args, options)
    if (module, name) == ("numpy.linalg", "norm"):
        return _vector_norm(call, *args, **options)
    args = [call.tensor(x) if k < _TAKE_ARRAYS.get(name, 0) and is_scalar(x) else x for k, x in enumerate(args)]
    result = _apply(call, _NAMES.get(module, {}).get(name, name if module == "numpy" else None), args, options)
    if name in _GIVE_AN_ARRAY and not isinstance(result, Masked | tuple):
        result = call.tensor(result)
        memory_of(result).is_array = True
    return result


def _size(a: Any, axis: Any = None) -> Any:
    return math.prod(a.shape[d] for d in OpCall("np.size").axes(axis, a.ndim))


def _sample(value: Any) -> Any:
    """Something of the same type that NumPy can look at."""
    if isinstance(value, HostScalar | WeakElement):
        return example_of(value)
    return np.zeros(1, held_type(value).numpy()) if isinstance(value, Whole | PrimExpr) else value


def _with_numpys_type(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where `kg.ops` would make float32."""
    if options.get("dtype") is not None or len(args) > _DEFAULT_TYPES[name]:
        return options
    given = {key: _sample(value) for key, value in options.items() if key in ("start", "stop", "fill_value")}
    numbers = [*map(_sample, {"arange": args, "full": args[1:]}.get(name, ())), *given.values()]
    dtype = np.result_type(*numbers, *[1.0][: name not in ("arange", "full")])
    return {**options, "dtype": dtype}


def _vector_norm(call: OpCall, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = call.axes(axis, x.ndim)
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = _apply(call, "norm", (x, 1, axes[abs(ord) != 1], True), {})
        return _apply(
            call, "squeeze", ((sums.max if ord > 0 else sums.min)(axes, keepdims=True), () if keepdims else axes), {}
        )
    if ord not in (None, "fro") and len(axes) != 1:
        call.refuse("This norm of a matrix needs singular values, which tensors lack.", "Use 'fro', 1 or np.inf.")
    ord = 2 if ord in (None, "fro") else ord
    if held_type(x) != FLOAT16 or ord in (0, 1, math.inf, -math.inf):
        return _apply(call, "norm", (x, ord, axis, keepdims), {})
    # NumPy keeps the powers and their sum in 16 bits, where they overflow and vanish early. A dot product's are wider.
    is_a_dot_product = ord == 2 and axis is None
    powers = abs(x.astype("float32") if is_a_dot_product else x) ** ord
    return powers.sum(axis, keepdims=keepdims).astype("float16") ** (1 / ord)
