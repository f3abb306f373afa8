"""What kernelgen does not have, and what to use in its place."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from kernelgen.errors import KernelgenError


class MissingNameError(KernelgenError, AttributeError):
    """Also an AttributeError, which is what `hasattr` expects."""


class MissingModuleError(KernelgenError, ModuleNotFoundError):
    """Its `name` stays unset: `from tvm import name` would otherwise replace it by a bare ImportError."""


_BY_HAND = "Write the computation with te.compute, and schedule it with te.create_schedule."

# Patterns for one part of a dotted name. The first that matches explains it.
_REASONS = {
    r"\w*llvm\w*|codegen": (
        "LLVM IR and intrinsics are left out, since the llvm target generates C. "
        'Use tir.call_extern, and give C source to pragma(axis, "import_c", source).'
    ),
    r"rpc\w*|micro|ndk|xcode": (
        "RPC and remote devices are left out. "
        "Write a library with export_library(path, cc=), and open it on the other machine with runtime.load_module."
    ),
    r"(from_)?script|parser": "TVMScript is left out. Use te.extern with tir.ir_builder.",
    r"tir\.(Schedule|schedule|TensorIntrin|tensor_intrin)|dlight": f"TensorIR schedules are left out. {_BY_HAND}",
    r"auto_scheduler|meta_schedule": "kernelgen.tune.tune searches the schedules of a function or a model.",
    r"RPCRunner": "RPC is left out. Give kernelgen.tune.tune an executor= to measure on other machines.",
    r"graph_tuner|apply_graph_best": "The graph compiler chooses layouts by itself. Use apply_history_best.",
    r"relax|vm|qnn|quantize|dataflow_pattern|relay\.(If|Let|GlobalVar|Match|Prelude|ExprMutator|ExprVisitor)": (
        "A model is a graph of operators, with no control flow, built by relay.build. See docs/models.md."
    ),
    r"gradient": "Graphs are not differentiated. Use te.gradient on tensors.",
    r"cublas\w*|cudnn|cutlass|miopen|rocblas|mkl\w*|dnnl|nnpack|thrust|contrib\.(random|sort)": (
        "Vendor libraries are left out. Call any Python function with te.extern, tir.call_packed and register_func."
    ),
    r"tvm_(mma|bmma|load_matrix|store_matrix)_sync|tvm_fill_fragment|ptx_\w+": (
        'Tensor-core intrinsics are left out. Use pragma(axis, "tensor_core"), or tensorize with tir.call_extern.'
    ),
    r"env_threads|create_group": "Stages are not grouped. Use bind and compute_at on each stage.",
    r"transform_layout|rolling_buffer": "Use cache_read or cache_write, or a te.compute in the layout that you want.",
    r"(tir|tir\.stmt|stmt|make)\.(For|ForKind|While|LetStmt|AttrStmt|AssertStmt|Allocate|Store)": (
        "Statements cannot be made or inspected one node at a time. Write them with tir.ir_builder."
    ),
    r"\w+_pass|transform|instrument|analysis|stmt_functor|arith|InferBound|Schedule(Ops|Post\w+)|Lowered\.body": (
        "The internal passes and their IR are left out. "
        "Print tvm.lower(s, args) to see the loops, or run on the target sim to check them."
    ),
}


def explain(name: str, known: Iterable[str] = ()) -> str:
    """Why there is no `name`, and what comes nearest among the `known` dotted names."""
    reasons = (reason for part, reason in _REASONS.items() if re.search(rf"\b({part})(\.|$)", name))
    return f"kernelgen, which stands in for tvm here, has no {name}. {next(reasons, None) or _nearest(name, known)}"


def _nearest(name: str, known: Iterable[str]) -> str:
    parent, _, last = name.rpartition(".")
    # Of names that end alike, the one that is kept is a sibling, else the least nested.
    ranked = sorted(known, key=lambda each: (each.rpartition(".")[0] == parent, -each.count(".")))
    by_ending = {each.rpartition(".")[2]: each for each in ranked}
    if close := difflib.get_close_matches(last, by_ending, n=1, cutoff=0.75):
        return f"The nearest is {by_ending[close[0]]}."
    if "topi" in name.split("."):
        return f"Look for the operator in kernelgen.ops. {_BY_HAND}"
    return "docs/from-tvm.md lists what carries over."
