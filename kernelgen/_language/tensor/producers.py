"""What computes each tensor, as plain records. The compiler reads these; users hold a `Tensor` or an `Operation`."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen._core.dtype import DType
from kernelgen._core.ir.expr import Address, Buffer, Expr, Extern, Var
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Let, Store, is_parallel
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import expressions, postorder, sources_first, statements, variables
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.definition import Definition

# The indices of the branches that are being defined, outermost first.
open_arms = contextvars.ContextVar[tuple[Varying, ...]]("kernelgen_arms", default=())
next_serial = itertools.count().__next__

# An attribute of a stage whose values are also computed elsewhere, where its products may have other readers.
IS_SHARED = "is_shared"


class TensorBuffer(Buffer):
    """Lets a load lead back to what computes the tensor that it reads, and so to the whole graph."""

    producer: Producer
    # The `Tensor` that users hold, once one has asked for it.
    face: Any
    # Makes the rule for its gradient, if that is not to follow from its definition.
    gradient_rule: Callable[[], Any] | None = None


class Producer:
    """What computes one or more tensors."""

    # The `Operation` that users hold, once one has asked for it.
    face: Any

    def __init__(
        self,
        name: str,
        outputs: Sequence[Buffer],
        origin: Origin,
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.outputs, self.origin = name, tuple(outputs), origin
        self.tag, self.attrs = tag, dict(attrs or {})
        # What a call's sizes must meet for the outputs to have a meaning.
        self.requirements: tuple[Check, ...] = ()
        # The branches that it was defined in. It runs only where they are taken, unless it is used outside them.
        self.arms, self.serial = open_arms.get(), next_serial()
        for output in outputs:
            # A stage that a schedule rewrites shares its outputs with the one that the user defined.
            vars(output).setdefault("producer", self)

    @property
    def inputs(self) -> list[Buffer]:
        return []

    @property
    def expressions(self) -> list[Expr]:
        """All in which a size or a scalar may stand."""
        return [size for output in self.outputs for size in output.shape]

    @property
    def parts(self) -> list[Buffer]:
        """The inputs that are computed wherever it is."""
        return []

    @property
    def varyings(self) -> list[Varying]:
        """The indices of loops, and the sizes from data, that it follows."""
        required = [check.condition for check in self.requirements]
        return varyings(*self._own_varyings, *required) if required else self._own_varyings

    @functools.cached_property
    def _own_varyings(self) -> list[Varying]:
        return varyings(*self.expressions)

    @property
    def sources(self) -> list[Buffer]:
        """Its inputs, and what gives their values to the sizes that are read from data."""
        return [*self.inputs, *(var.source for var in self.varyings if var.source)]

    @property
    def overwrites(self) -> Mapping[Buffer, Buffer]:
        """The outputs that are changed versions of an input, and those inputs."""
        return {}


class Input(Producer):
    """A `te.placeholder`."""

    # The NumPy array that a constant holds.
    values: Any = None


class Computed(Producer):
    """A `te.compute`."""

    def __init__(
        self, name: str, definition: Definition, tag: str = "", attrs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(name, definition.outputs, definition.origin, tag, attrs)
        self.definition = definition

    @property
    def inputs(self) -> list[Buffer]:
        return self.definition.inputs

    @property
    def expressions(self) -> list[Expr]:
        definition, reduction = self.definition, self.definition.reduction
        combined = (*reduction.combiner.results, *reduction.combiner.identities) if reduction else ()
        return [*super().expressions, *definition.inner_expressions, *definition.outer_expressions, *combined]


@dataclass(frozen=True)
class Code:
    """Statements that a user wrote, and the C source that they call."""

    body: Body
    imports: tuple[str, ...] = ()


class Imperative(Producer):
    """A `te.extern`. `views` has the tensor's buffer for each flat buffer that the code uses."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        code: Code,
        views: Mapping[Buffer, Buffer],
        origin: Origin,
    ) -> None:
        super().__init__(name, outputs, origin)
        self._inputs, self.code, self.views = tuple(inputs), code, dict(views)

    @property
    def inputs(self) -> list[Buffer]:
        return list(self._inputs)

    @property
    def expressions(self) -> list[Expr]:
        allocated = [stmt.buffer for stmt in statements(self.code.body) if isinstance(stmt, Allocate)]
        return [*super().expressions, *expressions(self.code.body), *(n for each in allocated for n in each.shape)]

    @functools.cached_property
    def is_one_threads_work(self) -> bool:
        """Whether it is plain loops over its own tensors and local arrays, which any thread could run."""
        for stmt in statements(self.code.body):
            is_spread = isinstance(stmt, For) and (stmt.kind == "bound" or is_parallel(stmt))
            is_shared = isinstance(stmt, Allocate) and stmt.buffer.scope != "local"
            if is_spread or is_shared or not isinstance(stmt, For | If | Let | Store | Allocate):
                return False
        is_direct = all(view.dtype == buffer.dtype and len(view.shape) == 1 for view, buffer in self.views.items())
        return is_direct and not any(isinstance(node, Address | Extern) for node in postorder(self.expressions))


def new_buffer(name: str, dtype: DType, shape: Sequence[Expr]) -> Buffer:
    """The buffer of a new tensor, for a producer to adopt."""
    return TensorBuffer(name, dtype, tuple(shape))


def output_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}.v{position}" for position in range(count)]


def made_by(buffer: Buffer) -> Producer:
    assert isinstance(buffer, TensorBuffer)
    return buffer.producer


def first_version(buffer: Buffer) -> Buffer:
    """The tensor that became this one by being changed, again and again."""
    while earlier := made_by(buffer).overwrites.get(buffer):
        buffer = earlier
    return buffer


def producers_first(last: Sequence[Producer], ends: Container[Producer] = ()) -> list[Producer]:
    """Some producers and all that they read, short of the `ends`, in an order that can run."""
    return sources_first(last, lambda each: [source for source in map(made_by, each.sources) if source not in ends])


def definitions_of(producers: Iterable[Producer]) -> list[Definition]:
    return [producer.definition for producer in producers if isinstance(producer, Computed)]


def host_variables(producers: Iterable[Producer]) -> list[Var]:
    """The sizes and scalars that some producers use, ordered by structure."""
    used = variables(*(e for each in producers for e in each.expressions))
    return [var for var in used if var.is_from_host and not isinstance(var, Varying)]
