"""Spells every operation in ones that mean the same in C, and gives indices a width.

Signed arithmetic that may wrap goes through unsigned types, since its overflow is undefined in C.
A division that may see a negative or a zero calls a helper. Where a proof allows, the plain
operator is used. After this pass, an operation means what C's operator means.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kernelgen._compiler.passes.functions import elementary, helpers, library
from kernelgen._compiler.passes.functions.helpers import EXACT, unsigned
from kernelgen._compiler.passes.optimize.multiply_add import fused_everywhere
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.dtype import BOOL, INT32, UINT16, UINT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Fault, HelperCall, HelperFunction, Op, Var, int_value, is_op
from kernelgen._core.ir.program import SHORT_TAGS, Kernel
from kernelgen._core.ir.stmt import Body
from kernelgen._core.ir.walk import convert, map_statements, rebuild, with_bound_variable, with_expressions
from kernelgen._core.target.capabilities import Capabilities

_WRAPPING = ("add", "sub", "mul", "neg")
_PROMOTED = (*_WRAPPING, "truncdiv", "truncmod", "shl", "shr", "bit_and", "bit_or", "bit_xor", "bit_not")
_TRUNCATING = {"floordiv": "truncdiv", "floormod": "truncmod", "truncdiv": "truncdiv", "truncmod": "truncmod"}


class _ExactnessProver(ScopedRewriter):
    """Renames the integer operations for which C's operator is right."""

    def __init__(self, labels: Mapping[Expr, str]) -> None:
        super().__init__(lambda node, _: node)
        self.labels = dict(labels)

    def _apply(self, original: Expr, rebuilt: Expr, facts: Facts) -> Expr:
        result = self._marked(original, rebuilt, facts)
        if original in self.labels:
            self.labels[result] = self.labels[original]
        return result

    def _marked(self, original: Expr, rebuilt: Expr, facts: Facts) -> Expr:
        if not isinstance(original, Op) or not is_op(rebuilt, original.name) or original.dtype.is_float:
            return rebuilt
        name, first, last = original.name, original.args[0], original.args[-1]
        if name in _WRAPPING and original.dtype.is_integer:
            is_exact = facts.cannot_wrap(original)
        elif name in ("shl", "shr"):
            low, high = facts.interval(last)
            is_exact = low >= 0 and high < first.dtype.bits and (name == "shr" or first.dtype.kind == "uint")
        elif name in _TRUNCATING:
            is_exact = _at_least(last, 1, facts) and (name == _TRUNCATING[name] or _at_least(first, 0, facts))
            name = _TRUNCATING[name]
        else:
            return rebuilt
        return Op(EXACT + name, rebuilt.dtype, *rebuilt.args) if is_exact else rebuilt


def _at_least(value: Expr, limit: int, facts: Facts) -> bool:
    return facts.proves(make.op("ge", value, limit)) if value.dtype.is_index else facts.interval(value)[0] >= limit


def mark_exact_operations(kernel: Kernel, facts: Facts) -> Kernel:
    prover = _ExactnessProver(kernel.labels)
    return replace(kernel, body=prover.body(kernel.body, facts), labels=prover.labels)


