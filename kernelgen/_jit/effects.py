"""What a function may not do while it is traced, because later calls would not do it again."""

from __future__ import annotations

import contextlib
import random
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from kernelgen import errors
from kernelgen._core.origin import Origin, origin_of, setting, user_origin
from kernelgen._jit import state
from kernelgen._jit.known import released
from kernelgen._jit.reach import Reach
from kernelgen._jit.state import MISSING, StateNode
from kernelgen._language.tensor.context import SizeError
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, constant_of
from kernelgen._language.tensor.producers import Input, host_variables
from kernelgen._language.tensor.tensor import Tensor, producers_behind
from kernelgen._language.tensor.whole import Whole, as_tensor
from kernelgen.errors import DefinitionError

_RANDOM = re.compile(r"rand|rng|seed|pcg|philox|sfc64|mt19937|secrets|uuid|shuffle|sample", re.IGNORECASE)


@contextlib.contextmanager
def refusing_caught_errors() -> Iterator[None]:
    """A function that goes on after a refusal takes a course that it may not take with arrays."""
    with setting(errors._made, []) as made:
        yield
    for error in made:
        if isinstance(error, DefinitionError | SizeError) and _has_left_kernelgen(error):
            message = str(error) if re.match(r"[^\n]+:\d+: ", str(error)) else origin_of(error).explain(str(error))
            error.args = (f"{message}\n  The function catches this error, but cannot be traced past it.",)
            raise error


def _has_left_kernelgen(error: Exception) -> bool:
    """NumPy's C code turns the refusal of a conversion into an error of its own."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    if frame.f_code.co_name in ("__array__", "_required_constant"):
        frame = frame.f_back or frame
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("kernelgen", "contextlib")


def refuse_floating_point_errors(reach: Reach) -> None:
    if place := reach.mentions.places.get("FloatingPointError"):
        remedy = "Test the result with np.isfinite, and choose with np.where."
        raise DefinitionError(place.explain("Kernels never raise this, whatever np.errstate says.", remedy))


def generator_states(reach: Reach) -> list[str]:
    """Another thread may draw from the global generators, so then they count only if the function names them."""
    shared = [random, sys.modules.get("numpy.random")] if threading.active_count() == 1 else []
    return [_state(each) for each in (*reach.generators, *shared) if each is not None]


def _state(generator: Any) -> str:
    if hasattr(generator, "get_state"):
        found = generator.get_state(legacy=False)
    elif hasattr(generator, "getstate"):
        found = None if isinstance(generator, random.SystemRandom) else generator.getstate()
    else:
        bits = getattr(generator, "bit_generator", generator)
        found = bits.state, getattr(bits, "seed_seq", None)
    return repr(found)


def may_make_generators(reach: Reach) -> bool:
    return any(map(_RANDOM.search, reach.mentions.places))


def refuse_random(reach: Reach, name: str) -> NoReturn:
    places, numpy = reach.mentions.places, sys.modules.get("numpy.random")
    drawing = {*dir(random.Random), *(dir(numpy.Generator) + dir(numpy.RandomState) if numpy else ())}
    named = [each for each in places if each in drawing and not each.startswith("_")]
    named += filter(_RANDOM.search, places)
    raise DefinitionError(
        (places[named[0]] if named else user_origin(name)).explain(
            f"{name} draws random numbers while it is traced, so every call would use the same ones.",
            "Use kg.ops.random with a seed that is an argument, or draw the numbers outside and pass them in.",
        )
    )


def release_known_arrays(roots: Any) -> None:
    """Leaves NumPy's own arrays where the function has kept their stand-ins."""
    for node in Reach(roots).nodes[1:]:
        for way, key, child in node.edges if not isinstance(node.value, tuple) else ():
            if way in state._PLACES and (array := released(child.value)) is not child.value:
                state.put(node.value, way, key, array)


def refuse_kept_tensors(before: Reach, roots: Any, name: str) -> None:
    """If the function has left a tensor where it outlives the trace, puts back what was there and raises."""
    nodes, old = Reach(roots).nodes, {id(node.value): node for node in before.nodes}
    kept = [node for node in nodes if id(node.value) not in old and _needs_a_call(node.value)]
    if not kept:
        return
    tainted, places = state.holders(nodes, kept), list[Origin]()
    for node in nodes[1:]:
        for way, key, child in node.edges if id(node.value) in old else ():
            if child in tainted and id(child.value) not in old:
                _restore(old[id(node.value)], way, key)
                words = [word for word in child.name.split(".") if word in before.mentions.places]
                places += [before.mentions.places[word]._replace(action=child.name) for word in words[-1:]]
    raise DefinitionError(
        (places[0] if places else user_origin(name)).explain(
            f"{name} keeps a value that depends on its arguments, but while it is traced that is not yet an array.",
            "Return the value, and store it after the call.",
        )
    )


def _needs_a_call(value: object) -> bool:
    if isinstance(value, Whole):
        tensor: Tensor = as_tensor(value)
        ops = producers_behind([tensor])
        return any(isinstance(op, Input) and op.values is None for op in ops) or bool(host_variables(ops))
    return isinstance(value, ExprLike) and not (isinstance(value, PrimExpr) and constant_of(value) is not None)


def _restore(node: StateNode, way: str, key: Any) -> None:
    holder = node.value
    if isinstance(holder, list) and node.saved is not None:
        holder[:] = node.saved
    elif isinstance(holder, dict) and way == state.ITEM:
        state.put(holder, way, key, node.saved.get(key, MISSING))
    elif way in (state.GLOBAL, state.ENTRY, state.CELL, state.SLOT):
        found = (edge.child.value for edge in node.edges if (edge.way, edge.key) == (way, key))
        state.put(holder, way, key, next(found, MISSING))


def refuse_changes(name: str) -> NoReturn:
    raise DefinitionError(
        user_origin(name).explain(
            f"{name} changes a global, a cell or an attribute, and also uses a captured array as a tensor.",
            "Pass that array as an argument, or make the change outside.",
        )
    )
