"""`tvm.relay` and the graph executor: `kg.graph`, with the classic names and result types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kernelgen import graph, ops
from kernelgen.compat import _topi, _topi_nn
from kernelgen.compat._adapt import with_old_keywords
from kernelgen.compat._building import PassContext
from kernelgen.compat._hardware import todays
from kernelgen.errors import ArgumentError
from kernelgen.graph._ir.classic_operators import lifted, other_axes
from kernelgen.graph._ir.function import as_function, bind_arrays
from kernelgen.graph._ir.operator import map_leaves
from kernelgen.graph._ir.walk import operands_first, substitute
from kernelgen.target import Target

Names = dict[str, Any]

TYPES: Names = {name: getattr(graph, name) for name in ("FuncType", "TensorType", "TupleType")}
# Their arguments or their results are as in topi.
_AS_IN_TOPI = """arange argmax argmin cumprod cumsum floor_mod gather gather_nd layout_transform mod one_hot
scatter_elements scatter_nd sort take trilu trunc_mod adv_index"""
# A build does what these do, or has no need of it. As passes, they only check types.
_LEFT_TO_BUILD = """AlterOpLayout CanonicalizeCast CanonicalizeOps CombineParallelConv2D CombineParallelDense
ConvertLayout DynamicToStatic FastMath FoldExplicitPadding FuseOps Inline Legalize RemoveUnusedFunctions SimplifyExpr"""


def _build(ir_mod: Any, target: Any = None, target_host: Any = None, params: Any = None, **options: Any) -> Any:
    chosen = todays(target) or Target.current() or "llvm"
    return graph.build(ir_mod, chosen, todays(target_host), params, **options)


build = with_old_keywords(_build, mod="ir_mod", func="ir_mod", executor=None, runtime=None)


def optimize(mod: Any, target: Any = None, params: Any = None) -> tuple[graph.IRModule, Names]:
    return graph.IRModule.from_expr(graph.transform._optimized(bind_arrays(as_function(mod), params, True))), {}


def create_executor(
    kind: str = "graph", mod: Any = None, device: Any = None, target: Any = "llvm", params: Any = None, ctx: Any = None
) -> Any:
    """Every kind builds the model, and runs it with a `GraphModule`."""

    def evaluate(expr: Any = None) -> Any:
        if expr is None and mod is None:
            raise ArgumentError("Give create_executor a module, or evaluate an expression.")
        function = as_function(mod if expr is None else expr)

        @functools.cache
        def module() -> graph.GraphModule:
            return graph.GraphModule(_build(function, target, None, params)["default"](device or ctx))

        def run(*args: Any, **inputs: Any) -> Any:
            for position, value in enumerate(args):
                module().set_input(position, value)
            module().run(**inputs)
            outputs = map(module().get_output, range(module().get_num_outputs()))
            return map_leaves(_fields(bind_arrays(function, params, False).ret_type), lambda _: next(outputs))

        return run() if isinstance(expr, graph.Expr) and not function.params else run

    return SimpleNamespace(evaluate=evaluate)


def _fields(kind: Any) -> Any:
    return tuple(map(_fields, kind.fields)) if isinstance(kind, graph.TupleType) else kind


def bind(expr: Any, binds: Any) -> Any:
    if isinstance(expr, graph.Function):
        return graph.Function([param for param in expr.params if param not in binds], substitute(expr.body, binds))
    return substitute(expr, binds)


def post_order_visit(expr: Any, fvisit: Callable[[Any], object]) -> None:
    for node in operands_first(expr.body if isinstance(expr, graph.Function) else expr):
        fvisit(node)


def _keeping_type(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def keep(data: Any, *args: Any, **options: Any) -> Any:
        result = reduce(data, *args, **options)
        return result if result._type is None or result.dtype == data.dtype else result.astype(data.dtype)

    return keep


def _spread(define: Callable[..., Any]) -> Callable[..., Any]:
    def spread(
        data: Any, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
    ) -> Any:
        axis = other_axes(axis, data.ndim) if exclude and axis is not None else axis
        return graph.call(define, data, axis, ddof=int(unbiased), keepdims=keepdims)

    return spread


def _operators() -> Names:
    topi = _topi.operators()
    return {
        **{name: lifted(topi[name]) for name in _AS_IN_TOPI.split()},
        **{name: _keeping_type(getattr(graph, name)) for name in ("sum", "prod")},
        "argsort": lambda data, axis=-1, is_ascend=1, dtype="int32": graph.argsort(
            data, axis, descending=not is_ascend, dtype=dtype
        ),
        "broadcast_to_like": lambda data, broadcast_type: graph.broadcast_to(data, broadcast_type.shape),
        "cast_like": lambda data, dtype_like: data.astype(dtype_like.dtype),
        "full": lambda fill_value, shape=(), dtype="": graph.broadcast_to(
            fill_value.astype(dtype) if dtype else fill_value, shape
        ),
        "reshape_like": lambda data, shape_like: graph.reshape(data, shape_like.shape, allowzero=True),
        "reverse": graph.flip,
        "std": _spread(ops.std),
        "topk": lambda data, k=1, axis=-1, ret_type="both", is_ascend=False, dtype="int32": graph.call(
            _topi.topk, data, k, axis, ret_type, is_ascend, dtype
        ),
        "variance": _spread(ops.var),
    }


def _resize2d(data: Any, size: Any, roi: Any = None, *args: Any, **options: Any) -> Any:
    resize = with_old_keywords(graph.call, cubic_alpha="bicubic_alpha", cubic_exclude="bicubic_exclude")
    return resize(_topi_nn.resize2d, data, roi, size, *args, **options)


def _passes() -> Names:
    def checking(name: str) -> Callable[..., Any]:
        return lambda *args, **options: graph.transform.Pass(name, lambda function: function)

    own = {name: getattr(graph.transform, name) for name in graph.transform.__all__}
    scales = ("BackwardFoldScaleAxis", "ForwardFoldScaleAxis", "SimplifyInference")
    return {
        **own,
        **{name: checking(name) for name in _LEFT_TO_BUILD.split()},
        **dict.fromkeys(scales, graph.transform.FoldScaleAxis),
        "PassContext": PassContext,
        "build_config": PassContext,
    }


def namespaces() -> dict[str, Names]:
    packages = ("nn", "offload", "transform")
    names = {name: getattr(graph, name) for name in graph.__all__ if name not in packages} | _operators()
    building = {
        **{function.__name__: function for function in (create_executor, optimize)},
        "bind_params_by_name": graph.bind_params_by_name,
        "build": build,
        "build_config": PassContext,
    }
    names |= building | {"Module": graph.IRModule, "bind": bind}
    nn = {name: getattr(graph.nn, name) for name in graph.nn.__all__} | {
        "fast_softmax": graph.nn.softmax,
        "upsampling": lambda data, scale_h=1, scale_w=1, *args, **options: graph.call(
            _topi_nn.upsampling, data, scale_h, scale_w, *args, **options
        ),
    }
    executor = {"GraphModule": graph.GraphModule, "create": graph.create}
    modules = {
        **dict.fromkeys(("", ".expr", ".function", ".op", ".op.reduce", ".op.tensor", ".op.transform"), names),
        **dict.fromkeys((".nn", ".op.nn"), nn),
        **{name: {"resize2d": _resize2d} for name in (".image", ".op.image")},
        ".analysis": {"free_vars": graph.free_vars, "post_order_visit": post_order_visit},
        ".build_module": building,
        ".frontend": {"from_onnx": graph.from_onnx},
        ".param_dict": {name: names[name] for name in ("load_param_dict", "save_param_dict")},
        ".testing": {"run_infer_type": graph.transform.InferType(), "run_opt_pass": lambda expr, each: each(expr)},
        ".transform": _passes(),
        ".ty": TYPES | {"Any": graph.Any},
    }
    return {
        **{f"tvm.relay{name}": contents for name, contents in modules.items()},
        **dict.fromkeys(("tvm.contrib.graph_executor", "tvm.contrib.graph_runtime"), executor),
        "tvm.contrib.debugger": {},
        **dict.fromkeys(("tvm.contrib.debugger.debug_executor", "tvm.contrib.debugger.debug_runtime"), executor),
    }
