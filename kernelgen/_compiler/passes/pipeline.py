"""The target's passes, as three lists.

`fit` gives a program whose launches and memory suit the target, with accesses still in several
dimensions. `optimize` makes it flat and fast. `finish` makes it C, for one width of index.
Every kernel goes through every pass, and one that is not for the target gives the kernel back.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._compiler.passes.finish import arrays, parameters, variables
from kernelgen._compiler.passes.finish.arithmetic import Arithmetic, mark_exact_operations
from kernelgen._compiler.passes.finish.masks import Masks
from kernelgen._compiler.passes.finish.sequence import Sequencer
from kernelgen._compiler.passes.fit import host, limits, overlap, storage
from kernelgen._compiler.passes.fit.edges import tile_elements
from kernelgen._compiler.passes.fit.free_loops import spread_free_loops
from kernelgen._compiler.passes.fit.hints import keep_rolled, settle_hints
from kernelgen._compiler.passes.fit.joining import join_small_kernels
from kernelgen._compiler.passes.fit.lanes import spread_lanes
from kernelgen._compiler.passes.fit.launch import narrow_blocks, spread_parallel_loops, warn_if_serial
from kernelgen._compiler.passes.fit.tensor_cores import use_tensor_cores
from kernelgen._compiler.passes.fit.thread_reduce import expand_thread_reductions
from kernelgen._compiler.passes.functions import library
from kernelgen._compiler.passes.optimize import index_width
from kernelgen._compiler.passes.optimize.atomics import expand_atomics
from kernelgen._compiler.passes.optimize.dots import tidy_words, use_dot_instructions
from kernelgen._compiler.passes.optimize.interleave import interleave_stores
from kernelgen._compiler.passes.optimize.multiply_add import fuse_products
from kernelgen._compiler.passes.optimize.offsets import name_offsets
from kernelgen._compiler.passes.optimize.pairs import lower_pairs
from kernelgen._compiler.passes.optimize.panels import prefetch_panels
from kernelgen._compiler.passes.optimize.partition import partition
from kernelgen._compiler.passes.optimize.powers import multiply_out_powers
from kernelgen._compiler.passes.optimize.recurrences import forward_stores
from kernelgen._compiler.passes.optimize.representation import represent
from kernelgen._compiler.passes.optimize.sharing import share_between_stores
from kernelgen._compiler.passes.optimize.tables import look_up_tables
from kernelgen._compiler.passes.optimize.team import form_team
from kernelgen._compiler.passes.optimize.vectorize import vectorize
from kernelgen._compiler.passes.optimize.workspaces import share_workspaces
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import call_facts, kernel_facts
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Fault, without_check
from kernelgen._core.ir.program import Binding, FaultFlags, Kernel, Program
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.walk import expressions, map_expressions, postorder, rewrite
from kernelgen._core.ir.watch import after
from kernelgen._core.target.capabilities import Capabilities

# Up to this size, a register tile has too few addresses to gain from wide indices.
_SMALL_TILE_VECTORS = 4


def fit(program: Program, capabilities: Capabilities, check_indices: bool) -> Program:
    facts, simplify = _facts(program), Simplifier()
    program = join_small_kernels(spread_free_loops(program, facts, capabilities), facts, capabilities)
    kernels, checks = [], list(program.checks)
    for lowered in program.kernels:
        kernel = after("drop index checks", lowered if check_indices else _without_checks(lowered))
        limits.check_types(kernel, capabilities)
        kernel = after("settle waits", overlap.settle_waits(kernel, capabilities))
        kernel = after("reduce across threads", expand_thread_reductions(kernel, capabilities))
        kernel = after("spread lanes", spread_lanes(kernel))
        kernel = after("run blocks as loops", host.without_blocks(kernel, capabilities))
        kernel = after("cut into pieces", storage.cut_into_pieces(kernel, capabilities))
        kernel = after("spread parallel loops", spread_parallel_loops(kernel, facts, capabilities))
        kernel = after("narrow blocks", narrow_blocks(kernel, capabilities))
        kernel = after("lay out shared memory", storage.lay_out_dynamic_shared(kernel, facts))
        warn_if_serial(kernel, capabilities)
        checks += limits.check_launch(kernel, facts, capabilities)
        kernel = after("run threads as loops", host.without_barriers(kernel, facts, capabilities))
        kernel = after("settle hints", settle_hints(kernel, capabilities))
        kernel = after("spill", storage.spill(kernel, capabilities))
        kernel = after("use tensor cores", use_tensor_cores(kernel, facts, capabilities))
        kernel = after("overlap fills", overlap.overlap_fills(kernel, capabilities))
        limits.check_memory(kernel, capabilities)
        kernels.append(after("simplify", _simplified_again(kernel, lowered, facts, simplify)))
    return bind_parameters(storage.with_spills(replace(program, kernels=tuple(kernels), checks=tuple(checks))))


def optimize(program: Program, capabilities: Capabilities) -> tuple[Program, Expr]:
    """Also gives a bound on the magnitude of its indices, as an expression of the call's sizes."""
    facts, simplify = _facts(program), Simplifier()
    kernels, bounds = [], []
    for kernel in program.kernels:
        known = kernel_facts(kernel, facts)
        kernel = after("expand atomics", expand_atomics(kernel, capabilities))
        kernel = after("fuse products", fuse_products(kernel))
        kernel = after("tidy words", tidy_words(kernel))
        kernel = after("flatten", represent(kernel))
        kernel = after("multiply out powers", multiply_out_powers(kernel, capabilities))
        kernel = after("simplify", replace(kernel, body=simplify.body(kernel.body, known)))
        kernel = after("name offsets", name_offsets(kernel, known, simplify, capabilities))
        kernel = after("partition", partition(kernel, known, simplify, capabilities))
        kernel = after("vectorize", vectorize(kernel, known, simplify, capabilities))
        kernel = after("forward stores", forward_stores(kernel, known, simplify))
        kernel = after("lower complex numbers", lower_pairs(kernel, capabilities))
        kernel = after("look up tables", look_up_tables(kernel, capabilities))
        kernel = after("prefetch panels", prefetch_panels(kernel, capabilities))
        kernel = after("use dot instructions", use_dot_instructions(kernel, capabilities))
        kernel = after("interleave stores", interleave_stores(kernel, capabilities))
        kernel = after("share between stores", share_between_stores(kernel, known, simplify))
        bounds += index_width.index_bounds(kernel, known, program.steps)
        kernel = after("copy asynchronously", overlap.copy_asynchronously(kernel))
        kernel = after("mark exact arithmetic", mark_exact_operations(kernel, known))
        kernel = after("keep loops rolled", keep_rolled(kernel, capabilities))
        kernels.append(kernel if capabilities.has_blocks else after("form a team", form_team(kernel)))
    program = share_workspaces(bind_parameters(replace(program, kernels=tuple(kernels))))
    return program, index_width.largest(bounds, facts)


