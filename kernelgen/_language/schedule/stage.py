"""The primitives that schedule one stage. Each checks what it can see when it is called."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, int_value
from kernelgen._core.ir.printer import format_access
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.schedule import merging
from kernelgen._language.schedule.phases import find_phases, split_phases
from kernelgen._language.schedule.plan import Attachment, Mark, Plan, Request, refuse, refusing
from kernelgen._language.schedule.relations import Fuse, Relation, Split, split_extents
from kernelgen._language.schedule.trace import recorded
from kernelgen._language.schedule.words import Words, word_types
from kernelgen._language.tensor import arithmetic
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.expression import index_of, operand
from kernelgen._language.tensor.extern import TensorIntrin, intrinsic_of
from kernelgen._language.tensor.tensor import Operation, Tensor, buffer_of, operation_of
from kernelgen._language.tensor.wording import listing, shown
from kernelgen.errors import DefinitionError

MAX_LOOPS, MAX_STAGES = 64, 16
_SCOPES = ("global", "shared", "shared.dyn", "warp", "local")
# With the type of value that each takes.
_PRAGMAS: dict[str, type | None] = {
    "auto_unroll_max_step": int,
    "unroll_explicit": int,
    "import_c": str,
    "tensor_core": None,
    "parallel_launch_point": None,
    "parallel_barrier_when_finish": None,
    "parallel_stride_pattern": None,
    "streaming_stores": None,
}
_REFUSED_PRAGMAS = {
    "import_llvm": 'kernelgen generates C, and cannot import LLVM IR. Give the function\'s source to "import_c".',
    "debug_skip_region": "Skipping a loop would change the answer.",
}


def describe_call(receiver: str, primitive: str, *args: object, **options: object) -> Origin:
    """The user's line, and the call as they might have written it."""

    def spell(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        if isinstance(value, Tensor | Operation):
            return value.name
        return "<array>" if isinstance(value, np.ndarray) and value.ndim else repr(value)

    words = [*map(spell, args), *(f"{name}={spell(value)}" for name, value in options.items() if value is not None)]
    return user_origin(f"{receiver}.{primitive}({', '.join(words)})")


def parse_scope(scope: object, origin: Origin) -> str:
    spelling = str(scope).strip().lower() or "global"
    if spelling not in _SCOPES:
        raise refuse(origin, f"{scope!r} is not a storage scope.", f"Use {listing(list(_SCOPES))}.")
    return spelling


class Stage:
    """The loops and the place of one operation in a schedule: `s[tensor]`."""

    def __init__(self, plan: Plan, schedule: Any) -> None:
        self._plan, self._schedule = plan, schedule

    @property
    def op(self) -> Any:
        """The stage's operation, as `cache_read`, `cache_write` and `rfactor` have left it."""
        return operation_of(self._plan.producer)

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """The loops, outermost first."""
        return [axis.public for axis in self._plan.leaves]

    def __repr__(self) -> str:
        return f"s[{self._plan.name}]"

    @recorded
    def split(
        self, parent: IterVar, factor: object = None, nparts: object = None, *, names: Sequence[str] | None = None
    ) -> tuple[IterVar, IterVar]:
        """Makes two loops of one: an inner one of `factor` iterations, or an outer one of `nparts`.

        ```text
        for i in range(100):        for i.outer in range(13):
            C[i] = ...        ->        for i.inner in range(8):
                                            if i.outer*8 + i.inner < 100: C[...] = ...
        ```

        `names`, such as `("row_block", "row")`, are what source and messages call the two loops.
        """
        origin = self._call("split", parent, factor=factor, nparts=nparts)
        if (factor is None) == (nparts is None):
            raise refuse(origin, "A split needs exactly one of factor= and nparts=.")
        size = _positive_size(nparts if factor is None else factor, origin)
        axis = axis_of(parent)
        axis = axis if axis and axis in self._plan.mixed else self._plan.leaf(parent, origin)
        outer, inner = self._split(axis, size, nparts is None, _checked_names(names, 2, origin), origin)
        return outer.public, inner.public

    @recorded
    def fuse(self, *axes: IterVar, name: str | None = None) -> IterVar:
        """Makes one loop of adjacent ones, which is called `name`. A single loop is given back as it is.

        ```text
        for i in range(4):             for i.j.fused in range(20):
            for j in range(5):   ->        C[i.j.fused // 5, i.j.fused % 5] = ...
                C[i, j] = ...
        ```
        """
        origin, plan = self._call("fuse", *axes), self._plan
        parents = sorted(self._distinct_leaves(self._unmixed(axes), origin), key=plan.leaves.index)
        if len(parents) == 1:
            return parents[0].public
        spanned = plan.leaves[plan.leaves.index(parents[0]) :][: len(parents)] if parents else []
        if between := [axis.name for axis in spanned if axis not in parents]:
            raise refuse(
                origin, f"Only adjacent loops can be fused, and {between[0]} lies between these.", "Use reorder first."
            )
        name = ".".join([*(axis.name for axis in parents), "fused"]) if name is None else checked_name(name, origin)
        fused = _derived_axis(name, parents, make.product(axis.extent for axis in parents))
        if len({axis.kind for axis in parents}) > 1:
            self._check_replaceable(parents, 0, origin)
            plan.mixed[fused] = tuple(parents)
        else:
            self._relate(Fuse(tuple(parents), (fused,)), origin)
        return fused.public

    @recorded
    def reorder(self, *axes: IterVar) -> None:
        """Puts some loops in the given order, in the places that they held."""
        origin = self._call("reorder", *axes)
        chosen = self._distinct_leaves(self._unmixed(axes), origin)
        if chosen != sorted(chosen, key=self._plan.leaves.index):
            self._keep_steps_in_order(chosen[0], origin)
        order = iter(chosen)
        self._plan.leaves = [next(order) if axis in chosen else axis for axis in self._plan.leaves]

    @recorded
    def tile(
        self,
        x_parent: IterVar,
        y_parent: IterVar,
        x_factor: object,
        y_factor: object,
        *,
        names: Sequence[str] | None = None,
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Splits two loops, and gives `x_outer, y_outer, x_inner, y_inner` in that order of nesting, and of `names`."""
        origin = self._call("tile", x_parent, y_parent, x_factor, y_factor)
        x, y = self._distinct_leaves([x_parent, y_parent], origin)
        x_size, y_size = _positive_size(x_factor, origin), _positive_size(y_factor, origin)
        self._check_replaceable([x, y], 2, origin)
        names = _checked_names(names, 4, origin)
        x_outer, x_inner = self._split(x, x_size, True, names[::2], origin)
        y_outer, y_inner = self._split(y, y_size, True, names[1::2], origin)
        tiled = x_outer.public, y_outer.public, x_inner.public, y_inner.public
        self.reorder(*tiled)
        return tiled

    @recorded
    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Runs a loop's iterations on the blocks, threads or virtual threads of a `thread_axis`.

        Binding a reduction axis to `threadIdx` reduces across the threads.
        """
        origin, plan = self._call("bind", ivar, thread_ivar), self._plan
        axis, thread = plan.leaf(ivar, origin), axis_of(thread_ivar)
        if thread is None or thread.kind != "thread":
            raise refuse(
                origin,
                f"{shown(thread_ivar, opens=True)} is not a thread axis.",
                'Make one with te.thread_axis("threadIdx.x").',
            )
        mark = Mark("bound", origin, thread.tag)
        self._keep_steps_in_order(axis, origin)
        if axis.is_reduction and mark.is_block:
            raise self._races(axis, origin, f"bind {{}} to {thread.tag}")
        for other, earlier in plan.marks.items():
            if other is axis and earlier.tag not in ("", mark.tag):
                raise refuse(
                    origin,
                    f"{axis.name} is already bound to {earlier.tag}, by {earlier.origin}.",
                    "Split it to use both.",
                )
            if other is not axis and earlier.tag == mark.tag and not mark.is_virtual:
                raise refuse(
                    origin,
                    f"{mark.tag} already runs {other.name} of {plan.name}, "
                    "so only points where the two are equal would be computed.",
                    f"Fuse {other.name} and {axis.name} and bind the result, or use another tag.",
                )
        plan.marks[axis] = mark

    @recorded
    def vectorize(self, var: IterVar) -> None:
        """Runs a loop's iterations in the lanes of vectors. Its extent need not be the vector width."""
        self._hint("vectorize", "vectorized", var)

    @recorded
    def unroll(self, var: IterVar) -> None:
        """Asks for a loop of constant extent to be unrolled."""
        self._hint("unroll", "unrolled", var)

    @recorded
    def parallel(self, var: IterVar) -> None:
        """Runs a loop's iterations on all cores; on a device, each is a work-group."""
        self._hint("parallel", "parallel", var)

    @recorded
    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Computes this stage inside a loop of a consumer, just the part that the iteration needs."""
        origin = self._call("compute_at", parent, scope)
        self._plan.computed(origin)
        if not isinstance(parent, Stage) or parent._schedule is not self._schedule:
            raise refuse(
                origin,
                f"{shown(parent, opens=True)} is not a stage of this schedule.",
                "Pass s[tensor], for a tensor that reads this one.",
            )
        if parent is self:
            raise refuse(
                origin,
                f"{self._plan.name} cannot be computed inside its own loops.",
                "Use a loop of a stage that reads it.",
            )
        loop = plan_of(parent).leaf(plan_of(parent).unmixed(scope)[-1], origin)
        self._plan.attachment = Attachment(plan_of(parent), loop, origin)
        self._plan.inlined_by = None

    @recorded
    def compute_inline(self) -> None:
        """Stores nothing: every reader computes the element that it needs."""
        origin, plan = self._call("compute_inline"), self._plan
        if plan.is_input:
            return
        if plan.computed(origin).reduction is not None:
            raise refuse(
                origin,
                f"{plan.name} is a reduction, which needs a loop of its own and so cannot be inlined.",
                f"Use s[{plan.name}].compute_at to compute it inside its consumer.",
            )
        if plan.is_output:
            raise refuse(
                origin,
                f"{plan.name} is an output of the schedule, so it must be stored.",
                "Inline only the stages before it.",
            )
        plan.attachment, plan.inlined_by = None, origin

    @recorded
    def write_out(self) -> None:
        """Writes a short reduction as one expression, which has no loop over its terms and so can be inlined.

        ```text
        R[i] = sum(D[i, k] for k in range(3))   ->   R[i] = 0 + D[i, 0] + D[i, 1] + D[i, 2]
        ```
        """
        merging.write_out(self._plan, self._call("write_out"))

    @recorded
    def compute_root(self) -> None:
        """Computes the whole stage in a kernel of its own, which is the default."""
        self._plan.attachment = self._plan.inlined_by = None

    @recorded
    def set_scope(self, scope: str) -> None:
        """Keeps an attached stage in "local" (one thread's), "shared" (one block's) or "global" memory.

        "shared.dyn" is shared memory that is sized at the launch. "warp" is shared along threadIdx.x alone.
        """
        origin = self._call("set_scope", scope)
        known = parse_scope(scope, origin)
        if known != "global":
            self._plan.computed(origin)
        self._plan.scope = known, origin

    @recorded
    def set_store_predicate(self, predicate: object) -> None:
        """Chooses which thread stores a value that several hold. None is needed: one is chosen anyway."""
        origin = self._call("set_store_predicate", predicate)
        self._plan.computed(origin)
        with refusing(origin):
            self._plan.store_predicate = arithmetic.condition(operand(predicate)), origin

    @recorded
    def pragma(self, var: IterVar, pragma_type: str, pragma_value: object = None) -> None:
        """Gives a hint for a loop and what is inside it.

        "auto_unroll_max_step" unrolls inner loops of up to that many statements, and "unroll_explicit"
        writes unrolled loops out. "import_c" supplies source for `call_extern`. On a host's cores,
        "parallel_launch_point" keeps one team of threads for all the parallel loops, which wait for
        each other as "parallel_barrier_when_finish" asks; "parallel_stride_pattern" deals a loop's
        iterations to the threads in turn. On a CPU, "streaming_stores" writes the kernel's output past the cache.
        "tensor_core" runs a reduction loop on matrix instructions.
        """
        origin = self._call("pragma", var, pragma_type)
        axis = self._plan.leaf(self._plan.unmixed(var)[0], origin)
        name = str(pragma_type).strip().lower().removeprefix("pragma_")
        if name in _REFUSED_PRAGMAS:
            raise refuse(origin, _REFUSED_PRAGMAS[name])
        if name not in _PRAGMAS:
            origin.warn(f"There is no pragma {pragma_type!r}, so it is ignored.", f"Use {listing(list(_PRAGMAS))}.")
            return
        if name == "tensor_core" and not axis.is_reduction:
            raise refuse(origin, f"{axis.name} is not a reduction axis.", "Mark the innermost loop of the sum.")
        if _PRAGMAS[name] is int:
            pragma_value = whole_number(
                1 if pragma_value is None and name == "unroll_explicit" else pragma_value, 0, origin
            )
        elif _PRAGMAS[name] is str and not isinstance(pragma_value, str):
            raise refuse(origin, f"This pragma takes C source as a string, not {shown(pragma_value)}.")
        self._plan.pragmas.append(Request(axis, (name, pragma_value), origin))

    @recorded
    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pads an attached stage, so that the stride of `axis` is `offset` more than a multiple of `factor`."""
        origin = self._call("storage_align", axis, factor, offset)
        axes, found = self._plan.computed(origin).axes, axis_of(axis)
        if found is None or found not in axes:
            dimensions = listing([each.name for each in axes])
            raise refuse(
                origin,
                f"{shown(axis, opens=True)} is not a dimension of {self._plan.name}.",
                f"Use {dimensions}, from its op.axis.",
            )
        alignment = whole_number(factor, 1, origin), whole_number(offset, 0, origin)
        self._plan.alignments[axes.index(found)] = Request(found, alignment, origin)

    @recorded
    def storage_layout(self, *indices: object) -> None:
        """Stores each element of an attached stage at `indices`, which are expressions of its `op.axis`.

        Here an axis counts from the start of the part that is stored. No two elements may have the same place.
        """
        origin = self._call("storage_layout", *indices)
        axes = self._plan.computed(origin).axes
        with refusing(origin):
            places = tuple(index_of(index, "An index of a layout") for index in indices)
        if not all(place.is_pure for place in places) or not set(variables(*places)) <= {axis.var for axis in axes}:
            names = listing([axis.name for axis in axes], "and")
            raise refuse(origin, f"A layout may depend only on {names}, from s[{self._plan.name}].op.axis.")
        self._plan.layout = places, origin

    @recorded
    def pipeline(self, var: IterVar, stages: int) -> None:
        """Keeps `stages` copies of what is attached at a loop, and fills each `stages - 1` iterations ahead."""
        origin = self._call("pipeline", var, stages)
        self._plan.computed(origin)
        axis, count = self._plan.leaf(var, origin), whole_number(stages, 1, origin)
        if count > MAX_STAGES:
            raise refuse(origin, f"A pipeline has at most {MAX_STAGES} stages.")
        self._plan.pipelines[axis] = Request(axis, count, origin)

    @recorded
    def double_buffer(self) -> None:
        """Keeps two copies of an attached stage, and fills one for the next iteration while the other is read."""
        origin = self._call("double_buffer")
        self._plan.computed(origin)
        self._plan.double_buffered_by = origin

    @recorded
    def prefetch(self, tensor: Tensor, var: IterVar, offset: int) -> None:
        """At each iteration of a loop, asks for the part of `tensor` that is read `offset` iterations later."""
        origin = self._call("prefetch", tensor, var, offset)
        self._plan.computed(origin)
        if not isinstance(tensor, Tensor):
            raise refuse(origin, f"{shown(tensor, opens=True)} is not a tensor.")
        request = buffer_of(tensor), whole_number(offset, 0, origin)
        self._plan.prefetches.append(Request(self._plan.leaf(var, origin), request, origin))

    @recorded
    def tensorize(self, var: IterVar, tensor_intrin: TensorIntrin | str) -> None:
        """Replaces a loop, and those inside it, by an intrinsic that is declared to compute the same.

        The name of an instruction, such as "vpdpbusd", or of a kind of dot product, such as "dot_uint8_int8", runs a
        reduction axis of a sum of products on it. A dot product packs both factors into words of 32 bits, in the new
        stages `<name>.left` and `<name>.right`, and a loop over words takes the place of `var`: see `op.reduce_axis`.
        """
        origin = self._call("tensorize", var, tensor_intrin)
        self._plan.computed(origin)
        axis = self._plan.leaf(var, origin)
        if isinstance(tensor_intrin, TensorIntrin):
            self._plan.intrinsic = Request(axis, intrinsic_of(tensor_intrin), origin)
        elif (orders := word_types(tensor_intrin, origin)) is None:
            self.pragma(var, "tensor_core")
        else:
            s, plan = self._schedule, self._plan
            name = functools.partial(s._added_name, plan.name, "", origin=origin)  # noqa: SLF001
            words = Words(plan, s._planning.plans, axis, name, origin)  # noqa: SLF001
            for added in words.restated(orders):
                s._insert(s._position(plan), added)  # noqa: SLF001

    @recorded
    def split_phases(self) -> Tensor:
        """Restates a reduction whose terms test `(y - r) % stride == 0`, so that it visits only the `r` that pass.

        ```text
        C[y] = sum(A[(y - r) // 2] * W[r] if (y - r) % 2 == 0)   ->   C.phases[p, q] = sum(A[q - k] * W[2*k + p])
                                                                      C[y] = C.phases[y % 2, y // 2]
        ```

        The test may be in a stage that inserts zeros. Gives the new stage, and the loops of this one start afresh.
        """
        origin, s, plan = self._call("split_phases"), self._schedule, self._plan
        plan.computed(origin)
        if (found := find_phases(s._planning.plans).get(plan)) is None:  # noqa: SLF001
            rule = f"No test of a remainder, such as (y - r) % 2 == 0, decides which terms of {plan.name} matter."
            raise refuse(origin, rule, "The terms that fail the test must not depend on y.")
        names = [s._added_name(plan.name, "", role, origin) for role in ("phases", "skipped")]  # noqa: SLF001
        made = [s._insert(s._position(plan), each)[0] for each in split_phases(plan, found, names)]  # noqa: SLF001
        plan.restart_loops(origin)
        phases: Tensor = made[0]
        return phases

    def _keep_steps_in_order(self, axis: Axis, origin: Origin) -> None:
        if axis.kind == "scan":
            raise refuse(
                origin,
                f"{axis.name} counts the steps of {self._plan.name}, and each step reads the ones before it.",
                "Run the other axes of its update in parallel.",
            )

    def _call(self, primitive: str, *args: object, **options: object) -> Origin:
        return describe_call(repr(self), primitive, *args, **options)

    def _distinct_leaves(self, values: Sequence[object], origin: Origin) -> list[Axis]:
        if not self._plan.leaves:
            self._plan.computed(origin)
        axes = [self._plan.leaf(value, origin) for value in values]
        if repeated := [axis for axis in axes if axes.count(axis) > 1]:
            raise refuse(origin, f"{repeated[0].name} is given twice.")
        return axes

    def _unmixed(self, values: Sequence[object]) -> list[object]:
        """The parts of a mixed loop stand for the same loops, which are given once."""
        loops: list[object] = []
        for value in values:
            is_mixed, named = axis_of(value) in self._plan.mixed, set(map(axis_of, loops))
            loops += [loop for loop in self._plan.unmixed(value) if not (is_mixed and axis_of(loop) in named)]
        return loops

    def _split(
        self, axis: Axis, size: Expr, sizes_inner: bool, names: Sequence[str], origin: Origin
    ) -> tuple[Axis, Axis]:
        outer_extent, inner_extent = split_extents(axis.extent, size, sizes_inner)
        outer_name, inner_name = names or (f"{axis.name}.outer", f"{axis.name}.inner")
        outer, inner = _derived_axis(outer_name, [axis], outer_extent), _derived_axis(inner_name, [axis], inner_extent)
        if axis in self._plan.mixed:
            self._plan.mixed |= dict.fromkeys((outer, inner), self._plan.mixed[axis])
        else:
            self._relate(Split((axis,), (outer, inner), size, sizes_inner), origin)
        return outer, inner

    def _check_replaceable(self, axes: Sequence[Axis], added_loops: int, origin: Origin) -> None:
        plan = self._plan
        if len(plan.leaves) + added_loops > MAX_LOOPS:
            raise refuse(origin, f"{plan.name} would have more than {MAX_LOOPS} loops, which is the limit.")
        for axis in axes:
            if (mark := plan.marks.get(axis)) and mark.tag:
                raise refuse(
                    origin,
                    f"{axis.name} is bound to {mark.tag}, by {mark.origin}.",
                    "Split and fuse loops before binding them.",
                )

    def _relate(self, relation: Relation, origin: Origin) -> None:
        plan = self._plan
        self._check_replaceable(relation.parents, len(relation.children) - len(relation.parents), origin)
        for axis in relation.parents:
            if mark := plan.marks.get(axis):
                mark.origin.warn(
                    f"This has no effect, because {axis.name} is replaced by {origin}.", "Mark one of the new loops."
                )
        first = plan.leaves.index(relation.parents[0]) if relation.parents else 0
        plan.leaves[first : first + len(relation.parents)] = relation.children
        plan.relations.append(relation)
        plan.retired.update(dict.fromkeys(relation.parents, origin))
        plan.pragmas = [
            replace(p, axis=relation.children[0]) if p.axis in relation.parents else p for p in plan.pragmas
        ]
        plan.marks = {axis: mark for axis, mark in plan.marks.items() if axis not in relation.parents}

    def _hint(self, primitive: str, kind: Literal["unrolled", "vectorized", "parallel"], value: object) -> None:
        origin = self._call(primitive, value)
        if kind == "unrolled" and axis_of(value) in self._plan.mixed:
            origin.warn("This has no effect, because the loop fuses data and reduction axes.", "Unroll one of those.")
            return
        axis = self._plan.leaf(value, origin)
        if kind != "unrolled":
            self._keep_steps_in_order(axis, origin)
        if axis.is_reduction and kind != "unrolled":
            raise self._races(axis, origin, "run {} in parallel" if kind == "parallel" else "vectorize {}")
        if (mark := self._plan.marks.get(axis)) and mark.tag:
            origin.warn(f"This has no effect, because {axis.name} is bound to {mark.tag} and so is not a loop.")
        else:
            self._plan.marks[axis] = Mark(kind, origin)

    def _races(self, axis: Axis, origin: Origin, alternative: str) -> Exception:
        plan = self._plan
        definition = plan.computed(origin)
        element = format_access(definition.outputs[0], [axis.var for axis in definition.axes])
        others = listing([leaf.name for leaf in plan.leaves if not leaf.is_reduction])
        return refuse(
            origin,
            f"{axis.name} is a reduction axis of {plan.name}: all of its iterations write {element}.",
            f"Use s.rfactor({plan.name}, {axis.name}) first"
            + (f", or {alternative.format(others)}." if others else "."),
        )


def _derived_axis(name: str, parents: Sequence[Axis], extent: Expr) -> Axis:
    kind = parents[0].kind if parents else "data"
    return Axis(name, kind, Var(name, INDEX), simplify(extent))


def plan_of(stage: Stage) -> Plan:
    return stage._plan  # noqa: SLF001


def checked_name(name: object, origin: Origin) -> str:
    if not isinstance(name, str) or not name:
        raise refuse(origin, f"A name is a string that is not empty, not {name!r}.")
    return name


def _checked_names(names: object, count: int, origin: Origin) -> list[str]:
    if names is not None and (not isinstance(names, tuple | list) or len(names) != count):
        raise refuse(origin, f"names= takes {count} names, one for each new loop, not {names!r}.")
    return [checked_name(name, origin) for name in names or ()]


def whole_number(value: object, least: int, origin: Origin) -> int:
    try:
        number = int_value(simplify(index_of(value, "The value")))
    except DefinitionError:
        number = None
    if number is None or not least <= number < 2**31:
        raise refuse(origin, f"Expected a whole number of at least {least}, not {shown(value)}.")
    return number


def _positive_size(value: object, origin: Origin) -> Expr:
    with refusing(origin):
        size = simplify(index_of(value, "The size of a split"))
    constant = int_value(size)
    if not is_invariant(size) or (constant is not None and not 1 <= constant < 2**62):
        raise refuse(origin, f"The size of a split must be a positive number or a symbolic size, not {shown(value)}.")
    return make.op("max", size, 1)
