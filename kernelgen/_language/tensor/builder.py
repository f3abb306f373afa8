"""`ir_builder`: writing a kernel as statements."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, INT32, parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir import make
from kernelgen._core.ir import stmt as statement
from kernelgen._core.ir.expr import Address, Expr, Extern, Load, Scope, Var, int_value, is_op
from kernelgen._core.ir.stmt import Allocate, Atomic, Barrier, Body, For, If, Let, LoopKind, Store, While
from kernelgen._core.ir.walk import rewrite, with_expressions
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.tensor import pointers, promote
from kernelgen._language.tensor.axis import VIRTUAL_TAG, axis_of
from kernelgen._language.tensor.calls import ATOMIC_ADD, code_of
from kernelgen._language.tensor.declare import parse_shape
from kernelgen._language.tensor.expression import (
    ExprLike,
    PrimExpr,
    expr_of,
    index_of,
    node_of,
    operand,
    scalar_condition,
)
from kernelgen._language.tensor.pointers import Buffer, Stmt, position_in, view_of
from kernelgen._language.tensor.producers import Code
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError

_LOOP_KINDS: dict[str, LoopKind] = {
    "serial": "serial",
    "parallel": "parallel",
    "vectorize": "vectorized",
    "unroll": "unrolled",
}
_SCOPES: dict[str, Scope] = {
    "": "local",
    "local": "local",
    "shared": "shared",
    "shared.dyn": "shared",
    "warp": "shared",
    "global": "global",
}


class Pointer:
    """Memory that a builder's statements index: `p[i]` counts elements, and `p[i, j]` follows the shape."""

    def __init__(self, add: Callable[..., None], memory: ir.Buffer, position: Callable[[Any], Expr]) -> None:
        self._add, self._memory, self._position = add, memory, position

    @property
    def dtype(self) -> str:
        return str(self._memory.dtype)

    def __getitem__(self, index: Any) -> PrimExpr:
        position, lanes, stride = self._elements(index)
        return pointers.read(self._memory, position, lanes, stride)

    def __setitem__(self, index: Any, value: object) -> None:
        position, lanes, stride = self._elements(index)
        self._add(*pointers.write(self._memory, position, value, lanes, stride))

    # Any index gives an element, so Python's own way to iterate would never end.
    __iter__ = None

    def asobject(self) -> PrimExpr:
        """The pointer itself, for `call_extern`."""
        return PrimExpr(Address(self._memory, [make.ZERO], True))

    def _elements(self, index: Any) -> tuple[Expr, int, Expr]:
        *outer, last = (index or [0]) if isinstance(index, tuple | list) else [index]
        if not isinstance(last, ExprLike) or not is_op(ramp := expr_of(last), "ramp"):
            return self._position([*outer, last]), 1, make.ONE
        base, stride = map(PrimExpr, ramp.args)
        return self._position([*outer, base]), ramp.dtype.lanes, index_of(stride, "A stride")


