"""Runs each loop that has the pragma "tensor_core" on matrix instructions.

The loop must hold just `sums[...] += a * b`, for a tile of sums in each thread, and `a` and `b` in shared memory. Each
lane of a warp must have the rows and the columns that one of the target's instructions gives it. The instructions then
leave every sum where the plain loop would, so the code around it does not change.

No layout is stated here. Each bit of an element's place is followed from the load that brings it, through the factor's
fragment, to the sums' fragment. That tells which lane and iteration of the plain loop would have read the element.

A left factor stays in registers if each lane has itself computed the elements that the instruction wants from it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgen._compiler.passes.fit.held_factors import HeldFactor, in_words
from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._compiler.passes.fit.widening import unwidened
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import inner_facts, kernel_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX, UINT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.instructions import Instruction
from kernelgen._core.ir.operations import FUSABLE
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import VECTOR_KINDS, Allocate, Body, Evaluate, For, Stmt, Store
from kernelgen._core.ir.walk import loads, mentions, own_expressions, statements, substitute
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._core.target.instructions import WARP_LOADS, Fragment, MatrixInstruction
from kernelgen._language.schedule.operands import has_effects

_WORD_BITS = 32
# A variable and the step that some bit adds to it.
_Place = tuple[Var, int]


class _UnsuitableError(Exception):
    """Says why a loop stays plain."""


def use_tensor_cores(kernel: Kernel, facts: Facts, capabilities: Capabilities) -> Kernel:
    if not any(isinstance(stmt, For) and stmt.kind == "matrix" for stmt in statements(kernel.body)):
        return kernel

    held: list[HeldFactor] = []

    def visit(body: Body, known: Facts, around: tuple[Stmt, ...]) -> Body:
        result = []
        for stmt in body:
            if isinstance(stmt, For) and stmt.kind == "matrix":
                try:
                    product = _on_tensor_cores(stmt, kernel, known, around, capabilities)
                    result.append(product.build())
                    held.extend([product.held] if product.held else [])
                    continue
                except _UnsuitableError as why:
                    stmt.origin.warn(f"{stmt.var.name} stays a plain loop, because {why}.")
            if isinstance(stmt, Store) and stmt.buffer.scope == "shared":
                # A factor that was widened and narrowed again is a plain copy.
                result.append(replace(stmt, value=unwidened(stmt.value)))
                continue
            plain = replace(stmt, kind="serial") if isinstance(stmt, For) and stmt.kind == "matrix" else stmt
            inside = functools.partial(visit, around=(*around, stmt))
            result.append(with_scoped_bodies(plain, inner_facts(stmt, known), inside))
        return tuple(result)

    body = visit(kernel.body, kernel_facts(kernel, facts), ())
    for factor in held:
        body = factor.in_registers(body)
    return replace(kernel, body=body)


def _on_tensor_cores(loop: For, kernel: Kernel, facts: Facts, around: Body, capabilities: Capabilities) -> _WarpProduct:
    tile, store = _nest(loop)
    factors = _factors(store)
    dtypes = [each.dtype for each in factors]
    suited = [
        each for each in capabilities.instructions if each.is_warp_product and each.dtypes[2] == store.buffer.dtype
    ]
    if not (suited := [each for each in suited if list(each.dtypes[:2]) in (dtypes, dtypes[::-1])]):
        names = " and ".join(map(str, dict.fromkeys(dtypes)))
        raise _UnsuitableError(f"the target has no matrix instructions for {names}")
    is_shared = all(isinstance(e, Load) and e.buffer.scope == "shared" for e in factors)
    if not is_shared or store.buffer.scope != "local" or not all(i.is_pure for e in factors for i in e.args):
        raise _UnsuitableError("the factors must be plain reads of shared memory, and the sums local")
    for instruction in suited:
        warps = _Warps(kernel, facts, around, instruction)
        for left, right in itertools.permutations(map(warps, factors)):
            is_apart = not (mentions(left, warps.along("n")) or mentions(right, warps.along("m")))
            if is_apart and (left.dtype, right.dtype) == instruction.dtypes[:2]:
                return _WarpProduct(loop, tile, store, {"m": left, "n": right}, warps, kernel)
    rows, columns = (_spelled(suited[0].sums, axis) for axis in "mn")
    raise _UnsuitableError(f"a thread's rows must depend on its {rows} alone, and its columns on its {columns}")


def _spelled(sums: Fragment, axis: str) -> str:
    """The part of a lane's number that moves it along an axis."""
    bits = [place for place, bit in enumerate(sums.lanes.split()) if bit[0] == axis] or [0]
    above = f" % {2 << bits[-1]}" if bits[-1] < len(sums.lanes.split()) - 1 else ""
    return "lane" + above + (f" // {1 << bits[0]}" if bits[0] else "")