class Arithmetic:
    """One instance serves all the kernels of a source, which then share its helpers."""

    def __init__(self, index_type: DType, capabilities: Capabilities) -> None:
        self._index_type, self._capabilities = index_type, capabilities
        self._helpers: dict[tuple[str, DType], HelperFunction] = {}
        self._memo: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        return convert(expr, self._rule, self._memo)

    def kernel(self, kernel: Kernel) -> Kernel:
        axes = tuple(replace(axis, var=self._variable(axis.var)) for axis in kernel.axes)
        bindings = tuple(
            replace(b, param=self._variable(b.param)) if isinstance(b.param, Var) else b for b in kernel.bindings
        )
        body = self._body(kernel.body)
        labels = {self._memo[expr]: label for expr, label in kernel.labels.items() if expr in self._memo}
        return replace(kernel, axes=axes, bindings=bindings, body=body, labels=labels)

    def _body(self, body: Body) -> Body:
        return map_statements(body, lambda stmt: [with_bound_variable(with_expressions(stmt, self), self._variable)])

    def _variable(self, var: Var) -> Var:
        converted = self(var)
        assert isinstance(converted, Var)
        return converted

    def _rule(self, node: Expr, args: list[Expr]) -> Expr:
        dtype = self._index_type.with_lanes(node.dtype.lanes) if node.dtype.is_index else node.dtype
        if isinstance(node, Var):
            return Var(SHORT_TAGS.get(node.name, node.name), dtype) if node.dtype.is_index else node
        if isinstance(node, Const):
            return Const(node.value, dtype)
        if isinstance(node, Fault):
            return node.with_args([self._operation("fault_flag", INT32, [index]) for index in args])
        if not isinstance(node, Op):
            return rebuild(node, args)
        if not self._capabilities.has_c_library and (spelled := library.operator(node, args)):
            return spelled
        if node.name.startswith(EXACT) or (node.dtype.is_index and node.name in _WRAPPING):
            return _plain(node.name.removeprefix(EXACT), dtype, args)
        return self._operation(node.name, dtype, args)

    def _operation(self, name: str, dtype: DType, args: list[Expr]) -> Expr:
        source = args[0].dtype
        is_same_kind = (source.is_float, source.lanes) == (dtype.is_float, dtype.lanes)
        if name == "cast" or (name == "reinterpret" and is_same_kind):
            return _cast(args[0], dtype)
        if source.is_integer and (simple := _integer_operation(name, dtype, args)) is not None:
            return simple
        if (helper := self._helper(name, source)) is None:
            return _plain(name, dtype, args)
        if (name, source) not in self._helpers:
            label, define = helper
            params = tuple(Var(letter, arg.dtype) for letter, arg in zip("ab", args, strict=False))
            body, result = defined if isinstance(defined := define(*params), tuple) else ((), defined)
            # The formulas that only shaders use count on each difference being of rounded products.
            result = fused_everywhere(result, has_subtractions=not self._capabilities.needs_precise)
            self._helpers[name, source] = HelperFunction(f"{label}_{source}", params, self(result), self._body(body))
        return HelperCall(self._helpers[name, source], args)

    def _helper(self, name: str, source: DType) -> helpers.Helper | None:
        capabilities = self._capabilities
        if capabilities.has_half_conversions and name in ("half_to_float", "float_to_half"):
            return None
        if not source.is_float:
            return helpers.ON_INTEGERS.get(name)
        if not capabilities.has_c_library:
            return helpers.ON_FLOATS.get(name) or library.helper(name, source)
        if capabilities.is_gpu:
            return helpers.ON_FLOATS.get(name)
        return elementary.helper(name, source, capabilities.has_float64) or helpers.ON_FLOATS.get(name)


def _is_promoted(dtype: DType) -> bool:
    """C computes with a scalar narrower than int as an int. It leaves the lanes of a vector alone."""
    return dtype.is_integer and dtype.bits < 32 and dtype.lanes == 1


def _plain(name: str, dtype: DType, args: list[Expr]) -> Expr:
    if name in ("shl", "shr") and dtype.bits == 64 and dtype.lanes == 1:
        args = [args[0], make.cast(args[1], INT32)]  # OpenGL takes no wider count
    if name in _PROMOTED and _is_promoted(dtype):
        return Op("cast", dtype, Op(name, INT32, *args))
    return Op(name, dtype, *args)


def _cast(value: Expr, dtype: DType) -> Expr:
    source = value.dtype
    if dtype.is_bool and not source.is_bool:
        return Op("ne", BOOL.with_lanes(dtype.lanes), value, make.constant(0, source))
    if source.is_float and dtype.is_integer and dtype.bits < 32:
        return make.cast(make.cast(value, INT32), dtype)  # so that a value out of range wraps, as in NumPy
    if source.is_integer and source.bits < 32 and source.lanes > 1 and dtype.is_float:
        return make.cast(make.cast(value, INT32), dtype)  # vector units convert nothing narrower
    if (
        is_op(value, "cast")
        and source.is_integer
        and value.args[0].dtype == dtype
        and source.bits >= dtype.bits
        and dtype.is_integer
    ):
        return value.args[0]
    return make.cast(value, dtype)


def _integer_operation(name: str, dtype: DType, args: list[Expr]) -> Expr | None:
    """The operations that need a cast or two, but no helper."""
    first, last = args[0], args[-1]
    if name in _WRAPPING:
        if dtype == UINT16 and name == "mul":  # promoted to int, where the product overflows
            return make.cast(Op(name, UINT32, make.cast(first, UINT32), last), dtype)
        if dtype.kind == "uint" or _is_promoted(dtype):
            return _plain(name, dtype, args)
        return make.cast(Op(name, unsigned(dtype), *(_cast(arg, unsigned(dtype)) for arg in args)), dtype)
    divisor = int_value(last.args[0] if is_op(last, "broadcast") else last) or 0
    if name in ("floordiv", "floormod") and divisor > 0 and divisor & (divisor - 1) == 0:
        operand = divisor.bit_length() - 1 if name == "floordiv" else divisor - 1
        return _plain("shr" if name == "floordiv" else "bit_and", dtype, [first, make.constant(operand, dtype)])
    if name == "abs" and dtype.kind == "uint":
        return first
    if name in ("min", "max") and _is_promoted(dtype):
        return make.cast(Op(name, INT32, *(make.cast(arg, INT32) for arg in args)), dtype)
    if name in ("popcount", "clz") and dtype.lanes == 1:
        wide = DType("uint", max(dtype.bits, 32))
        count = Op(name, wide, make.cast(make.cast(first, unsigned(dtype)), wide))
        added_zeros = wide.bits - dtype.bits if name == "clz" else 0
        return make.cast(make.op("sub", count, added_zeros), dtype)
    return None