class IRBuilder:
    """Collects statements. A `with` block nests them, and `get` gives them all."""

    def __init__(self) -> None:
        self._scopes: list[list[statement.Stmt]] = [[]]
        self._imports: list[str] = []
        self._parallel_depth = 0

    def emit(self, stmt: object) -> None:
        """Adds a call, or the statements of another builder."""
        code = code_of(stmt)
        self._imports += code.imports
        self._add(*code.body)

    def get(self) -> Stmt:
        """The statements so far, which leaves the builder empty."""
        if len(self._scopes) > 1:
            raise DefinitionError("get() was called inside a `with` block of the builder.")
        body, self._scopes = _closed(self._scopes[0]), [[]]
        return Stmt(Code(body, tuple(self._imports)))

    @contextlib.contextmanager
    def for_range(
        self,
        begin: object,
        end: object,
        name: str = "i",
        dtype: object = "int32",
        kind: str = "serial",
        for_type: str = "",
    ) -> Iterator[PrimExpr]:
        """A loop from `begin` to below `end`, whose `kind` is serial, parallel, vectorize or unroll."""
        if (loop_kind := _LOOP_KINDS.get(str(for_type or kind).strip().lower())) is None:
            raise DefinitionError(f"{for_type or kind!r} is not a kind of loop. Use one of {', '.join(_LOOP_KINDS)}.")
        var, origin = Var(str(name), INDEX), self._origin(f"for_range(name={name!r})")
        start, stop = self._bound(begin, "start"), self._bound(end, "stop")
        self._parallel_depth += loop_kind == "parallel"
        with self._block(lambda body: For(var, start, stop, body, loop_kind, origin)):
            yield PrimExpr(make.cast(var, parse_dtype(dtype)))
        self._parallel_depth -= loop_kind == "parallel"

    def while_loop(self, condition: object) -> contextlib.AbstractContextManager[None]:
        """A loop that tests its condition, reading memory afresh, before each iteration."""
        test, origin = scalar_condition(condition, "A statement's test"), self._origin("while_loop")
        return self._block(lambda body: While(test, body, origin))

    def if_scope(self, cond: object) -> contextlib.AbstractContextManager[None]:
        """A block that runs only where the condition holds."""
        test = scalar_condition(cond, "A statement's test")
        return self._block(lambda body: If(test, body))

    def else_scope(self) -> contextlib.AbstractContextManager[None]:
        """The other side of the `if_scope` just before it."""
        branch = self._scopes[-1].pop() if self._scopes[-1] else None
        if not isinstance(branch, If) or branch.otherwise:
            raise DefinitionError(self._origin("else_scope").explain("An else_scope must directly follow an if_scope."))
        return self._block(lambda body: replace(branch, otherwise=body))

    def new_scope(self) -> contextlib.AbstractContextManager[None]:
        """A block that ends its `scope_attr`s: one that gives thread extents is a kernel of its own."""
        return self._block(lambda body: If(make.TRUE, body))

    def scope_attr(self, node: object, attr_key: str, value: Any) -> None:
        """With "thread_extent", runs the rest of this block on `value` threads of a `thread_axis`."""
        origin, axis = self._origin(f"scope_attr({node!r}, {attr_key!r})"), axis_of(node)
        if attr_key in ("thread_extent", "virtual_thread"):
            if axis is None or axis.kind != "thread":
                raise DefinitionError(origin.explain(f"{shown(node, opens=True)} is not a te.thread_axis."))
            kind: LoopKind = "serial" if axis.tag == VIRTUAL_TAG else "bound"
            self._scopes[-1].append(_Opening(axis.var, make.ZERO, self._bound(value, "threads"), (), kind, origin))
        elif attr_key == "pragma_import_c":
            self._imports.append(str(value))
        else:
            origin.warn(f"The attribute {attr_key!r} means nothing here, and is ignored.")

    def let(self, var_name: str, value: object) -> PrimExpr:
        """The value as it is now, whatever is stored later."""
        node = node_of(value)
        if node.is_pure:
            return PrimExpr(node)
        if node.dtype.lanes > 1:
            vector, origin = ir.Buffer(str(var_name), node.dtype, (), "local"), self._origin("let")
            self._add(Allocate(vector, origin), Store(vector, (), node, origin))
            return PrimExpr(Load(vector, ()))
        self._add(Let(variable := Var(str(var_name), node.dtype), node))
        return PrimExpr(variable)

    def allocate(self, dtype: object, shape: Any, name: str = "buf", scope: str | None = None) -> Pointer:
        """Memory that lasts to the end of this block: "local", "shared", "shared.dyn", or a "global" workspace."""
        spelling, extents = str(scope or "").strip().lower(), parse_shape(shape, name)
        if spelling not in _SCOPES:
            raise DefinitionError(f"{scope!r} is not a storage scope. Use one of {', '.join(filter(None, _SCOPES))}.")
        spelling = "" if spelling == "global" and self._parallel_depth else spelling  # each iteration has its own
        size, is_dynamic = simplify(make.product(extents)), spelling == "shared.dyn"
        may_spill = not spelling or int_value(size) is None
        memory = ir.Buffer(str(name), parse_dtype(dtype), (size,), _SCOPES[spelling], may_spill, is_dynamic)
        self._add(Allocate(memory, self._origin(f"allocate(name={name!r})")))

        def position(indices: Sequence[object]) -> Expr:
            given = [index_of(index, f"An index of {name}") for index in indices]
            if len(given) not in (1, len(extents)):
                raise DefinitionError(
                    f"{name} has {counted(len(extents), 'dimension')}, but is given {counted(len(given), 'index')}."
                )
            return given[0] if len(given) == 1 else make.flatten(given, extents)

        return Pointer(self._add, memory, position)

    def buffer_ptr(self, buf: Buffer) -> Pointer:
        """The memory of a buffer, to read and write by index."""
        if not isinstance(buf, Buffer):
            raise DefinitionError(f"buffer_ptr takes a buffer that te.extern or decl_buffer gives, not {shown(buf)}.")
        return Pointer(self._add, view_of(buf).memory, functools.partial(position_in, view_of(buf)))

    def likely(self, expr: object) -> PrimExpr:
        """The condition itself, as `tir.likely` gives it."""
        return PrimExpr(node_of(expr))

    def barrier(self) -> None:
        """Waits for every thread of the block, and makes their writes visible."""
        self._add(Barrier(self._origin("barrier()"), covers_global=True))

    def atomic_add(self, *operands: Any) -> PrimExpr:
        """`atomic_add(p, i, value)` or `atomic_add(p[i], value)`: adds indivisibly, and gives the old value."""
        return self._atomic("add", operands)

    def atomic_min(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the lesser value."""
        return self._atomic("min", operands)

    def atomic_max(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the greater value."""
        return self._atomic("max", operands)

    def atomic_and(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the bitwise and."""
        return self._atomic("bit_and", operands)

    def atomic_or(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the bitwise or."""
        return self._atomic("bit_or", operands)

    def atomic_xor(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the bitwise exclusive or."""
        return self._atomic("bit_xor", operands)

    def atomic_exchange(self, *operands: Any) -> PrimExpr:
        """As `atomic_add`, but stores the given value."""
        return self._atomic("exchange", operands)

    def atomic_compare_exchange(self, *operands: Any) -> PrimExpr:
        """`(p[i], expected, value)`: stores `value` if the element is `expected`, and gives the old value."""
        return self._atomic("compare_exchange", operands)

    def _atomic(self, operation: str, operands: Sequence[Any]) -> PrimExpr:
        origin = self._origin(f"atomic_{operation.removeprefix('bit_')}")
        if len(operands) > 1 and isinstance(operands[0], Pointer):
            operands = [operands[0][operands[1]], *operands[2:]]
        count = 3 if operation == "compare_exchange" else 2
        if len(operands) != count or not isinstance(element := node_of(operands[0]), Load):
            raise DefinitionError(
                origin.explain(f"It takes an element such as p[i], and then {count - 1} of its type.")
            )
        dtype, buffer = element.dtype, element.buffer
        if dtype.bits < 32 or dtype.lanes > 1 or (dtype.is_float and operation.startswith("bit_")):
            raise DefinitionError(
                origin.explain(f"There is no such operation on {dtype}.", "Use a type of 32 or 64 bits.")
            )
        *expected, value = (promote.convert(operand(each), dtype) for each in operands[1:])
        old = Var("old", dtype)
        if buffer.scope != "local":
            self._add(Atomic(operation, buffer, element.args, value, old, origin, *expected))
        else:  # no other thread sees it
            new = make.select(make.op("eq", old, *expected), value, old) if expected else value
            self._add(
                Let(old, element),
                Store(buffer, element.args, new if "exchange" in operation else make.op(operation, old, value), origin),
            )
        return PrimExpr(old)

    def _origin(self, call: str) -> Origin:
        return user_origin(f"ib.{call}")

    def _add(self, *added: statement.Stmt) -> None:
        def hoist_atomic(node: Expr) -> Expr:
            if isinstance(node, Extern) and node.name == ATOMIC_ADD and isinstance(pointer := node.args[0], Address):
                return node_of(self.atomic_add(PrimExpr(Load(pointer.buffer, pointer.args)), PrimExpr(node.args[1])))
            return node

        for stmt in added:
            stmt = with_expressions(stmt, lambda expr: expr if expr.is_pure else rewrite(expr, hoist_atomic))
            if not (isinstance(stmt, statement.Evaluate) and stmt.expr.is_pure):
                self._scopes[-1].append(stmt)

    @contextlib.contextmanager
    def _block(self, close: Callable[[Body], statement.Stmt]) -> Iterator[None]:
        self._scopes.append([])
        yield
        self._add(close(_closed(self._scopes.pop())))

    def _bound(self, value: object, name: str) -> Expr:
        """Evaluated once, before the loop. A float stands for the first integer that is not below it."""
        given = operand(value)
        if isinstance(given, Expr) and given.dtype.is_float:
            value = PrimExpr(make.cast(make.op("ceil", given), INT32))
        elif isinstance(given, float):
            value = math.ceil(given)
        return index_of(self.let(name, value) if isinstance(value, ExprLike) else value, "The bound of a loop")


class _Opening(For):
    """A loop whose body is the rest of the block that it stands in."""


def _closed(block: Sequence[statement.Stmt]) -> Body:
    backwards: list[statement.Stmt] = []
    for stmt in reversed(block):
        if isinstance(stmt, _Opening):
            backwards = [For(stmt.var, stmt.start, stmt.stop, tuple(reversed(backwards)), stmt.kind, stmt.origin)]
        else:
            backwards.append(stmt)
    return tuple(reversed(backwards))


def create() -> IRBuilder:
    """A new builder, for the function of a `te.extern` or of a tensor intrinsic."""
    return IRBuilder()
