"""A trace of a function, with the test of whether all that the function reads is still as it was.

The function is first traced as it is, and that trace holds only while every value that it can reach stays the same.
If it reaches large arrays, or floats that have been seen to change, a copy of it is then traced with tensors in their
place. Where that works they are passed like arguments, and may change freely.
"""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from kernelgen._core.origin import setting, user_origin
from kernelgen._jit import effects, state
from kernelgen._jit.flow.manners import acts_unseen, in_any_manner
from kernelgen._jit.identity import watches, watching_identity
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._jit.reach import Reach
from kernelgen._jit.seeing import sees_through
from kernelgen._jit.signature import Signature, describe
from kernelgen._jit.specialisation import Specialisation
from kernelgen._jit.state import StateNode
from kernelgen._jit.tracing import Roots, Traced, wants_a_tensor
from kernelgen._language.tensor.constants import MOST_LITERALS, held_values
from kernelgen._language.tensor.stored import fingerprint
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producers_behind
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray, array
from kernelgen.errors import KernelgenError
from kernelgen.ops._sparse import fields_of

# Traces, given the forms of the captured values that are passed, and how to make the roots from stand-ins for them.
Tracer = Callable[[Roots, Sequence[Any]], Traced]

_MOST_ATTEMPTS, _TRACES_BEFORE_WARNING = 24, 1000
_MOST_BYTES_KEPT = 2**20