def finish(program: Program, capabilities: Capabilities, index_type: DType) -> Program:
    nodes = postorder(expr for kernel in program.kernels for expr in expressions(kernel.body))
    faults = FaultFlags(tuple(dict.fromkeys(node.message for node in nodes if isinstance(node, Fault))))
    flags = Buffer("faults", INT32, (make.index(len(faults.messages)),))
    arithmetic = Arithmetic(index_type, capabilities)
    masks, sequencer, kernels = Masks(), Sequencer(flags, faults.messages, capabilities.needs_precise), []
    for kernel in program.kernels:
        kernel = after("pass sizes", parameters.pass_sizes(kernel, {rule.var for rule in program.sizes}, index_type))
        kernel = after("merge copies", variables.merge_copies(kernel))
        if not capabilities.has_c_library:
            kernel = after("supply math functions", library.answer_calls(kernel, program.imports))
        if not capabilities.has_pointers:
            kernel = after("remove pointers", arrays.without_pointers(kernel, capabilities, index_type))
        kernel = after("spell arithmetic", arithmetic.kernel(kernel))
        kernel = after("make masks", replace(kernel, body=map_expressions(kernel.body, masks)))
        kernel = after("sequence", sequencer.kernel(kernel))
        kernel = after("declare late", variables.declare_late(kernel))
        kernels.append(replace(kernel, bindings=(*kernel.bindings, Binding(flags, faults))))
    program = bind_parameters(replace(program, kernels=tuple(kernels), faults=faults if faults.messages else None))
    kernels = [parameters.pack_scalars(kernel, capabilities) for kernel in program.kernels]
    return replace(program, kernels=tuple(kernels if capabilities.has_pointers else map(arrays.pass_lengths, kernels)))


def prefers_wide_indices(program: Program, capabilities: Capabilities) -> bool:
    """The compilers of CPU drivers widen each 32-bit address anew in a register tile's loop, which costs a fifth."""
    is_driver = capabilities.has_blocks and capabilities.has_int64 and not capabilities.is_gpu
    small = _SMALL_TILE_VECTORS * capabilities.max_vector_lanes
    return is_driver and any(tile_elements(kernel.body) > small for kernel in program.kernels)


def _facts(program: Program) -> Facts:
    return call_facts(program.params, program.checks)


def _without_checks(kernel: Kernel) -> Kernel:
    return replace(kernel, body=map_expressions(kernel.body, lambda expr: rewrite(expr, without_check)))


def _simplified_again(kernel: Kernel, lowered: Kernel, facts: Facts, simplify: Simplifier) -> Kernel:
    if expressions(kernel.body) == expressions(lowered.body):
        return kernel
    return replace(kernel, body=simplify.body(kernel.body, kernel_facts(kernel, facts)))
