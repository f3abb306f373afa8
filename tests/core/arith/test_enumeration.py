"""Whatever the index algebra claims holds at every point of a small domain."""

from kernelgen._core.arith import region
from kernelgen._core.arith.division import floor_divmod
from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.monotone import least
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, INT32, parse_dtype
from kernelgen._core.ir.expr import Const, Op, Var
from tests.core.arith.domains import Nest, for_random_choices, op, value


@for_random_choices
def test_simplify_keeps_the_value(choices):
    nest = Nest(choices)
    for expr in (nest.index(), nest.index(4), nest.condition()):
        simplified = simplify(expr, nest.facts)
        for point in nest.points:
            assert value(simplified, point) == value(expr, point), nest.describe(point, expr, simplified)


@for_random_choices
def test_the_digits_of_a_fused_index_recombine_to_its_value(choices):
    nest = Nest(choices)
    fused, low, middle = nest.index(), *(choices.pick([2, 3, 4, 6, nest.extent()]) for _ in range(2))
    upper = op("floormod", op("add", op("floordiv", fused, low), choices.below(3)), middle)
    expr = op("add", op("mul", op("mul", upper, low), choices.pick([1, 1, 2])), op("floormod", fused, low))
    simplified = simplify(expr, nest.facts)
    for point in nest.points:
        assert value(simplified, point) == value(expr, point), nest.describe(point, expr, simplified)


@for_random_choices
def test_proofs_are_true(choices):
    nest = Nest(choices)
    condition = nest.condition()
    if (truth := nest.facts.truth(condition)) is not None:
        for point in nest.points:
            assert value(condition, point) == truth, nest.describe(point, condition)
    # The claims that are only just false are the likeliest to be proved.
    for expr in (nest.index(), op("sub", nest.extent(), nest.index(2))):
        if nest.points:
            worst = min(nest.points, key=lambda point, expr=expr: value(expr, point))
            assert not nest.facts.positive(Poly.of(expr) - value(expr, worst)), nest.describe(worst, expr)


@for_random_choices
def test_intervals_hold_every_value(choices):
    nest = Nest(choices)
    expr = nest.index()
    for low, high in (nest.facts.interval(expr), nest.facts.interval(Poly.of(expr))):
        for point in nest.points:
            assert low <= value(expr, point) <= high, nest.describe(point, expr)


@for_random_choices
def test_floor_divmod(choices):
    nest = Nest(choices)
    dividend, divisor = (
        nest.index(),
        choices.pick([nest.extent(), op("mul", nest.extent(), nest.extent()), nest.index(1)]),
    )
    results = [part.expr() for part in floor_divmod(Poly.of(dividend), Poly.of(divisor), nest.facts)]
    for point in nest.points:
        expected = divmod(value(dividend, point), value(divisor, point)) if value(divisor, point) else (0, 0)
        assert tuple(value(r, point) for r in results) == expected, nest.describe(point, dividend, divisor, *results)


@for_random_choices
def test_least_is_the_minimum(choices):
    nest = Nest(choices, is_box=True)
    expr, var = nest.index(), list(nest.loops)[-1]
    start, stop, _, outside = nest.loops[var]
    if (found := least(Poly.of(expr), var, start, stop, nest.facts)) is not None:
        for point in outside:
            if values := [value(expr, point | {var: v}) for v in range(value(stop, point))]:
                assert value(found.expr(), point | {var: 0}) == min(values), nest.describe(point, expr, found.expr())


@for_random_choices
def test_cover_holds_every_access(choices):
    nest = Nest(choices, is_box=True)
    inner = list(nest.loops)[choices.below(len(nest.loops)) :]
    varying = {var: nest.loops[var][1] for var in inner}
    shape = [op("mul", nest.extent(), choices.pick([1, 4, 16])) for _ in range(1 + choices.below(2))]
    shape = [simplify(extent) for extent in shape]
    if len(shape) == 2 and choices.one_in(2):  # as after a fuse
        flat = nest.index(2)
        first = [op("floordiv", flat, shape[1]), op("floormod", flat, shape[1])]
    else:
        first = [nest.index(2) for _ in shape]
    shifted = [op("add", index, choices.pick([1, -2, 4, *nest.sizes])) for index in first]
    reads = [first, *choices.pick([[], [shifted], [[nest.index(2) for _ in shape]]])]
    accesses = [region.Access(tuple(indices), varying, nest.facts) for indices in reads]
    windows = region.cover(accesses, shape, nest.loops[inner[0]][2])

    assert [d for window in windows for d in window.dimensions] == list(range(len(shape)))
    for point in nest.points:
        sizes, outside = [value(e, point) for e in shape], {var: v for var, v in point.items() if var not in inner}
        for indices in reads:
            element = [value(index, point) for index in indices]
            for window in windows if all(0 <= i < size for i, size in zip(element, sizes, strict=True)) else ():
                position = 0
                for dimension in window.dimensions:
                    position = position * sizes[dimension] + element[dimension]
                base, extent = value(window.base, outside), value(window.extent, outside)
                assert position in range(base, base + extent * window.step, window.step), nest.describe(
                    point, *indices, window.base, window.extent
                )


def integer_value(choices, leaves, depth):
    """Arithmetic as a user writes it in a subscript. It may wrap in a narrow type, but not in int32."""
    if not depth or choices.one_in(4):
        return choices.pick([*leaves, Const(choices.pick([3, -2, 0, 7]), INT32)])
    a, b = (integer_value(choices, leaves, depth - 1) for _ in range(2))
    narrow = parse_dtype(choices.pick(["int8", "uint8", "int16"]))
    wrapped = op("mul", Op("cast", narrow, a), Const(100, narrow))
    binary = ["add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"]
    return choices.pick([
        *(op(name, a, b) for name in binary),
        *(op(name, a) for name in ("neg", "abs")),
        *(op(name, a, Const(choices.below(4), INT32)) for name in ("shl", "shr", "bit_and")),
        op("select", op("lt", a, b), a, b),
        Op("cast", INT32, op(choices.pick(["floordiv", "floormod", "max"]), wrapped, Op("cast", narrow, b))),
    ])  # fmt: skip


@for_random_choices
def test_as_index_and_simplify_keep_an_integer_value(choices):
    nest = Nest(choices)
    expr = integer_value(choices, [Op("cast", INT32, var) for var in nest.loops] + [n.args[0] for n in nest.sizes], 2)
    for result in (as_index(expr), simplify(expr, nest.facts), simplify(as_index(expr), nest.facts)):
        for point in nest.points:
            assert value(result, point) == value(expr, point), nest.describe(point, expr, result)


def test_a_subscript_is_exact_where_its_value_wraps():
    axis = Var("i", INDEX)
    expr = op("mul", Op("cast", INT32, axis), Const(2**30, INT32))
    point = {axis: 5}
    assert (value(expr, point), value(as_index(expr), point)) == (2**30, 5 * 2**30)