class Reading:
    def __init__(
        self,
        traced: Traced,
        check: state.Check | None,
        passed: Sequence[StateNode] = (),
        nodes: Sequence[StateNode] = (),
    ) -> None:
        """Without a check it serves one call. `nodes` are all that the function may read."""
        fixed = [(n.name, n.value) for n in nodes if isinstance(n.value, np.ndarray | NDArray) and n not in passed]
        kept = sum(value.nbytes for _, value in fixed if isinstance(value, np.ndarray))
        # The arrays whose values kernels may hold, and which must therefore not be written in a call.
        self.compiled_in = fixed if traced.changed else []
        self.traced, self.check = traced, check or _never
        self.is_lasting = check is not None
        # Once it has failed, in case the state returns.
        self.is_worth_keeping = self.is_lasting and kept <= _MOST_BYTES_KEPT
        self.specialisation: Specialisation | None = None
        self._constants: list[NDArray] | None = None
        self.names, self._paths = [_identifier(node) for node in passed], [node.path for node in passed]
        self._used = [position for position in range(len(passed)) if position not in traced.unread]
        # Of the values that kernels are passed, and of those whose shapes alone were read.
        self.described, self._unread = self._describe([node.value for node in passed], [], [])

    def holds(self, roots: Sequence[Any], arrays: list[Any], scalars: list[Any]) -> bool:
        """If it does, the captured values are appended to a call's own."""
        values = self.check(roots)
        if not values:
            return values is not None
        counts = len(arrays), len(scalars)
        try:
            if self._describe(values, arrays, scalars) == (self.described, self._unread):
                return True
        except Exception:  # the next trace will say what is wrong with the value
            pass
        del arrays[counts[0] :], scalars[counts[1] :]
        return False

    def captured(self, roots: Sequence[Any]) -> list[Any]:
        """The captured arrays that kernels are passed, as the function would find them."""
        values = self.check(roots) if self._used else ()
        return [values[position] for position in self._used if values and _size(values[position])]

    def constants(self, device: Device) -> list[NDArray]:
        if self._constants is None:
            self._constants = [array(held_values(buffer_of(tensor)), device) for tensor in self.traced.constants]
        return self._constants

    @property
    def passed_names(self) -> list[str]:
        return [self.names[position] for position in self._used]

    def roots_with(self, roots: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
        """For another trace, while the check passes."""
        if not values:
            return roots
        nodes = Reach(roots).nodes
        by_path = {node.path: node for node in nodes}
        copied: Sequence[Any] = state.replaced(
            nodes, dict(zip(map(by_path.__getitem__, self._paths), values, strict=True))
        )
        return copied

    def _describe(self, values: Sequence[Any], arrays: list[Any], scalars: list[Any]) -> tuple[Any, Any]:
        if not self.traced.unread:
            return describe(values, arrays, scalars, []), ()
        used, unread = ([values[k] for k in positions] for positions in (self._used, self.traced.unread))
        return describe(used, arrays, scalars, []), describe(unread, [], [], [])


class Reader:
    """Makes the readings of one function, and learns from them which values change."""

    def __init__(self, name: str, unrolls: bool = False) -> None:
        self._name, self._unrolls, self._retraces = name, unrolls, 0
        # If it can read too many objects to check, their code alone, so that every trace is made in the same way.
        self._unchecked: Reach | None = None
        # By path.
        self._last: dict[str, Any] = {}
        self._changing: set[str] = set()

    def read(
        self, roots: Sequence[Any], trace: Tracer, arrays: list[Any], scalars: list[Any], may_pass: bool = True
    ) -> Reading:
        """Also appends the captured values to a call's own."""
        if self._unchecked:
            self._count_trace("it can read too many objects to check")
            return Reading(_seeing(trace, self._unchecked, self._unrolls, lambda: False)(lambda _: roots, ()), None)
        reach = Reach(roots)
        if reach.is_too_large:
            self._unchecked = copy.copy(reach)
            code = [node.value for node in reach.nodes if type(node.value) in (FunctionType, property)]
            self._unchecked.nodes, self._unchecked._found = [StateNode(each, "", "") for each in code], {}
        self._compare(reach)
        effects.refuse_floating_point_errors(reach)
        if reach.mentions.tests_identity or watches(reach.mentions):
            trace = watching_identity()(trace)
        check, drawn = state.checker(reach.nodes), effects.generator_states(reach)
        trace = _seeing(trace, reach, self._unrolls, lambda: _is_restored(reach, check, roots))
        eager = self._passing_arrays(reach, trace, check, roots) if may_pass and reach.mentions.writes else None
        if (
            eager
            and max(eager.traced.changed, default=-1) >= eager.traced.given
            and eager.holds(roots, arrays, scalars)
        ):
            return eager
        traced: Traced | None = None
        failure: Exception | None = None
        try:
            traced = trace(lambda _: roots, ())
        except Exception as error:
            failure = error
        is_pure = check(roots) is not None
        if not is_pure:
            effects.release_known_arrays(roots)
            effects.refuse_kept_tensors(reach, roots, self._name)
        if any(a != b for a, b in zip(drawn, effects.generator_states(reach), strict=False)):
            effects.refuse_random(reach, self._name)
        if traced is not None and not (is_pure and reach.is_complete):
            return Reading(traced, None, nodes=reach.nodes)
        if not is_pure:  # a call that is refused leaves the arrays as they were
            state.restore([node for node in reach.nodes if node is reach.nodes[0] or not node.edges])
        if traced is not None and effects.may_make_generators(reach) and not _agree(traced, trace(lambda _: roots, ())):
            effects.refuse_random(reach, self._name)
        nodes = state.replaceable(reach.nodes) if may_pass and is_pure else []
        wanted = [node for node in nodes if node.path in self._changing or _size(node.value) > MOST_LITERALS]
        if traced is not None:
            traced, passed = _pass_most(reach, trace, traced, [x for x in wanted if _can_be_hidden(reach, x.value)])
        elif eager and eager.holds(roots, arrays, scalars):
            return eager
        else:
            assert failure is not None
            traced, passed = self._pass_instead(reach, trace, failure, wanted, nodes)
        reading = Reading(traced, state.checker(reach.nodes, passed) if passed else check, passed, reach.nodes)
        reading._describe([node.value for node in passed], arrays, scalars)
        return reading

    def _passing_arrays(self, reach: Reach, trace: Tracer, check: state.Check, roots: Sequence[Any]) -> Reading | None:
        """For a function that may change arrays that it has captured. Traced as it is, it would have NumPy do so."""
        nodes = state.replaceable(reach.nodes) if reach.is_complete else []
        every = [node for node in nodes if _size(node.value) or node.path in self._changing]
        large = [node for node in every if _size(node.value) > MOST_LITERALS or node.path in self._changing]
        for passed in [every, large][: 1 + (every != large)]:
            if not any(_size(node.value) for node in passed):
                break
            try:
                traced: Traced | None = _trace_copy(reach, trace, passed, self._name)
                is_random = effects.may_make_generators(reach)
                if traced and is_random and not _agree(traced, _trace_copy(reach, trace, passed)):
                    traced = None
            except Exception:
                traced = None
            if check(roots) is None:
                if not _is_restored(reach, check, roots):
                    effects.refuse_changes(self._name)
            elif traced is not None:
                return Reading(traced, state.checker(reach.nodes, passed), passed, reach.nodes)
        return None

    def _pass_instead(
        self, reach: Reach, trace: Tracer, failure: Exception, wanted: list[StateNode], nodes: list[StateNode]
    ) -> tuple[Traced, list[StateNode]]:
        """A tensor can index a captured array, or meet one of another library, only if that is a tensor too."""
        foreign = [node for node in nodes if _size(node.value) == math.inf]
        arrays = [node for node in nodes if _size(node.value) or node in wanted]
        has_sparse = any(fields_of(node.value) for node in reach.nodes)
        if not (reach.is_complete and arrays and (foreign or has_sparse or wants_a_tensor(failure))):
            raise failure
        first: Exception | None = None
        for passed in [arrays, wanted, foreign, *([*foreign, node] for node in arrays if node not in foreign)][
            :_MOST_ATTEMPTS
        ]:
            try:
                return _trace_copy(reach, trace, passed, self._name), passed
            except Exception as error:
                first = first or (error if isinstance(error, KernelgenError) else None)
        raise first or failure

    def _compare(self, reach: Reach) -> None:
        changed = []
        for node in reach.nodes:
            if isinstance(node.value, int | float | np.number | np.ndarray) and node.tests:
                now = (
                    hash(node.tests[0][1]) if _size(node.value) in range(1, MOST_LITERALS + 1) else _number(node.value)
                )
                if self._last.setdefault(node.path, now) != now:
                    changed.append(node.name)
                    self._last[node.path] = now
                    self._changing.add(node.path)
        if changed:
            self._count_trace(f"{changed[0]} keeps changing")

    def _count_trace(self, cause: str) -> None:
        self._retraces += 1
        if self._retraces == _TRACES_BEFORE_WARNING:
            rule = f"{self._name} is slow: it is traced again and again, because {cause}."
            user_origin(self._name).warn(rule, "Pass what it needs as arguments: floats and arrays.")


def _is_restored(reach: Reach, check: state.Check, roots: Sequence[Any]) -> bool:
    """Whether a trace has left no mark, or none that cannot be taken back."""
    if check(roots) is None:
        with contextlib.suppress(Exception):  # the check says if that was enough
            state.restore(reach.nodes)
    return reach.is_complete and check(roots) is not None


def _seeing(trace: Tracer, reach: Reach, unrolls: bool, may_repeat: Callable[[], bool]) -> Tracer:
    """Tries both NumPy's own arrays and those that can hold tensors, the likelier first."""

    is_plain = acts_unseen([node.value for node in reach.nodes], reach._is_users)

    def is_rewritten(scope: Any) -> bool:
        return not is_plain and reach._is_users(scope)

    def attempt(is_seeing: bool, roots: Roots, captured: Sequence[Any]) -> Traced:
        with setting(sees_through, reach._is_users if is_seeing else None):
            return in_any_manner(lambda: trace(roots, captured), is_rewritten, unrolls, may_repeat)

    def either(roots: Roots, captured: Sequence[Any]) -> Traced:
        first = reach.mentions.writes or reach.mentions.loops
        try:
            return attempt(first, roots, captured)
        except Exception as error:
            if not ((first or wants_a_tensor(error)) and may_repeat()):
                raise
            failure = error
        try:
            return attempt(not first, roots, captured)
        except Exception as error:
            failure = failure if first else error
        raise failure

    return either


def _pass_most(reach: Reach, trace: Tracer, traced: Traced, wanted: list[StateNode]) -> tuple[Traced, list[StateNode]]:
    """Tries all at once, and halves a group that holds a value which the function needs to know."""
    passed, best = list[StateNode](), traced
    groups = [sorted(wanted, key=lambda node: -_size(node.value))] if wanted else []
    for group in groups:
        try:
            attempt = _trace_copy(reach, trace, passed + group)
        except Exception:
            attempt = None
        if attempt is not None and _is_alike(traced, attempt):
            passed, best = passed + group, attempt
        elif len(group) > 1 and len(groups) < _MOST_ATTEMPTS:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
    return best, passed


def _can_be_hidden(reach: Reach, value: object) -> bool:
    is_array = isinstance(value, np.ndarray)
    return _size(value) == math.inf or not reach.mentions.may_tell_apart(
        type(value), Tensor if is_array else RuntimeNumber
    )


def _trace_copy(reach: Reach, trace: Tracer, passed: Sequence[StateNode], name: str = "") -> Traced:
    """With a name, the function is not yet known to leave its state alone."""
    names = [(_identifier(node),) * 2 for node in passed]
    forms = Signature(describe([node.value for node in passed], [], [], []), names, {}).arguments
    watched: list[tuple[Any, Reach, state.Check]] = []

    def roots(stand_ins: Sequence[Any]) -> Any:
        copied = state.replaced(reach.nodes, dict(zip(passed, stand_ins, strict=True)))
        if name:
            watched.append((copied, seen := Reach(copied), state.checker(seen.nodes)))
        return copied

    drawn, traced = effects.generator_states(reach), trace(roots, forms)
    for copied, seen, check in watched:
        if drawn != effects.generator_states(reach)[: len(drawn)]:
            effects.refuse_random(reach, name)
        if check(copied) is None:
            effects.refuse_kept_tensors(seen, copied, name)
            effects.refuse_changes(name)
    return traced


def _is_alike(first: Traced, second: Traced) -> bool:
    """Whether the second trace took the first one's branches, as far as its results and lines can tell."""

    def results(traced: Traced) -> list[Any]:
        return [repr(traced.result), *((output.dtype, str(output.shape)) for output in traced.outputs)]

    def lines(traced: Traced) -> set[tuple[Any, ...]]:
        stages = producers_behind(traced.outputs)
        return {op.origin[:2] for op in stages if op.inputs}

    return results(first) == results(second) and lines(first) <= lines(second)


def _agree(first: Traced, second: Traced) -> bool:
    def whole(traced: Traced) -> list[Any]:
        constants = [held_values(buffer_of(tensor)).tobytes() for tensor in traced.constants]
        return [fingerprint(traced.outputs, traced.args), repr(traced.result), constants]

    return whole(first) == whole(second)


def _size(value: object) -> float:
    """Of a value that could be passed. Another library's array must be."""
    return (
        value.size if isinstance(value, np.ndarray) else 0 if isinstance(value, int | float | np.generic) else math.inf
    )


def _number(value: object) -> object:
    return None if isinstance(value, np.ndarray) else hash(value) if value == value else "nan"


def _identifier(node: StateNode) -> str:
    return re.sub(r"[^\w.]", "_", node.name).strip(".") or "captured"


def _never(roots: Sequence[Any]) -> None:
    return None
