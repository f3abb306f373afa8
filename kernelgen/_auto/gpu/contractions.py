"""One matmul or convolution, and its epilogue."""

from __future__ import annotations

from dataclasses import replace

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.gpu import costs
from kernelgen._auto.gpu.device import Block, Gpu, own_loops
from kernelgen._auto.gpu.maps import elementwise
from kernelgen._auto.gpu.products import Product, Side, lay_out_sums
from kernelgen._auto.gpu.reductions import reduction
from kernelgen._auto.gpu.spreading import TILE_NAMES, spread
from kernelgen._auto.gpu.tilings import Tiling, cycles, tilings
from kernelgen._auto.kernel import Assignment
from kernelgen._core.ir.expr import int_value
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor


def contraction(s: Schedule, kernel: Assignment) -> None:
    gpu, unit = Gpu(), kernel.group.root
    product = Product.of(s, gpu, unit)
    if product is None or product.problem.rows * product.problem.columns < costs.LEAST_RESULTS:
        reduction(s, kernel)
        return
    is_packed = [_is_worth_packing(product, side) for side in (product.left, product.right)]
    if any(is_packed):
        product.left, product.right = (
            replace(side, lanes=gpu.lanes(product.problem.left)) if is_chosen else side
            for side, is_chosen in zip((product.left, product.right), is_packed, strict=True)
        )
        is_wide = all(side.is_copyable(product.problem.left) for side in (product.left, product.right))
        product.problem = replace(product.problem, is_copied=gpu.capabilities.has_async_copy and is_wide)
    if not (choice := _choose(kernel, gpu, product)):
        reduction(s, kernel)
        return
    tiling, pieces = choice
    sums, *tiles = product.restate(s, tiling, pieces)
    copies = [
        operand for operands, is_chosen in zip(tiles, is_packed, strict=True) if is_chosen for operand in operands
    ]
    tiles = [
        [s.cache_read(each, "shared", [sums], role=f"{side}_tile") if each in copies else each for each in operands]
        for side, operands in zip(("left", "right"), tiles, strict=True)
    ]
    for number, copy in enumerate(copies):
        elementwise(s, kernel.helper(copy, f"operand{number}"))
    own_loops(s[unit.tensor], unit)
    if pieces > 1:
        _in_pieces(s, kernel, gpu, product, sums, tiles, tiling, pieces)
    else:
        _whole(s, gpu, product, sums, tiles, tiling)


def _is_worth_packing(product: Product, side: Side) -> bool:
    """Tensor cores starve on an operand whose rows are not aligned, but a padded copy of it is."""
    unit, problem = product.unit, product.problem
    reuse = problem.columns if side is product.left else problem.rows
    is_plain = side.reads[0].elements >= unit.size(side.axes) * problem.depth and not unit.is_stepped
    is_narrow = side.lanes * problem.left < costs.LEAST_MATRIX_BYTES
    return problem.has_tensor_cores and is_narrow and is_plain and reuse >= costs.LEAST_REUSE_OF_A_COPY


