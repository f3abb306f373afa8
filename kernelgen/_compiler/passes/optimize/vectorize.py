"""Turns vectorized loops into vector statements, in pieces as wide as the target has.

The iterations of such a loop are independent, so its statements can be taken one at a time. A
statement with a guard or a padding test runs as a vector where that test passes in both end lanes,
and lane by lane elsewhere.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count
from kernelgen._compiler.passes.fit import edges
from kernelgen._compiler.passes.optimize import interior
from kernelgen._compiler.passes.optimize.tails import masked_tail
from kernelgen._compiler.passes.optimize.transpose import Transposer
from kernelgen._compiler.passes.optimize.vector_values import VectorValues
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import inner_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier, at_least_zero, guarded, iterations_where
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.naming import name_for
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.size import size_of
from kernelgen._core.ir.stmt import VECTOR_KINDS, Body, For, If, Let, LoopKind, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    loads,
    mentions,
    own_expressions,
    postorder,
    relocate,
    statements,
    substitute,
    substitute_in,
    synchronizes,
    variables,
)
from kernelgen._core.target.capabilities import Capabilities

# A loop of more vectors than this is not unrolled.
_MAX_UNROLLED_VECTORS = 8
# In a row of more vectors than this, aligned stores matter more than the edges do.
_SHORT_ROW, _MAX_CUTS = 16, 2
# Lanes that branch one by one are written out up to this size.
_MAX_BRANCH_NODES = 2000
# From so many iterations, a loop around guarded vectors is not unrolled.
_LEAST_EDGE_COPIES = 8
# OpenCL has no longer vector types.
_MAX_DEVICE_LANES = 16


def vectorize(kernel: Kernel, facts: Facts, simplify: Simplifier, capabilities: Capabilities) -> Kernel:
    vectorizer = _Vectorizer(simplify, capabilities, set() if capabilities.is_gpu else edges.in_memory(kernel.body))
    body = vectorizer.body(kernel.body, facts)
    for var, (loop, obstacle) in vectorizer.obstacles.items():
        if var not in vectorizer.honoured and var not in vectorizer.divergent and loop.kind == "vectorized":
            loop.origin.warn(f"{var.name} runs one element at a time, because {obstacle}.")
    for var, loop in vectorizer.divergent.items():
        loop.origin.warn(f"{var.name} runs one element at a time, because which iterations run differs between lanes.")
    return replace(kernel, body=body)


def _accesses(body: Body) -> list[Load]:
    """What is stored, as the load that would read it back, and then what is loaded."""
    stored = [Load(stmt.buffer, stmt.indices) for stmt in statements(body) if isinstance(stmt, Store)]
    return [access for access in (*stored, *loads(*expressions(body))) if access.args]


def _is_wide(node: Expr, capabilities: Capabilities) -> bool:
    """A CPU computes a power of floats in float64."""
    is_power = is_op(node, "pow") and node.dtype.is_float and not capabilities.is_gpu
    return is_power or (node.dtype.part.bits == 64 and not node.dtype.is_index)


def _is_narrow(body: Body) -> bool:
    """Whether every value is an integer of at most 16 bits. A bool may become a mask of 32."""
    values = [stmt.value for stmt in statements(body) if isinstance(stmt, Store | Let)]
    types = {node.dtype for node in postorder(values) if not node.dtype.is_index}
    return all(dtype.is_integer and dtype.bits <= 16 for dtype in types)


def _tests_symbolic_size(stmt: Stmt) -> bool:
    """A compiler drops the lanes that constant sizes rule out, but must then translate every one."""
    return any(var.is_from_host for var in variables(*(test.margin.expr() for test in interior.tests_in((stmt,)))))


def _unrolled_if_short(loop: For, vectors: int | None) -> For:
    return replace(loop, kind="unrolled" if vectors is not None and vectors <= _MAX_UNROLLED_VECTORS else "serial")


class _Vectorizer:
    def __init__(self, simplify: Simplifier, capabilities: Capabilities, in_memory: set[Buffer]) -> None:
        self.simplify, self.capabilities, self.in_memory = simplify, capabilities, in_memory
        # A loop may have several copies. It deserves a warning only if none became vectors.
        self.honoured: set[Var] = set()
        self.obstacles: dict[Var, tuple[For, str]] = {}
        self.divergent: dict[Var, For] = {}

    def body(self, body: Body, facts: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For) and stmt.kind in VECTOR_KINDS:
                result.extend(self._loop(stmt, facts))
            elif transposer := Transposer.of(stmt, self.simplify, self.capabilities):
                result.extend(self._transposed(transposer, facts))
            else:
                stmt = replace(stmt, kind="rolled") if isinstance(stmt, For) and self._is_long_edge(stmt) else stmt
                result.append(with_scoped_bodies(stmt, inner_facts(stmt, facts), self.body))
        return tuple(result)

    def _is_long_edge(self, loop: For) -> bool:
        """Whether a CPU's compiler would copy guarded lanes many times, with no array in registers to gain by it."""
        if self.capabilities.is_gpu or loop.kind != "unrolled" or (trip_count(loop) or 0) < _LEAST_EDGE_COPIES:
            return False
        vectors = [each for each in statements(loop.body) if isinstance(each, For) and each.kind in VECTOR_KINDS]
        held = [a for a in _accesses(loop.body) if a.buffer.scope == "local" and a.buffer not in self.in_memory]
        is_guarded = any(isinstance(each, If) for each in statements(loop.body))
        return bool(vectors) and is_guarded and not any(mentions(access, {loop.var}) for access in held)

    def _transposed(self, transposer: Transposer, facts: Facts) -> Body:
        self.honoured.add(transposer.vector_loop.var)
        widest, fills = self._widest((transposer.row_loop,)), tuple[Stmt, ...]()
        moved = edges.from_memory(transposer.row_loop) if (trip_count(transposer.vector_loop) or 0) > widest else None
        if moved and (again := Transposer.of(moved[-1], self.simplify, self.capabilities)):
            transposer, fills = again, self.body(moved[:-1], facts)
        blocks, rest = transposer.blocks(widest, "rolled" if moved else "unrolled", facts)
        return (*fills, *blocks, *(each for loop in rest for each in self._edge(loop, facts)))

    def _edge(self, stmt: Stmt, facts: Facts) -> Body:
        """What is left beside transposed blocks."""
        if isinstance(stmt, For) and stmt.kind in VECTOR_KINDS:
            return self._loop(stmt, facts)
        return (with_scoped_bodies(stmt, inner_facts(stmt, facts), self.body),)

    def _loop(self, loop: For, facts: Facts) -> Body:
        extent = Poly.of(loop.stop) - loop.start
        if merged := self._merged(loop, facts):
            return self._loop(merged, facts)
        if synchronizes(loop.body) or any(isinstance(s, For) and s.kind in VECTOR_KINDS for s in statements(loop.body)):
            return self.body((_unrolled_if_short(loop, extent.constant),), facts)
        if pieces := self._cut_at_padding(loop, facts):
            return self.body(pieces, facts)
        loop = self._ended_by_guard(loop, facts)
        width, start = self._widest(loop.body), loop.start
        result: list[Stmt] = []
        while width > 1 and (left := Poly.of(loop.stop) - start).constant != 0:
            vectors = self.simplify(make.op("floordiv", make.op("max", left.expr(), 0), width), facts)
            result.extend(self._vectors(loop, start, vectors, width, facts))
            start = self.simplify(make.op("add", start, make.op("mul", vectors, width)), facts)
            width = 1 if left.constant is None else width // 2
        return (*result, *self.simplify.body((replace(loop, start=start, kind="serial"),), facts))

    def _ended_by_guard(self, loop: For, facts: Facts) -> For:
        """A CPU's long row stops where its guard would start to fail, and does not test every vector after that."""
        guard = loop.body[0] if len(loop.body) == 1 and not self.capabilities.is_gpu else None
        if (
            not isinstance(guard, If)
            or guard.otherwise
            or (trip_count(loop) or 0) <= _SHORT_ROW * self._widest(guard.body)
        ):
            return loop
        _, last = iterations_where(guard.condition, loop.var)
        if last is None:
            return loop
        return replace(loop, stop=self.simplify(make.op("min", loop.stop, last), facts), body=guard.body)

    def _cut_at_padding(self, loop: For, facts: Facts) -> Body:
        """A CPU's short row, in pieces that no constant edge crosses. A vector that did would go lane by lane."""
        start, stop = int_value(loop.start), int_value(loop.stop)
        is_plain = len(loop.body) == 1 and isinstance(loop.body[0], Store) and not self.capabilities.is_gpu
        if not is_plain or start is None or stop is None or stop - start > _SHORT_ROW * self._widest(loop.body):
            return ()
        ends = (iterations_where(at_least_zero(test.margin), loop.var) for test in interior.tests_in(loop.body))
        places = {int_value(end) for pair in ends for end in pair if end is not None}
        cuts = sorted(place for place in places if place is not None and start < place < stop)
        if not 0 < len(cuts) <= _MAX_CUTS:
            return ()
        bounds = itertools.pairwise(map(make.index, [start, *cuts, stop]))
        return self.simplify.body(tuple(replace(loop, start=first, stop=last) for first, last in bounds), facts)

    def _merged(self, loop: For, facts: Facts) -> For | None:
        """Two vector loops as one, where the inner is short and together they walk memory in order."""
        inner = loop.body[0] if len(loop.body) == 1 else None
        if (
            not isinstance(inner, For)
            or inner.kind not in VECTOR_KINDS
            or (loop.start, inner.start) != (make.ZERO, make.ZERO)
        ):
            return None
        if not 0 < (Poly.of(inner.stop).constant or 0) < self._widest(inner.body):
            return None
        var, extents = Var(loop.var.name, INDEX), [loop.stop, inner.stop]
        values = dict(zip((loop.var, inner.var), make.unflatten(var, extents), strict=True))
        stop = make.product(extents)
        body = self.simplify.body(substitute_in(inner.body, values), facts.within(var, make.ZERO, stop))
        in_order = VectorValues(var, 2, facts, self.simplify, self.capabilities).contiguous_base
        is_contiguous = all(in_order(access.args[0]) or not mentions(access, {var}) for access in _accesses(body))
        return For(var, make.ZERO, stop, body, loop.kind, loop.origin) if is_contiguous else None

    def _widest(self, body: Body) -> int:
        capabilities = self.capabilities
        if capabilities.has_vector_arithmetic:
            # `max_vector_lanes` counts lanes of 32 bits.
            if not capabilities.is_gpu and _is_narrow(body):
                lanes = 2 * capabilities.max_vector_lanes
                return min(lanes, _MAX_DEVICE_LANES) if capabilities.has_blocks else lanes
            is_wide = any(_is_wide(node, capabilities) for node in postorder(expressions(body)))
            return capabilities.max_vector_lanes // (2 if is_wide else 1)
        itemsize = max(
            (access.dtype.itemsize for access in _accesses(body) if access.buffer.scope != "local"), default=4
        )
        return min(capabilities.max_vector_lanes, capabilities.vector_bytes // itemsize)

    def _vectors(self, loop: For, start: Expr, count: Expr, width: int, facts: Facts) -> Body:
        """`count` vectors' worth of the loop's iterations."""
        if count is make.ZERO:
            return ()
        which = make.ZERO if count is make.ONE else Var(loop.var.name, INDEX)
        lane = Var("lane", INDEX)
        facts = facts.within(which, make.ZERO, count)
        body = substitute_in(
            loop.body, {loop.var: make.op("add", start, make.flatten([which, lane], [count, make.index(width)]))}
        )
        copies = {
            buffer: replace(buffer, shape=(make.op("mul", make.product(buffer.shape), width),))
            for buffer in (allocation.buffer for allocation in allocations(body))
        }

        def own_element(_: Buffer, indices: Sequence[Expr]) -> list[Expr]:
            """Buffers are flat by now. The lanes' copies of each element lie side by side."""
            return [make.op("add", make.op("mul", indices[0] if indices else make.ZERO, width), lane)]

        body = relocate(body, copies, own_element)
        lanes = _Lanes(self, loop, lane, width)
        body = self.simplify.body(body, lanes.within(facts))
        if not self.capabilities.has_vector_arithmetic:
            body = interior.same_in_all_lanes(body, lane, width)
        body = lanes.body(body, facts)
        if not isinstance(which, Var):
            return body
        return (_unrolled_if_short(For(which, make.ZERO, count, body, "serial", loop.origin), Poly.of(count).constant),)


class _Lanes:
    """Runs statements that mention a lane variable in all the lanes of one vector."""

    def __init__(self, vectorizer: _Vectorizer, loop: For, lane: Var, width: int) -> None:
        self._vectorizer, self._loop, self._lane, self._width = vectorizer, loop, lane, width
        self._simplify, self._capabilities = vectorizer.simplify, vectorizer.capabilities

    def within(self, facts: Facts) -> Facts:
        return facts.within(self._lane, make.ZERO, make.index(self._width))

    def body(self, body: Body, facts: Facts, may_branch: bool = True) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if not isinstance(stmt, Store) and not any(mentions(e, {self._lane}) for e in own_expressions(stmt)):
                result.append(with_scoped_bodies(stmt, inner_facts(stmt, facts), self.body))
            elif may_branch and (conditions := list(self._fast_paths(stmt, facts))):
                result.extend(self._branches(stmt, conditions, facts))
            else:
                result.extend(self._statement(stmt, facts))
        return tuple(result)

    def _fast_paths(self, stmt: Stmt, facts: Facts) -> Iterator[Expr]:
        """Conditions, the same in every lane, under which the statement is simpler."""
        tests = [test for test in interior.tests_in((stmt,)) if mentions(test.margin.expr(), {self._lane})]
        choices = [tests]
        if any(test.is_two_sided for test in tests):
            choices.append([test.flipped() if test.is_two_sided else test for test in tests])
        for choice in choices:
            margins = [
                interior.everywhere(t, [(self._lane, make.ZERO, make.index(self._width))], facts, self._simplify)
                for t in choice
            ]
            possible = [margin for margin in margins if margin is not None and not facts.positive(-margin)]
            in_range = make.all_of(map(at_least_zero, interior.strongest(possible, facts)))
            condition = self._simplify(make.op("and", in_range, self._alignment(stmt, facts.assume(in_range))), facts)
            if condition is not make.TRUE and condition is not make.FALSE:
                yield condition

    def _alignment(self, stmt: Stmt, facts: Facts) -> Expr:
        """What must be tested at run time for accesses to be aligned, on a target that needs that."""
        conditions: list[Expr] = []
        if not self._capabilities.has_vector_arithmetic and not any(isinstance(s, For) for s in statements((stmt,))):
            values, bases = self._values(facts), list[Expr]()
            for access in _accesses(self._simplify.body((stmt,), self.within(facts))):
                base = values.contiguous_base(access.args[0]) if access.buffer.scope != "local" else None
                if base is None or not base.is_pure or (aligned := values.alignment(base)) is make.FALSE:
                    continue
                # Where the padding of a shared array decides it, the threads of a warp would go different ways.
                if access.buffer.scope == "shared" and not any(var.is_from_host for var in variables(aligned)):
                    continue
                # An access that is a fixed few elements off an aligned one cannot be aligned too.
                if all(values.alignment(make.op("sub", base, other)) is not make.FALSE for other in bases):
                    conditions.append(aligned)
                    bases.append(base)
        return make.all_of(dict.fromkeys(conditions))

    def _branches(self, stmt: Stmt, conditions: Sequence[Expr], facts: Facts) -> Body:
        body = self._statement(stmt, facts) if self._is_masked(stmt, facts) else self._one_by_one(stmt, facts)
        lanes, is_host = (self._lane, make.ZERO, make.index(self._width)), not self._capabilities.has_blocks
        if is_host and (tail := masked_tail(stmt, lanes, self._values(facts), facts, self._simplify)):
            body = tail[1:] if tail[0] is make.TRUE else (If(tail[0], tail[1:], body),)
        for condition in reversed(conditions):
            fast = facts.assume(condition)
            body = (If(condition, self.body(self._simplify.body((stmt,), self.within(fast)), fast, False), body),)
        return body

    def _is_masked(self, stmt: Stmt, facts: Facts) -> bool:
        """Whether its tests only choose between values that every lane may compute, as a causal mask's do."""
        if self._capabilities.is_gpu or not isinstance(stmt, Store) or not self._capabilities.has_vector_arithmetic:
            return False
        values = self._values(facts)
        is_contiguous = values.address(stmt.buffer, stmt.indices[0]) is not None
        return is_contiguous and not any(
            is_op(node, "pack") and not node.is_pure for node in postorder([values.vector(stmt.value)])
        )

    def _one_by_one(self, stmt: Stmt, facts: Facts, is_unrolled: bool = False) -> Body:
        if _tests_symbolic_size(stmt) and (rolled := self._rolled(stmt, facts)):
            return rolled
        # An array stays in registers only while its indices are constants.
        local = {access.buffer for access in _accesses((stmt,)) if access.buffer.scope == "local"}
        has_registers = not local <= self._vectorizer.in_memory
        kind: LoopKind = "rolled" if local else "serial"
        if is_unrolled or has_registers:
            kind = "unrolled"
        return (For(self._lane, make.ZERO, make.index(self._width), (stmt,), kind, self._loop.origin),)

    def _rolled(self, stmt: Stmt, facts: Facts) -> Body | None:
        """A loop over the lanes, for a CPU. None unless it touches one whole vector of each array in registers."""
        if self._capabilities.is_gpu or not all(isinstance(each, If | Store) for each in statements((stmt,))):
            return None
        local = [access for access in dict.fromkeys(_accesses((stmt,))) if access.buffer.scope == "local"]
        held = {a.buffer for a in local if mentions(a, {self._lane})} - self._vectorizer.in_memory
        values, vectors = self._values(facts), dict[Buffer, Expr]()
        for access in (access for access in local if access.buffer in held):
            address = values.address(access.buffer, access.args[0])
            if address is None or access.buffer in vectors or not values.is_always_readable(access):
                return None
            vectors[access.buffer] = address
        loop = For(self._lane, make.ZERO, make.index(self._width), (stmt,), "rolled", self._loop.origin)
        guards = make.conjuncts(stmt.condition) if isinstance(stmt, If) and not stmt.otherwise else ()
        stops = [stop for guard in guards if guard.is_pure and (stop := iterations_where(guard, self._lane)[1])]
        has_lanes = self._simplify(make.all_of(make.op("lt", 0, stop) for stop in stops), facts)
        return guarded(has_lanes, edges.lanes_in_memory(loop, vectors))

    def _values(self, facts: Facts) -> VectorValues:
        return VectorValues(self._lane, self._width, self.within(facts), self._simplify, self._capabilities)

    def _note(self, obstacle: str | None) -> None:
        if obstacle is None:
            self._vectorizer.honoured.add(self._loop.var)
        else:
            self._vectorizer.obstacles[self._loop.var] = self._loop, obstacle

    def _statement(self, stmt: Stmt, facts: Facts) -> Body:
        store = self._as_store(stmt, facts)
        if store is None:
            if not all(expr.is_pure for expr in own_expressions(stmt)) or isinstance(stmt, For):
                self._vectorizer.divergent[self._loop.var] = self._loop
            return self._one_by_one(stmt, facts)
        values = self._values(facts)
        value, address = values.vector(store.value), values.address(store.buffer, store.indices[0])
        branches = [node for node in postorder([value]) if is_op(node, "pack") and node.has_branch]
        is_long = branches and (_tests_symbolic_size(stmt) or size_of(branches) > _MAX_BRANCH_NODES)
        if is_long and (rolled := self._rolled(stmt, facts)):
            return rolled
        has_vectors = address or any(isinstance(node, Load) and node.dtype.lanes > 1 for node in postorder([value]))
        if self._capabilities.has_vector_arithmetic or has_vectors:
            self._note(None)
        else:
            if any(access.buffer.scope != "local" and mentions(access, {self._lane}) for access in _accesses((store,))):
                self._note(
                    "this target has vector loads and stores only, and none of its accesses is contiguous and aligned"
                )
            return self._one_by_one(store, facts, is_unrolled=True)
        if address is not None:
            return (Store(store.buffer, (address,), value, store.origin),)
        return self._scatter(store, value, values)

    def _as_store(self, stmt: Stmt, facts: Facts) -> Store | None:
        """An update of each lane's own local element, where a test of data passes, stores the old value or the new."""
        if isinstance(stmt, Store):
            return stmt
        if not isinstance(stmt, If) or stmt.otherwise or len(stmt.body) != 1:
            return None
        if not isinstance(store := stmt.body[0], Store):
            return None
        old = Load(store.buffer, store.indices)
        if store.buffer.scope != "local" or not store.indices or not mentions(store.value, {old}):
            return None
        # A lane that a guard turns off has no element of its own.
        is_guarded = any(part.is_pure for part in make.conjuncts(stmt.condition))
        exists = self._simplify(make.in_range(store.indices[0], store.buffer.shape[0]), self.within(facts))
        if is_guarded or exists is not make.TRUE or not self._values(facts).contiguous_base(store.indices[0]):
            return None
        return replace(store, value=make.select(stmt.condition, store.value, old))

    def _scatter(self, store: Store, value: Expr, values: VectorValues) -> Body:
        """Statements share nothing, so the vectors that the lanes come from get variables."""
        vectors = [] if is_op(value, "broadcast") else [value]
        if is_op(value, "pack") and store.buffer.scope == "local" and not value.has_branch:
            vectors = [node for node in postorder(value.args) if isinstance(node, Load) and node.dtype.lanes > 1]
        lets = [Let(Var(name_for(each), each.dtype), each) for each in vectors]
        value = substitute(value, {let.value: let.var for let in lets})
        stores = [
            Store(store.buffer, (values.at(store.indices[0], k),), make.lane(value, k), store.origin)
            for k in range(self._width)
        ]
        return (*lets, *stores)
