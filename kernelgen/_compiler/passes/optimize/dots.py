"""Runs dot products of words on the target's instructions, and as plain arithmetic where it has none."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.fit.widening import unwidened
from kernelgen._core.dtype import BFLOAT16, FLOAT32, INT32, UINT16, UINT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Op, is_op
from kernelgen._core.ir.operations import DOT_PRODUCTS, WORD
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, If, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import (
    convert,
    expressions,
    map_expressions,
    postorder,
    rebuild,
    rewrite,
    statements,
    with_bodies,
)
from kernelgen._core.target.capabilities import Capabilities

# A processor has no dot product of less than its narrowest register.
_LEAST_LANES = 4
_INT16 = DType("int", 16)
_PLAIN_LOOPS = ("serial", "unrolled", "rolled")


def _nodes(body: Body, *names: str) -> list[Expr]:
    return [node for node in postorder(expressions(body)) if is_op(node, *names)]


def tidy_words(kernel: Kernel) -> Kernel:
    """Undoes the widening of a word's elements, and makes their shared choice once, so that they can be read as one."""
    if not _nodes(kernel.body, WORD):
        return kernel
    return replace(kernel, body=map_expressions(kernel.body, lambda expr: rewrite(expr, _tidy)))


def _tidy(node: Expr) -> Expr:
    return _word(list(map(unwidened, node.args))) if is_op(node, WORD) else node


def _word(elements: Sequence[Expr]) -> Expr:
    if all(is_op(each, "select") and each.args[0] is elements[0].args[0] for each in elements):
        return make.select(elements[0].args[0], *(_word([each.args[arm] for each in elements]) for arm in (1, 2)))
    return Op(WORD, DType("uint", sum(each.dtype.bits for each in elements)), *elements)


def use_dot_instructions(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    if not _nodes(kernel.body, WORD, *DOT_PRODUCTS):
        return kernel

    def spelled(body: Body, may_flush: bool) -> Body:
        memo: dict[Expr, Expr] = {}

        def rule(node: Expr, args: list[Expr]) -> Expr:
            for side in (1, 0) if is_op(node, "add") else ():
                if is_op(dot := node.args[side], *DOT_PRODUCTS):
                    return _added(dot, args[1 - side], [memo[arg] for arg in dot.args[:2]], capabilities, may_flush)
            if is_op(node, *DOT_PRODUCTS):
                return _added(node, make.constant(0, node.dtype), args[:2], capabilities, may_flush)
            return _joined(args) if is_op(node, WORD) else rebuild(node, args)

        return map_expressions(body, lambda expr: convert(expr, rule, memo))

    def visit(body: Body) -> Body:
        """The test for subnormals is made once, around all the loops that only add up products."""
        result: list[Stmt] = []
        for stmt in body:
            tests = {make.lane(test, 0) for dot in _nodes((stmt,), *DOT_PRODUCTS) for test in dot.args[2:]}
            if len(tests) == 1 and all(map(_only_multiplies, statements((stmt,)))):
                result.append(If(tests.pop(), spelled((stmt,), True), spelled((stmt,), False)))
            else:
                result.append(with_bodies(stmt, visit) if tests else stmt)
        return tuple(result)

    may_flush = any(each.flushes_subnormals for each in capabilities.instructions)
    return replace(kernel, body=spelled(visit(kernel.body) if may_flush else kernel.body, False))


def _only_multiplies(stmt: Stmt) -> bool:
    is_step = isinstance(stmt, Store) and bool(_nodes((stmt,), *DOT_PRODUCTS))
    return is_step or isinstance(stmt, If | Prefetch) or (isinstance(stmt, For) and stmt.kind in _PLAIN_LOOPS)


def _added(dot: Expr, total: Expr, words: list[Expr], capabilities: Capabilities, may_flush: bool) -> Expr:
    assert isinstance(dot, Op)
    dtypes, lanes = DOT_PRODUCTS[dot.name], dot.dtype.lanes
    if dtypes[0].bits != dtypes[1].bits:
        words = [_as_pairs(word, dtype, capabilities) for word, dtype in zip(words, dtypes, strict=True)]
        dtypes = _INT16, _INT16
    for each in capabilities.instructions:
        is_usable = each.is_dot_product and (may_flush or not each.flushes_subnormals)
        if is_usable and each.dtypes[:2] in (dtypes, dtypes[::-1]):
            args = [total, *(words if each.dtypes[:2] == dtypes else words[::-1])]
            if capabilities.is_gpu:
                calls = [Op(each.name, dot.dtype.scalar, *(make.lane(arg, k) for arg in args)) for k in range(lanes)]
                return make.pack(calls)
            if lanes >= _LEAST_LANES:
                return Op(each.name, dot.dtype, *args)
    for position in reversed(range(32 // dtypes[0].bits)):
        factors = [_element(word, dtype, position) for word, dtype in zip(words, dtypes, strict=True)]
        is_float = dot.dtype.is_float
        total = Op("fma", dot.dtype, *factors, total) if is_float else make.op("add", total, make.op("mul", *factors))
    return total


def _as_pairs(word: Expr, dtype: DType, capabilities: Capabilities) -> Expr:
    """Widens two bytes to two int16."""
    lanes = word.dtype.lanes
    if dtype == _INT16:
        return word
    if capabilities.has_blocks or lanes < _LEAST_LANES:
        return _joined([make.cast(_element(make.cast(word, UINT32), dtype, k), UINT16) for k in (0, 1)])
    elements = make.cast(Op("reinterpret", dtype.with_lanes(2 * lanes), word), _INT16)
    return Op("reinterpret", UINT32.with_lanes(lanes), elements)


def _element(word: Expr, dtype: DType, position: int) -> Expr:
    """As an int32 or a float32."""
    lanes, above = word.dtype.lanes, 32 - dtype.bits * (position + 1)
    highest = make.op("shl", word, above) if above else word
    if dtype == BFLOAT16:
        bits = highest if above else make.op("bit_and", word, 0xFFFF0000)
        return Op("reinterpret", FLOAT32.with_lanes(lanes), bits)
    value = make.op("shr", make.cast(highest, INT32) if dtype.kind == "int" else highest, 32 - dtype.bits)
    if dtype.is_float:
        return Op("half_to_float", FLOAT32.with_lanes(lanes), make.cast(value, UINT16))
    return make.cast(value, INT32)


def _joined(elements: Sequence[Expr]) -> Expr:
    bits = elements[0].dtype.bits
    wide = [make.cast(make.cast(each, DType("uint", bits)), DType("uint", bits * len(elements))) for each in elements]
    parts = [make.op("shl", each, bits * k) if k else each for k, each in enumerate(wide)]
    needed = [part for part in parts if not isinstance(part, Const) or part.value] or parts
    return functools.reduce(functools.partial(make.op, "bit_or"), needed)
