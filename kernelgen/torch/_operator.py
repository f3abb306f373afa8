"""A registered operator takes flat lists of tensors and floats, and the name of the pass that it is to run.

PyTorch's dispatcher takes longer than a small kernel, so a call that nothing in PyTorch is watching goes round it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgen._core.locks import reentrant_lock
from kernelgen._jit.function import Jitted
from kernelgen._jit.reading import Reading
from kernelgen._jit.signature import ArraySpec, Scalar, leaves
from kernelgen._jit.tracing import assemble
from kernelgen._language.tensor.stored import fingerprint
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import ArgumentError
from kernelgen.torch._forms import flatten, flatten_result, form_of, passed_as, restore_argument
from kernelgen.torch._passes import Backward, Mask, Saving, TracedPass, distinct
from kernelgen.torch._sizes import output_shapes

_SCHEMA = "(Tensor[] tensors, float[] floats, str variant) -> Tensor[]"
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MAX_CALLS = 1024

_names: set[str] = set()
_lock = reentrant_lock()


def register(jitted: Jitted, name: str | None) -> Callable[..., Any]:
    operator = _TorchOperator(jitted, _claim(name, jitted.__name__))

    groupings = operator.groupings

    # Dynamo leaves this alone, and the later stages of the compiler see only the operator in it. It can return only
    # tensors, so the size of an empty one says how the others are grouped.
    def in_graph(*args: Any, **kwargs: Any) -> list[Any]:
        number, tensors = operator.call(args, kwargs)
        return [*tensors, tensors[0].new_empty((number, 0))]

    torch.compiler.allow_in_graph(in_graph)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            *tensors, marker = in_graph(*args, **kwargs)
            number = marker.shape[0]
        else:
            number, tensors = operator.call(args, kwargs)
        return assemble(getattr(groupings, f"of_{number}"), tensors)

    call.__name__, call.__qualname__, call.__doc__ = jitted.__name__, jitted.__qualname__, jitted.__doc__
    call.__module__ = jitted.__module__
    vars(call)["__signature__"] = jitted._memory.parameters.signature
    # Dynamo limits how often it compiles each code object.
    call.__code__ = call.__code__.replace(co_name=jitted.__name__)
    return call


def _claim(given: str | None, own: str) -> str:
    with _lock:
        if given is None:
            stem = "kernelgen::" + re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", own)
            numbered = (f"{stem}_{n}" for n in itertools.count(2))
            given = next(name for name in itertools.chain([stem], numbered) if name not in _names)
        elif not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", str(given), re.ASCII):
            raise ArgumentError(f'The name of an operator is "namespace::name", not {given!r}.')
        elif given in _names:
            raise ArgumentError(f"An operator is already named {given}.")
        _names.add(given)
        return given


class _PassChoice:
    """A pass, and if it is to be differentiated, with respect to what."""

    def __init__(self, forward: TracedPass, wanted: Mask, may_save: Saving) -> None:
        self.forward, self.wanted = forward, wanted
        is_needed = any(wanted) and any(buffer_of(output).dtype.is_inexact for output in forward.traced.outputs)
        self.backward = Backward(forward, wanted, may_save) if is_needed else None
        self.running = self.backward.saving if self.backward else forward
        # Raises if the function no longer reads what it did. Derivatives have no need of it.
        self.check: Callable[[], None] = lambda: None


class _Groupings:
    """How each kind of call groups its results. Dynamo would not see a list or a dict grow while it traces."""


class KernelgenOperator(torch.autograd.Function):  # type: ignore[misc]
    """What PyTorch makes of a registered backward pass, for a call that goes round the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operator: _TorchOperator, floats: Sequence[float], variant: str, *tensors: Any) -> Any:
        ctx.operator, outputs = operator, operator.variant(variant).running.run([*tensors, *floats])
        operator.remember(ctx, (tensors, floats, variant), outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        return None, None, None, *ctx.operator.backward(ctx, given)[0]


class _TorchOperator:
    def __init__(self, jitted: Jitted, name: str) -> None:
        self._jitted = jitted
        self.groupings = _Groupings()
        # The variant and the number of each kind of call.
        self._calls: dict[Any, tuple[str, int]] = {}
        self._readings: dict[Any, Reading] = {}
        # What those two gave, by the exact sizes of a call that went round the dispatcher.
        self._latest: dict[Any, tuple[Reading, str, int]] = {}
        self._variants: dict[str, _PassChoice] = {}
        self._op = torch.library.custom_op(name, self._run, mutates_args=(), schema=_SCHEMA)
        self._op.register_fake(self._fake)
        self._op.register_autograd(self.backward, setup_context=self.remember)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, list[Any]]:
        parameters = self._jitted._memory.parameters
        values, keywords = (args, ()) if len(args) == parameters.count and not kwargs else parameters.bind(args, kwargs)
        tensors: list[Any] = []
        floats: list[Any] = []
        roots = [self._jitted._function]
        described, is_direct = flatten(values, tensors, floats, roots), _is_unwatched(tensors)
        key = described, keywords, torch.is_grad_enabled()
        known = self._latest.get(key) if is_direct else None
        if known is None or not known[0].holds(roots, [], []):
            known = self._find(described, keywords, tensors, floats, roots)
            if len(self._latest) >= _MAX_CALLS:
                self._latest.clear()
            if is_direct:
                self._latest[key] = known
        elif known[0].names:
            _capture(known[0], tensors, floats, roots)
        return known[2], self._apply(tensors, floats, known[1], is_direct)

    def _apply(self, tensors: list[Any], floats: Sequence[float], variant: str, is_direct: bool) -> list[Any]:
        if not is_direct:
            return list(self._op(tensors, floats, variant))
        if any((found := self.variant(variant)).wanted):
            return list(KernelgenOperator.apply(self, floats, variant, *tensors))
        return found.running.run([*tensors, *floats])

    def _find(
        self, described: Sequence[Any], keywords: Sequence[str], tensors: list[Any], floats: list[Any], roots: list[Any]
    ) -> tuple[Reading, str, int]:
        """Also appends the captured values to the call's own."""
        jitted, dynamic = self._jitted, self._jitted._dynamic
        names = jitted._memory.parameters.names(len(described), keywords)
        form = tuple(
            form_of(each, name, dynamic.get(name) or dynamic.get(parameter, {}))
            for each, (parameter, name) in zip(described, names, strict=True)
        )
        if not tensors:
            raise ArgumentError(f"{jitted.__name__} is an operator of PyTorch, so it needs a tensor.")
        first = tensors[0]
        where = jitted._device({Device("cuda", first.device.index): "a tensor"} if first.device.type == "cuda" else {})
        # A compiled graph would keep the captured values that it was passed.
        is_eager = type(first) in _PLAIN and not torch.compiler.is_compiling()
        reading = self._reading(form, keywords, where, roots, is_eager)
        passed = zip(_capture(reading, tensors, floats, roots), reading.names, strict=True)
        key = reading, form, tuple(form_of(*each, {}) for each in passed), keywords, where, _mask(tensors)
        return reading, *(self._calls.get(key) or self._calls.setdefault(key, self._prepare(roots, *key)))

    def _reading(self, form: Any, keywords: Any, where: Device, roots: list[Any], may_pass: bool) -> Reading:
        key = form, keywords, where, may_pass
        if (known := self._readings.get(key)) and known.holds(roots, [], []):
            return known
        for _ in range(2):  # the first trace may fill a cache
            if (reading := self._jitted._read(form, keywords, where, roots, [], [], may_pass)).is_lasting:
                self._readings[key] = reading
                return reading
        raise ArgumentError(
            f"{self._jitted.__name__} changes a global, a cell or an attribute each time that it runs, which an "
            "operator cannot do. Make the change outside."
        )

    def _prepare(
        self,
        roots: list[Any],
        reading: Reading,
        form: tuple[Any, ...],
        captured: tuple[Any, ...],
        keywords: Sequence[str],
        where: Device,
        wanted: Mask,
    ) -> tuple[str, int]:
        jitted, count = self._jitted, len(form) - len(keywords)
        # Known once the function has been traced.
        grouping: Any = None

        def check() -> None:
            if reading.check(roots) is None:
                raise ArgumentError(
                    f"Something that {jitted.__name__} reads has changed since the forward pass, or since "
                    "torch.compile traced it. Pass what changes as an argument."
                )

        def called(tensors: Sequence[Any], floats: Sequence[Any], is_traced: bool) -> list[Any]:
            nonlocal grouping
            arrays, scalars, outputs, objects = iter(tensors), iter(floats), list[Any](), [jitted, *roots[1:]]
            if is_traced:
                check()
                own = [restore_argument(each, arrays, scalars, roots) for each in (*form, *captured)]
                arrays, scalars, objects = (
                    iter(tensors),
                    iter(floats),
                    list(reading.roots_with(roots, own[len(form) :])),
                )
            values = [restore_argument(each, arrays, scalars, objects) for each in form]
            result = objects[0](*values[:count], **dict(zip(keywords, values[count:], strict=True)))
            grouping = flatten_result(result, outputs)
            return outputs

        inputs = [each for each in leaves((*form, *captured)) if isinstance(each, ArraySpec)]
        floats = sum(isinstance(each, Scalar) for each in leaves((*form, *captured)))
        forward = TracedPass(
            lambda t, f: distinct(t, called(t, f, True)), inputs, floats, jitted, where, jitted.__name__
        )
        # The function itself has its own schedule, if it has been given one or tuned.
        forward.run = lambda values: called(values[: len(inputs)], values[len(inputs) :], False)
        is_scheduled = jitted._scheduler or jitted._log or jitted._memory.tuned
        with _lock:
            variant = _PassChoice(forward, wanted, "outputs" if is_scheduled else "stages")
            variant.check = check
            # PyTorch keeps compiled graphs on disk by this name, with the shapes of the results.
            traced = variant.running.traced
            number = len(self._variants)
            name = f"{fingerprint(traced.outputs, traced.args)[:16]}-{number}"
            setattr(self.groupings, f"of_{number}", grouping)
            self._variants[name] = variant
            return name, number

    def variant(self, name: str) -> _PassChoice:
        """A name is that of a call, then for each order of derivative, a slash and the inputs that need a gradient."""
        if found := self._variants.get(name):
            return found
        with _lock:
            if name not in self._variants:
                first, _, bits = name.rpartition("/")
                if not first:
                    raise ArgumentError(f"This process has not called {self._jitted.__name__} as the variant {name}.")
                earlier, wanted = self.variant(first), tuple(bit == "1" for bit in bits)
                # What has been saved has no history, so a pass that is to be differentiated again does without.
                backward = Backward(earlier.forward, earlier.wanted, "nothing") if any(wanted) else earlier.backward
                assert backward is not None
                self._variants[name] = _PassChoice(backward.gradients, wanted, "nothing")
            return self._variants[name]

    def _run(self, tensors: Sequence[Any], floats: Sequence[float], variant: str) -> list[Any]:
        arrays = [tensor.detach().resolve_neg() for tensor in tensors]
        (found := self.variant(variant)).check()
        return found.running.run([*arrays, *floats])

    def _fake(self, tensors: Sequence[Any], floats: Sequence[float], variant: str) -> list[Any]:
        running = self.variant(variant).running
        shapes = output_shapes(running.traced, running.inputs, tensors)
        return [
            tensors[0].new_empty(shape, dtype=getattr(torch, output.dtype))
            for output, shape in zip(running.traced.outputs, shapes, strict=True)
        ]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Any]) -> None:
        tensors, ctx.floats, ctx.variant = inputs
        if (backward := self.variant(ctx.variant).backward) is not None:
            more = output[backward.outputs :]
            ctx.save_for_backward(*tensors, *(output[k] for k in backward.saved if k < backward.outputs), *more)
            ctx.mark_non_differentiable(*more)
            ctx.set_materialize_grads(False)
            ctx.outputs = [(each.shape, each.dtype) for each in output[: backward.outputs]]

    def backward(self, ctx: Any, given: Sequence[Any]) -> tuple[Any, ...]:
        wanted, kept = self.variant(ctx.variant).wanted, ctx.saved_tensors
        inputs, saved = kept[: len(wanted)], kept[len(wanted) :]
        heads = [
            inputs[0].new_zeros(shape, dtype=dtype) if head is None else head
            for head, (shape, dtype) in zip(given, ctx.outputs, strict=False)
            if dtype.is_floating_point
        ]
        again = _mask([*inputs, *heads])
        tensors = [*inputs, *heads, *([] if any(again) else [each.detach() for each in saved])]
        variant = f"{ctx.variant}/{''.join(['01'[bit] for bit in again])}"
        found = iter(self._apply(tensors, ctx.floats, variant, _is_unwatched(tensors)))
        return [next(found) if is_wanted else None for is_wanted in wanted], None if ctx.floats else [], None


def _capture(reading: Reading, tensors: list[Any], floats: list[Any], roots: list[Any]) -> tuple[Any, ...]:
    """Appends the values that the function reads by itself, and describes them."""
    must_last = any(_mask(tensors))
    return flatten([passed_as(each, tensors[0], must_last) for each in reading.check(roots) or ()], tensors, floats, [])


def _is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors with memory, and no compiler, tracer, transform, mode or profiler is on."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor():
            return False
        if torch._is_functional_tensor(tensor):  # it is of the plain class, but its values are another tensor's
            return False
    return not (
        torch.compiler.is_compiling()
        or (torch.is_inference_mode_enabled() and torch.is_grad_enabled())
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def _mask(tensors: Sequence[Any]) -> Mask:
    return tuple([each.requires_grad for each in tensors]) if torch.is_grad_enabled() else (False,) * len(tensors)
