"""Lowering, as one list of steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower import arguments
from kernelgen._compiler.lower.imperative import lower_extern
from kernelgen._compiler.lower.kernel import lower_kernel
from kernelgen._compiler.lower.loops import NestedLowering
from kernelgen._compiler.lower.placement import Site, place
from kernelgen._compiler.lower.scans import ScanLowering
from kernelgen._compiler.lower.steps import Work, host_expressions, number_kernels
from kernelgen._compiler.lower.updates import lower_update
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import Launch, Program, read_by_host
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.walk import written_buffers
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of, sources_of_sizes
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
    given = {param for param in params if isinstance(param, Buffer)}
    paths = paths_of(plans, given)
    checks = arguments.call_checks(plans, broadcast, call_facts(params))
    facts = call_facts(params, checks)
    roots = place(plans, given | sources_of_sizes(plans), broadcast, facts)
    homes = {output: source for source, output in in_place.items()}
    twins = {source: homes[output] for source, output in in_place.items() if source is not homes[output]}
    computed = [output for plan in plans if not plan.is_input for output in plan.outputs if output in given]
    finals = {homes.get(output, output): output for output in (*computed, *homes)}
    params = tuple(homes.get(param, param) if isinstance(param, Buffer) else param for param in params)
    work = NestedLowering(paths, _plan_lowering(plans, roots, given)).program(facts, finals, origin, twins)
    kernels, steps = number_kernels(work, name)
    is_plain = all(isinstance(step, Launch) for step in steps)
    sizes, imports = arguments.size_rules(params), _imports(plans)
    program = bind_parameters(
        Program(name, params, (), sizes, checks, (), kernels, None, None if is_plain else steps, imports)
    )
    program = _with_memory(program, list(finals))
    shapes = [
        extent
        for buffer in (*params, *(p.outputs[0] for p in plans if not p.producer.varyings), *program.workspaces)
        if isinstance(buffer, Buffer)
        for extent in buffer.shape
    ]
    arguments.check_known(
        [*shapes, *(check.condition for check in checks), *(e for item in work for e in host_expressions(item))],
        params,
        sizes,
        origin,
    )
    return program


def _plan_lowering(
    plans: Sequence[Plan], roots: Sequence[Site], given: Collection[Buffer]
) -> Callable[[Plan, Facts], list[Work]]:
    scans = {plan: ScanLowering(plan.producer, roots, given) for plan in plans if isinstance(plan.producer, Recurrence)}
    taken = {root for scan in scans.values() for root in scan.roots}
    alone = {root.plan: root for root in roots if root not in taken and make.ZERO not in root.plan.outputs[0].shape}
    patches = {plan.producer.patch for plan in plans if isinstance(plan.producer, Update)}
    sites = {root.plan.outputs[0]: root for root in roots}

    def work(plan: Plan, facts: Facts) -> list[Work]:
        if plan in alone and plan.outputs[0] not in patches:
            return [lower_kernel(alone[plan], facts)]
        if isinstance(update := plan.producer, Update):
            return [lower_update(plan, sites[update.patch], facts, is_patch_needed=update.patch in given)]
        if plan in scans:
            return scans[plan].lower(facts)
        return lower_extern(plan.producer, facts) if isinstance(plan.producer, Imperative) else []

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
    used += read_by_host(program.steps)
    params = {param: None for param in program.params if isinstance(param, Buffer)}
    workspaces = [buffer for buffer in dict.fromkeys(used) if isinstance(buffer, Buffer) and buffer not in params]
    return replace(program, outputs=tuple(param for param in params if param in written), workspaces=tuple(workspaces))