class _Warps:
    """Spells indices in terms of a thread's warp, and of the digits of its lane that choose rows and columns."""

    def __init__(self, kernel: Kernel, facts: Facts, around: Body, instruction: MatrixInstruction) -> None:
        self.instruction, lanes = instruction, instruction.threads
        self.thread, count = linear_index(kernel.thread_axes)
        threads = int_value(count)
        if threads is None or threads % lanes:
            raise _UnsuitableError(f"the threads of a block do not make whole warps of {lanes}")
        self.facts, self.simplify = facts, Simplifier()
        self.warp = self.variable("warp", threads // lanes)
        # For each bit of the sums that lanes tell apart.
        self.places: dict[str, _Place] = {}
        number = Poly.of(self.warp) * lanes
        for axis, run in itertools.groupby(instruction.sums.lanes.split(), lambda bit: bit[0]):
            digit = self.variable(axis, 1 << len(bits := list(run)))
            number += Poly.of(digit) * (1 << len(self.places))
            self.places |= {bit: (digit, 1 << place) for place, bit in enumerate(bits)}
        axes = kernel.thread_axes[::-1]
        indices = make.unflatten(number.expr(), [axis.extent for axis in axes])
        self._threads = dict(zip((axis.var for axis in axes), indices, strict=True))
        for stmt in around:
            own = list(map(self, own_expressions(stmt)))
            is_uniform = not any(mentions(each, self.along("mn")) for each in own) and not has_effects(own)
            is_uniform &= all(load.buffer.scope == "global" for load in loads(*own))
            if not is_uniform or (isinstance(stmt, For) and stmt.kind in VECTOR_KINDS):
                raise _UnsuitableError("the lanes of a warp do not reach it together")

    def along(self, axes: str) -> set[Var]:
        return {digit for bit, (digit, _) in self.places.items() if bit[0] in axes}

    def variable(self, name: str, extent: int) -> Var:
        self.facts = self.facts.within(var := Var(name, INDEX), make.ZERO, make.index(extent))
        return var

    def __call__(self, expr: Expr) -> Expr:
        return self.simplify(substitute(expr, self._threads), self.facts)


class _LoadedFactor(NamedTuple):
    """One factor, in the registers of a warp."""

    loading: Body
    # How many instructions it feeds.
    uses: int
    # For the instruction that `which` counts: its words, and for each value of the sums, the loops of the plain tile.
    which: Var
    words: list[Expr]
    tile: list[dict[Var, Expr]]


class _WarpProduct:
    def __init__(
        self, loop: For, tile: list[For], store: Store, factors: dict[str, Expr], warps: _Warps, kernel: Kernel
    ) -> None:
        self._loop, self._store, self._factors, self._warps = loop, store, factors, warps
        self._instruction = warps.instruction
        self._tile = {axis: [lp for lp in tile if mentions(e, {lp.var})] for axis, e in factors.items()}
        sums = Load(store.buffer, store.indices)
        is_tile = all(mentions(sums, {lp.var}) and (lp in self._tile["m"]) != (lp in self._tile["n"]) for lp in tile)
        if not is_tile or mentions(sums, {loop.var}):
            raise _UnsuitableError("each loop inside it must run over either the rows or the columns of the product")
        self._steps, left_over = divmod(_count([loop]), depth := self._instruction.shape[2])
        if left_over:
            raise _UnsuitableError(f"its extent must be a multiple of {depth}")
        self._step = warps.variable(f"{loop.var.name}.step", self._steps)
        # What each bit of the instruction's depth adds to the loop's. Any order gives the same sums.
        self._depths = {f"k{1 << place}": 1 << place for place in range(depth.bit_length() - 1)}
        self.held = HeldFactor.of(factors["m"], loop, kernel, warps)

    def build(self) -> Stmt:
        if self.held:
            natural = self._depths
            for steps in itertools.permutations(natural.values()):
                self._depths = dict(zip(natural, steps, strict=True))
                if left := self._held_operand(self.held):
                    with contextlib.suppress(_UnsuitableError):
                        return self._multiply(left)
            self.held, self._depths = None, natural
        return self._multiply(self._operand("left", "m", self._instruction.left))

    def _multiply(self, left: _LoadedFactor) -> Stmt:
        right = self._operand("right", "n", self._instruction.right)
        sums = [
            Address(self._store.buffer, [substitute(index, row | column) for index in self._store.indices], True)
            for row, column in zip(left.tile, right.tile, strict=True)
        ]
        product = Evaluate(Instruction.of(self._instruction.name, *sums, *left.words, *right.words), self._loop.origin)
        products = self._unrolled(left.which, left.uses, self._unrolled(right.which, right.uses, product))
        return self._unrolled(self._step, self._steps, *left.loading, *right.loading, products)

    def _held_operand(self, held: HeldFactor) -> _LoadedFactor | None:
        """None unless each lane has the elements of its own fragment."""
        warps, fragment, sums = self._warps, self._instruction.left, self._instruction.sums
        own = [bit for bit in sums.values.split() if bit[0] == "m"]
        uses, left_over = divmod(_count(self._tile["m"]), 1 << len(own))
        which, depth = warps.variable("row", uses), Poly.of(self._step) * self._instruction.shape[2]
        for bit, other in zip(fragment.lanes.split(), sums.lanes.split(), strict=True):
            digit, step = warps.places[other]
            if bit[0] == "k":
                depth += Poly.of(make.op("floormod", make.op("floordiv", digit, step), 2)) * self._depths[bit]
            elif bit != other:
                return None
        elements = []
        for value in range(fragment.count):
            ones = [bit for place, bit in enumerate(fragment.values.split()) if value >> place & 1]
            place = _values(self._tile["m"], _number(which, 1, own, fragment.values, value))
            place[self._loop.var] = (depth + sum(self._depths.get(bit, 0) for bit in ones)).expr()
            if left_over or (element := held.element(substitute(self._factors["m"], place), warps)) is None:
                return None
            elements.append(element)
        rows = [_values(self._tile["m"], _number(which, 1, own, sums.values, v)) for v in range(sums.count)]
        return _LoadedFactor((), uses, which, in_words(elements), rows)

    def _operand(self, name: str, axis: str, fragment: Fragment) -> _LoadedFactor:
        """Tries the ways of loading it, until each lane points to an aligned run."""
        warps, factor, origin = self._warps, self._factors[axis], self._loop.origin
        assert isinstance(factor, Load)
        sums, per_word = self._instruction.sums.values.split(), _WORD_BITS // factor.dtype.bits
        for load, loaded, values, own in _ways(fragment, factor.dtype.bits, [bit for bit in sums if bit[0] == axis]):
            shared, words = loaded.count // fragment.count, loaded.count // per_word
            groups, left_over = divmod(_count(self._tile[axis]), 1 << len(own))
            if left_over:
                side = self._instruction.shape["mn".index(axis)] * shared
                raise _UnsuitableError(f"the rows and columns of a warp must be multiples of {side}")
            group, pointer = warps.variable("group", groups), warps.variable("pointer", self._instruction.threads)
            along = warps.variable("along", loaded.count)
            sources = f"{loaded.lanes} {loaded.values}".split()
            targets = dict(zip(sources, [*fragment.lanes.split(), *values], strict=True))
            place = self._reader(axis, targets, own, group, {"m": pointer, "k": along})
            indices = [warps.simplify(substitute(index, place), warps.facts) for index in factor.args]
            first = [substitute(index, {along: make.ZERO}) for index in indices]
            offset = make.op("floormod", make.flatten(first, factor.buffer.shape), loaded.count)
            is_run = first[:-1] == indices[:-1] and Poly.of(indices[-1]) - first[-1] == Poly.of(along)
            if not is_run or warps.simplify(offset, warps.facts) is not make.ZERO:
                continue
            registers = Buffer(f"{name}.fragments", UINT32, (make.index(groups * words),), "local")
            parts = make.unflatten(warps.thread, [make.ONE, make.index(self._instruction.threads)])
            lane = dict(zip((warps.warp, pointer), parts, strict=True))
            source = Address(factor.buffer, [substitute(index, lane) for index in first], False)
            call = Instruction.of(load, Address(registers, [make.op("mul", group, words)], True), source)
            loading = Allocate(registers, origin), self._unrolled(group, groups, Evaluate(call, origin))

            which = Var("row" if axis == "m" else "column", INDEX)
            held = [_number(which, shared, values, fragment.values, v) for v in range(0, fragment.count, per_word)]
            kept = [_number(which, shared, own, self._instruction.sums.values, v) for v in range(1 << len(sums))]
            taken: list[Expr] = [Load(registers, [make.op("floordiv", value, per_word)]) for value in held]
            return _LoadedFactor(
                loading, groups * shared, which, taken, [_values(self._tile[axis], each) for each in kept]
            )
        run = 4 * per_word
        raise _UnsuitableError(f"a warp does not read {factor.buffer.name} in aligned runs of {run} elements")

    def _reader(
        self, axis: str, targets: dict[str, str], own: Sequence[str], group: Var, sources: dict[str, Var]
    ) -> dict[Var, Expr]:
        """The lane and the iteration of the plain loop that read an element. `targets` renames each bit of a load."""
        kept, depth = Var("kept", INDEX), self._loop.var
        places = self._warps.places | {bit: (kept, 1 << place) for place, bit in enumerate(own)}
        totals = {kept: Poly.of(group) * (1 << len(own)), depth: Poly.of(self._step) * self._instruction.shape[2]}
        for source, target in targets.items():
            var, step = (depth, self._depths[target]) if target[0] == "k" else places[target]
            bit = make.op("floormod", make.op("floordiv", sources[source[0]], int(source[1:])), 2)
            totals[var] = totals.get(var, Poly.of(0)) + Poly.of(bit) * step
        values = {var: self._warps.simplify(total.expr(), self._warps.facts) for var, total in totals.items()}
        return _values(self._tile[axis], values.pop(kept)) | values

    def _unrolled(self, var: Var, extent: int, *body: Stmt) -> Stmt:
        return For(var, make.ZERO, make.index(extent), body, "unrolled", self._loop.origin)


def _ways(fragment: Fragment, bits: int, kept: list[str]) -> Iterator[tuple[str, Fragment, list[str], Sequence[str]]]:
    """A load; what each bit of a value that it gives a lane stands for; and the same for the lane's rows or columns.

    One load may feed several instructions, which the bits x1, x2, ... tell apart. Those are free to go anywhere.
    """
    values = fragment.values.split()
    for (name, size), loaded in WARP_LOADS.items():
        if size == bits and loaded.count >= fragment.count:
            spare = [f"x{1 << place}" for place in range(len(loaded.values.split()) - len(values))]
            for cut in range(len(values), (_WORD_BITS // bits).bit_length() - 2, -1) if spare else [0]:
                for own in itertools.permutations([*kept, *spare]):
                    yield name, loaded, [*values[:cut], *spare, *values[cut:]], own


def _number(which: Var, shared: int, bits: Sequence[str], names: str, value: int) -> Expr:
    """Where a value of instruction `which` is among all of a lane's. Those of one load are numbered by `bits`."""
    ones = {name for place, name in enumerate(names.split()) if value >> place & 1}
    total = Poly.of(make.op("floordiv", which, shared)) * (1 << len(bits))
    for place, bit in enumerate(bits):
        is_set = make.op("floormod", make.op("floordiv", which, int(bit[1:])), 2) if bit[0] == "x" else int(bit in ones)
        total += Poly.of(is_set) * (1 << place)
    return total.expr()


def _nest(loop: For) -> tuple[list[For], Store]:
    """The loops inside a loop, and the one store inside those."""
    *loops, store = statements((loop,))
    nest = [each for each in loops if isinstance(each, For) and len(each.body) == 1 and each.start is make.ZERO]
    if nest != loops or not isinstance(store, Store) or not all(int_value(each.stop) for each in nest):
        raise _UnsuitableError("it holds a guard, another stage or a loop of unknown extent. Pad it to whole tiles")
    return nest[1:], store


def _factors(store: Store) -> list[Expr]:
    old, value = Load(store.buffer, store.indices), store.value
    is_sum = is_op(value, "add") and value.args[0] is old and is_op(value.args[1], "mul", FUSABLE)
    factors = [factor.args[0] for factor in value.args[1].args if is_op(factor, "cast")] if is_sum else []
    if len(factors) != 2 or any(factor.dtype.bits >= _WORD_BITS for factor in factors):
        raise _UnsuitableError("it does not sum products of two values of 8 or 16 bits")
    return factors


def _count(loops: Sequence[For]) -> int:
    return math.prod(int_value(loop.stop) or 0 for loop in loops)


def _values(loops: Sequence[For], iteration: Expr) -> dict[Var, Expr]:
    """The variables of a nest in one of its iterations."""
    return dict(zip((lp.var for lp in loops), make.unflatten(iteration, [lp.stop for lp in loops]), strict=True))
