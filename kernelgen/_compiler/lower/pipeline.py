"""Lowering, as one list of steps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower import arguments
from kernelgen._compiler.lower.imperative import lower_extern
from kernelgen._compiler.lower.kernel import lower_kernel
from kernelgen._compiler.lower.placement import Site, place
from kernelgen._compiler.lower.scans import ScanLowering
from kernelgen._compiler.lower.steps import Work, number_kernels
from kernelgen._compiler.lower.storage import assign_storage
from kernelgen._compiler.lower.updates import lower_update
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.program import HostCall, Launch, Program, Repeat, nested_steps
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.walk import expressions, written_buffers
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.producers import Imperative
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.update import Update


def lower(
    plans: Sequence[Plan],
    params: tuple[Buffer | Var, ...],
    broadcast: Collection[Buffer],
    name: str,
    origin: Origin,
    in_place: Mapping[Buffer, Buffer],
) -> Program:
    """`broadcast` are the parameters whose dimensions of size 1 stand for any size.

    `in_place` has inputs that are not among the parameters, each with the output whose array holds it at the start.
    """
    checks = arguments.call_checks(plans, broadcast, call_facts(params))
    facts = call_facts(params, checks)
    given = {param for param in params if isinstance(param, Buffer)}
    roots = place(plans, given, broadcast, facts)
    homes = {output: source for source, output in in_place.items()}
    twins = {source: homes[output] for source, output in in_place.items() if source is not homes[output]}
    computed = [output for plan in plans if not plan.is_input for output in plan.outputs if output in given]
    finals = {homes.get(output, output): output for output in (*computed, *homes)}
    params = tuple(homes.get(param, param) if isinstance(param, Buffer) else param for param in params)
    work = assign_storage(_work(plans, roots, given, facts), facts, finals, origin, twins)
    kernels, steps = number_kernels(work, name)
    is_plain = all(isinstance(step, Launch) for step in steps)
    sizes, imports = arguments.size_rules(params), _imports(plans)
    program = bind_parameters(
        Program(name, params, (), sizes, checks, (), kernels, None, None if is_plain else steps, imports)
    )
    program = _with_memory(program, list(finals))
    shapes = [
        extent
        for buffer in (*params, *(p.outputs[0] for p in plans), *program.workspaces)
        if isinstance(buffer, Buffer)
        for extent in buffer.shape
    ]
    arguments.check_known([*shapes, *_host_expressions(program)], params, sizes, origin)
    return program


def _work(plans: Sequence[Plan], roots: Sequence[Site], given: Collection[Buffer], facts: Facts) -> list[Work]:
    scans = {plan: ScanLowering(plan.producer, roots, given) for plan in plans if isinstance(plan.producer, Recurrence)}
    taken = {root for scan in scans.values() for root in scan.roots}
    alone = {root.plan: root for root in roots if root not in taken and make.ZERO not in root.plan.outputs[0].shape}
    patches = {plan.producer.patch for plan in plans if isinstance(plan.producer, Update)}
    sites = {root.plan.outputs[0]: root for root in roots}
    work: list[Work] = []
    for plan in plans:
        if plan in alone and plan.outputs[0] not in patches:
            work.append(lower_kernel(alone[plan], facts))
        elif isinstance(update := plan.producer, Update):
            work.append(lower_update(plan, sites[update.patch], facts, is_patch_needed=update.patch in given))
        elif plan in scans:
            work += scans[plan].lower(facts)
        elif isinstance(plan.producer, Imperative):
            work += lower_extern(plan.producer, facts)
    return work


def _imports(plans: Sequence[Plan]) -> tuple[str, ...]:
    texts = [str(pragma.what[1]) for plan in plans for pragma in plan.pragmas if pragma.what[0] == "import_c"]
    codes = [plan.producer.code for plan in plans if isinstance(plan.producer, Imperative)]
    for intrinsic in (plan.intrinsic.what for plan in plans if plan.intrinsic):
        codes += filter(None, [intrinsic.body, intrinsic.reset, intrinsic.update])
    return tuple(dict.fromkeys([*texts, *(text for code in codes for text in code.imports)]))


def _with_memory(program: Program, computed: Sequence[Buffer]) -> Program:
    """Lists the arguments that the program writes, and the workspaces that it needs besides."""
    written, used = set[object](computed), list[object]()
    for kernel in program.kernels:
        sources = {binding.param: binding.source for binding in kernel.bindings}
        written.update(sources.get(buffer) for buffer in written_buffers(kernel.body))
        used += sources.values()
    used += [arg for step in nested_steps(program.steps) if isinstance(step, HostCall) for arg in step.args]
    params = {param: None for param in program.params if isinstance(param, Buffer)}
    workspaces = [buffer for buffer in dict.fromkeys(used) if isinstance(buffer, Buffer) and buffer not in params]
    return replace(program, outputs=tuple(param for param in params if param in written), workspaces=tuple(workspaces))


def _host_expressions(program: Program) -> Iterator[Expr]:
    """Everything in which a variable may need a value from the call."""
    yield from (check.condition for check in program.checks)
    for kernel in program.kernels:
        yield from (kernel.condition, *kernel.grid, *kernel.block, *expressions(kernel.body))
    for step in nested_steps(program.steps):
        if isinstance(step, Repeat):
            yield from (step.start, step.stop)
        elif isinstance(step, HostCall):
            yield from (step.condition, *(arg for arg in step.args if isinstance(arg, Expr)))
