"""`for` and `while`: which loops are kept, and which are unrolled.

A loop with a fixed count is first tried as Python would run it. That stands if it computes only constants, or is so
short that its passes are better fused. Otherwise it is undone, and kept as a loop. If that fails, as when Python needs
the index, it is unrolled after all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.walk import loads
from kernelgen._jit.flow import values
from kernelgen._jit.flow.branches import Block, and_, branch, not_, unless_jumped
from kernelgen._jit.flow.carrying import Carrier, PythonLoop
from kernelgen._jit.flow.counted import Counted, Grid, counted
from kernelgen._jit.flow.python_numbers import node_as
from kernelgen._jit.flow.rewriter import FlowSite
from kernelgen._jit.flow.scopes import (
    FlowRegion,
    OlderProducers,
    TooLongError,
    as_traced,
    cells_of,
    tracing,
    variables_of,
)
from kernelgen._jit.flow.values import Jump, MismatchError, truth, truth_of
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._jit.state import contents_of
from kernelgen._language.tensor.expression import expr_of
from kernelgen._language.tensor.producers import Computed, next_serial
from kernelgen._language.tensor.remaking import Value, producers_of
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen._language.tensor.update import Update

# What an unrolled loop may cost, in element-wise stages. Nothing fuses across other stages, so those count for more.
_MOST_WORK, _OTHER_STAGE, _SCALAR_PASS = 1024, 128, 112
# Where all stages fuse, a kept loop is as fast, and a long chain of them is slow to compile.
_PLAIN_STAGE = 4
# The passes that Python may run on constants before the kernels take over.
_MOST_PLAIN_PASSES = 100_000
# The passes with tensors that are unrolled where a loop cannot be kept, and where the function has failed with it kept.
_MOST_UNROLLED, _MOST_RETRIED = 20_000, 2_000
_MOST_PEELED = 2


class _Abandoned(BaseException):
    """Ends the trial of the innermost loop. It is no `Exception`, lest the function catch it."""


def for_(items: Any, body: Callable[[Any], Jump | None], site: FlowSite, *ending: Any) -> Jump | None:
    """`ending` is the block of `else`, and its site."""
    loop = PythonLoop(lambda item: _stopping(body(item)), 0, None, site, variables_of(site, body), _targets(site, body))
    loop = replace(loop, tells_of_breaks=bool(ending))
    return _ended(_over_grid(items, loop, ()) if type(items) is Grid else _over(items, loop), *ending)


def while_(test: Callable[[], Any], body: Block, site: FlowSite, *ending: Any) -> Jump | None:
    def tested() -> Jump | None:
        ends = not_(test())
        return None if ends is False else Jump(continues=node_as(ends, BOOL))

    def step(_: Any) -> Jump | None:
        return unless_jumped(_stopping(body() if body else None), tested, loop.between, loop.variables)

    variables = variables_of(site, test, body)
    loop = PythonLoop(step, 0, None, site, variables, _targets(site, body), truth(test()), bool(ending))
    jump = (
        None
        if loop.enters is False
        else _run(loop, Counted(0, None, lambda k: k) if loop.enters is True else None, None)
    )
    return _ended(jump and jump._replace(continues=make.FALSE), *ending)


def _targets(site: FlowSite, body: Any) -> list[Any]:
    return [contents_of(cell) for name, cell in cells_of(body).items() if name in site.stored - site.rebound]


def _stopping(jump: Jump | None) -> Jump | None:
    """What is left of a jump at the end of a pass."""
    jump = jump and jump._replace(continues=make.FALSE)
    return None if jump is None or jump.happens is make.FALSE else jump


def _ended(jump: Jump | None, otherwise: Block = None, site: FlowSite | None = None) -> Jump | None:
    returning = _stopping(jump and jump._replace(breaks=make.FALSE))
    return branch(truth_of(jump.happens) if jump else False, lambda: returning, otherwise, site) if site else returning


def _over(items: Any, loop: PythonLoop) -> Jump | None:
    if (found := counted(items)) is None:
        return _finished(_unrolled(loop, as_traced(iter, consuming(items))), loop, None, None)
    count = found.fixed_count
    kept = replace(loop, step=lambda k: loop.step(found.at(k)), start=found.start, stop=found.stop)
    indices = Counted(found.start, found.stop, lambda k: k) if found.can_be_unrolled else None
    return _run(kept, indices, count) if count != 0 else None


def _over_grid(grid: Grid, loop: PythonLoop, at: tuple[Any, ...]) -> Jump | None:
    if len(at) == len(grid.axes):
        return loop.step(grid.item(at))
    inner = replace(loop, site=loop.between, tells_of_breaks=True)
    return _over(
        grid.axes[len(at)], replace(loop, step=lambda k: _over_grid(grid, replace(inner, step=loop.step), (*at, k)))
    )


def consuming(items: Any) -> Any:
    if isinstance(items, Iterator):
        tracing().note_effect("an iterator's next item", items)
    return items


def _run(loop: PythonLoop, indices: Iterable[Any] | None, count: int | None) -> Jump | None:
    """Without `indices`, it cannot be unrolled."""
    state = tracing()
    if indices is None:
        return _kept(loop)
    if state.manner.unrolls or count == 1:
        return _finished(_unrolled(loop, indices), loop, count, None)
    if count is not None or loop.stop is None:
        passes, pins = _unrolled(loop, indices), state.tape.pins()
        with state.region(loop.site.origin, list(loop.variables), is_tried=True) as region:
            try:
                jump = _tried(passes, loop, count, region)
            except _Abandoned:
                state.undo(region)
                state.doubles.forget(region.journal.opened)
                state.tape.keep_pins(pins)
            else:
                region.is_committed = True
        if region.is_committed:
            return _finished(passes, loop, count, None, jump)
    try:
        return _kept(loop)
    except TooLongError:
        raise
    except Exception as error:
        failure = error
    return _finished(_unrolled(loop, indices), loop, count, failure)


def _unrolled(loop: PythonLoop, indices: Iterable[Any]) -> Iterator[tuple[Jump | None, bool]]:
    """Runs the passes one by one. After each it gives how they have jumped, and whether it made work for a kernel."""
    jump: Jump | None = None
    for position, at in enumerate(indices):
        if jump and loop.stop is None and isinstance(indices, Counted):  # data decides when it ends
            rest = replace(loop, start=loop.start + position, enters=True)
            yield unless_jumped(jump, lambda: _kept(rest), loop.between, loop.variables), False  # noqa: B023
            return
        serial = next_serial()
        jump = unless_jumped(jump, lambda: loop.step(at), loop.between, loop.variables)  # noqa: B023
        yield jump, next_serial() > serial + 1 or any(map(_is_work, _held(loop.variables)))
        if jump and jump.happens is make.TRUE:
            return


def _held(places: Iterable[Any]) -> list[Any]:
    found = [place.get() for place in places]
    return [each for value in found for each in (value if type(value) is tuple else [value])]


def _is_work(value: Any) -> bool:
    return type(value) not in (int, float) and values.is_traced(value)


def _tried(
    passes: Iterator[tuple[Jump | None, bool]], loop: PythonLoop, count: int | None, region: FlowRegion
) -> Jump | None:
    """It stops early once the loop has done something that cannot be undone."""
    state, jump, earlier = tracing(), None, OlderProducers()
    carried = set[Buffer]()
    first, before, pins = state.work, state.work, state.tape.pins()
    for done, (jump, is_work) in enumerate(passes, 1):
        if region.is_committed:
            break
        if is_work:
            state.work = max(state.work, before + _cost(region, earlier, carried))
        ends = jump is not None and jump.happens is make.TRUE
        to_come = 0 if ends or count is None else (count - done) * (state.work - before)
        is_open = (jump is not None and not ends) or (count is None and state.tape.pins() != pins)
        if is_open or state.work - first + to_come > _MOST_WORK or (done > _MOST_PLAIN_PASSES and not ends):
            raise _Abandoned
        before, earlier = state.work, OlderProducers()
    return jump


def _cost(region: FlowRegion, earlier: OlderProducers, carried: set[Buffer]) -> int:
    """Of one pass. A write to a part of an array would stay a step of its own."""
    left = [leaf for place in region.before for leaf in values.flattened(place.get())[1] if values.is_traced(leaf)]
    found: list[Value] = [memory.buffer for memory in region.journal.before]
    found += [buffer_of(values.array_of(each)) for each in left if values.is_an_array(each)]
    found += [expr_of(each) for each in left if values.scalar_kind(each) and not isinstance(each, RuntimeNumber)]
    stages = producers_of(found, earlier)
    if any(isinstance(each, Update) for each in stages):
        return _MOST_WORK + 1
    fusing = [each for each in stages if isinstance(each, Computed) and not each.definition.reduction]
    others = len(stages) - len(fusing) + _mixes_elements(fusing, carried)
    carried.update(each for each in found if isinstance(each, Buffer))
    has_arrays = any(each.outputs[0].shape for each in stages)
    if has_arrays and not others:
        return _PLAIN_STAGE * len(fusing)
    return max(len(fusing) + _OTHER_STAGE * others, 0 if has_arrays else _SCALAR_PASS)


def _mixes_elements(stages: list[Computed], carried: set[Buffer]) -> bool:
    """Whether a pass needs other elements of what the last has left, as a stencil does."""
    for stage in stages:
        own = tuple(axis.var for axis in stage.definition.axes)
        reads = [load for load in loads(*stage.definition.inner_expressions) if load.buffer in carried]
        if any(load.args and tuple(load.args) != own[-len(load.args) :] for load in reads):
            return True
        carried.update(stage.outputs if reads else ())
    return False


def _finished(
    passes: Iterator[tuple[Jump | None, bool]],
    loop: PythonLoop,
    count: int | None,
    failure: Exception | None,
    jump: Jump | None = None,
) -> Jump | None:
    """Unrolls the rest, unless the build would then never end. `failure` says why the loop was not kept."""
    state = tracing()
    before, most = state.passes, _MOST_RETRIED if state.manner.unrolls else _MOST_UNROLLED
    done, is_work = 0, False
    for done, (jump, is_work) in enumerate(passes, 1):
        state.passes = max(state.passes, before + is_work)
        to_come = (
            0 if count is None or (jump and jump.happens is make.TRUE) else (count - done) * (state.passes - before)
        )
        if state.passes + to_come > most:
            rule = f"This loop has to be unrolled, which would take more than {most:,} passes."
            cause = (
                f"It cannot stay a loop because of {failure}"
                if failure
                else "It needs Python's lists, objects or output."
            )
            raise TooLongError(loop.site.origin.explain(rule, cause)) from failure
        before = state.passes
    if failure and done > _MOST_RETRIED and is_work:
        loop.site.origin.warn(
            f"This loop is unrolled, so its build is slow. It cannot stay a loop because of {failure}"
        )
    return jump


def _kept(loop: PythonLoop) -> Jump | None:
    state = tracing()
    if any(region.is_tried and not region.is_committed for region in state.regions):
        raise _Abandoned
    with state.region(loop.site.origin, list(loop.variables)) as region:
        try:
            return _peeled(loop, _MOST_PEELED)
        except Exception:
            state.undo(region)
            state.doubles.forget(region.journal.opened)
            raise


def _peeled(loop: PythonLoop, most: int) -> Jump | None:
    """A first pass may bind a variable, or change its shape, as when a sum of arrays starts from 0."""
    is_decided = not any(map(values.is_traced, (loop.start, loop.stop, loop.enters)))
    try:
        return Carrier(loop, is_exacting=is_decided and most == _MOST_PEELED).run()
    except Exception as error:
        if not most or not (isinstance(error, MismatchError) or isinstance(error.__cause__, NameError)):
            raise

    def first_and_rest() -> Jump | None:
        rest = replace(loop, start=loop.start + 1, enters=True)
        return unless_jumped(loop.step(loop.start), lambda: _peeled(rest, most - 1), loop.site, loop.variables)

    runs = and_(loop.enters, lambda: loop.stop is None or loop.start < loop.stop)
    return branch(runs, first_and_rest, None, loop.site, loop.variables)