def _choose(kernel: Assignment, gpu: Gpu, product: Product) -> tuple[Tiling, int] | None:
    problem, unit = product.problem, product.unit
    room = gpu.capabilities.max_dynamic_shared_bytes - costs.ALIGNMENT_BYTES
    fitting = [each for each in tilings(gpu, problem, room) if product.shared_bytes(each) <= room]
    options: dict[str, Tiling] = {}
    for tiling in fitting:
        options.setdefault(str(tiling), tiling)
    if not options:
        return None
    most = min(problem.depth // costs.SHORTEST_PIECE, costs.MAX_PARTIAL_BYTES // (unit.elements * problem.accumulator))
    is_fixed = not (unit.is_stepped or unit.is_symbolic(unit.axes))
    counts = [count for count in costs.PIECES if count == 1 or (is_fixed and count <= most)]
    counts = [count for count in counts if problem.depth <= count * costs.LONGEST_PIECE] or counts[-1:]
    times = {name: {count: cycles(gpu, problem, tiling, count) for count in counts} for name, tiling in options.items()}
    ranked = sorted(times, key=lambda name: min(times[name].values()))
    name = kernel.choose("tile", ranked[0], ranked[:8])
    return options[name], kernel.choose("pieces", min(counts, key=times[name].__getitem__), counts[:8])


def _whole(s: Schedule, gpu: Gpu, product: Product, sums: Tensor, tiles: list[list[Tensor]], tiling: Tiling) -> None:
    stage = s[product.unit.tensor]
    batch, rows, columns = product.output_loops(stage)
    *blocks, rows, columns = stage.tile(rows, columns, *tiling.block, names=TILE_NAMES)
    block = gpu.bind_blocks(
        stage, [*batch, *(_grouped(stage, *blocks) if product.problem.has_tensor_cores else blocks)]
    )
    staging = product.staging_bytes(tiling)
    scope = gpu.shared_scope(staging + tiling.shared_bytes(product.problem))
    product.store(s, sums, block, (rows, columns), tiling, scope if staging else "local", tiling.warps)
    product.multiply(s, sums, tiles, tiling, scope, tiling.warps)


def _grouped(stage: Stage, rows: IterVar, columns: IterVar) -> list[IterVar]:
    """Orders blocks so that those that run together cover a patch of the result, and not a few long rows of it.

    They then find more of what they read in the second-level cache. Only tensor cores are fast enough to care.
    """
    height, width = (int_value(axis_of(loop).extent) for loop in (rows, columns))
    most = costs.BLOCK_ROWS_TOGETHER
    sizes = [size for size in range(2, 2 * most) if height is not None and height % size == 0]
    if not sizes or (width is not None and width <= most):
        return [rows, columns]
    groups, row = stage.split(rows, factor=min(sizes, key=lambda size: abs(size - most)), names=("patch", "patch_row"))
    stage.reorder(columns, row)
    return [groups, columns, row]


def _in_pieces(
    s: Schedule,
    kernel: Assignment,
    gpu: Gpu,
    product: Product,
    sums: Tensor,
    tiles: list[list[Tensor]],
    tiling: Tiling,
    pieces: int,
) -> None:
    """Blocks compute partial products, and a second kernel adds those and finishes the unit."""
    piece, _ = s[sums].split(s[sums].op.reduce_axis[0], nparts=pieces, names=("piece", "depth"))
    partials = s.rfactor(sums, piece, role="per_piece")
    registers, stage = s.cache_write(partials, "local", role="sums"), s[partials]
    *batch, rows, columns = stage.op.axis
    *blocks, rows, columns = stage.tile(rows, columns, *tiling.block, names=TILE_NAMES)
    gpu.bind_blocks(stage, [*batch, *blocks])
    s[registers].compute_at(stage, lay_out_sums(stage, rows, columns, tiling))
    product.multiply(s, registers, tiles, tiling, gpu.shared_scope(tiling.shared_bytes(product.problem)), tiling.warps)

    stage = s[product.unit.tensor]
    batch, rows, columns = product.output_loops(stage)
    lanes = min(product.stored_lanes, gpu.lanes(product.problem.accumulator))
    rest, thread = spread(stage, [*batch, rows, columns], Block(min(gpu.threads, costs.SMALL_THREADS)), lanes)
    gpu.bind_blocks(stage, [rest])
    total = s[sums]
    total.set_scope("local")
    total.compute_at(stage, thread)
    total.reorder(*total.op.reduce_axis, total.op.axis[-1])
    total.vectorize(total.op.axis[-1])
    group = ceildiv(pieces, ceildiv(pieces, costs.MAX_UNROLLED_LOADS))
    total.unroll(total.split(total.op.reduce_axis[0], factor=group, names=("piece_group", "piece"))[1])
