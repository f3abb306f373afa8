"""A registered operator takes flat lists of tensors and floats, and the name of the pass that it is to run."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgen._core.locks import reentrant_lock
from kernelgen._jit.function import Jitted
from kernelgen._jit.reading import Reading
from kernelgen._jit.signature import ArraySpec, leaves
from kernelgen._jit.tracing import assemble
from kernelgen._language.tensor.stored import fingerprint
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import ArgumentError
from kernelgen.torch._forms import flatten_argument, flatten_result, passed_as, restore_argument, with_scalars
from kernelgen.torch._passes import Backward, Mask, Saving, TracedPass, distinct
from kernelgen.torch._sizes import output_shapes

_SCHEMA = "(Tensor[] tensors, float[] floats, str variant) -> Tensor[]"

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
        is_needed = any(wanted) and any(output._buffer.dtype.is_float for output in forward.traced.outputs)
        self.backward = Backward(forward, wanted, may_save) if is_needed else None
        self.running = self.backward.saving if self.backward else forward
        # Raises if the function no longer reads what it did. Derivatives have no need of it.
        self.check: Callable[[], None] = lambda: None


class _Groupings:
    """How each kind of call groups its results. Dynamo would not see a list or a dict grow while it traces."""


class _TorchOperator:
    def __init__(self, jitted: Jitted, name: str) -> None:
        self._jitted = jitted
        self.groupings = _Groupings()
        # The variant and the number of each kind of call.
        self._calls: dict[Any, tuple[str, int]] = {}
        self._readings: dict[Any, Reading] = {}
        self._variants: dict[str, _PassChoice] = {}
        self._op = torch.library.custom_op(name, self._run, mutates_args=(), schema=_SCHEMA)
        self._op.register_fake(self._fake)
        self._op.register_autograd(self._backward, setup_context=self._remember)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, list[Any]]:
        jitted = self._jitted
        parameters, dynamic = jitted._memory.parameters, jitted._dynamic
        values, keywords = jitted._bind(args, kwargs)
        tensors, floats, roots = list[Any](), list[Any](), [jitted._function]
        form = tuple(
            flatten_argument(value, name, dynamic.get(name) or dynamic.get(parameter, {}), tensors, floats, roots)
            for value, (parameter, name) in zip(values, parameters.names(len(values), keywords), strict=True)
        )
        if not tensors:
            raise ArgumentError(f"{jitted.__name__} is an operator of PyTorch, so it needs a tensor.")
        first = tensors[0]
        where = jitted._device({Device("cuda", first.device.index): "a tensor"} if first.device.type == "cuda" else {})
        # A compiled graph would keep the captured values that it was passed.
        is_eager = type(first) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
        reading, must_last = self._reading(form, keywords, where, roots, is_eager), any(_mask(tensors))
        captured = tuple(
            flatten_argument(passed_as(value, first, must_last), name, {}, tensors, floats, [])
            for value, name in zip(reading.check(roots) or (), reading.names, strict=True)
        )
        key = reading, form, captured, keywords, where, _mask(tensors)
        variant, number = self._calls.get(key) or self._calls.setdefault(key, self._prepare(roots, *key))
        return number, self._op(tensors, floats, variant)

    def _reading(self, form: Any, keywords: Any, where: Device, roots: list[Any], may_pass: bool) -> Reading:
        key = form, keywords, where, may_pass
        if (known := self._readings.get(key)) and known.holds(roots, [], []):
            return known
        names = (f"x{position}" for position in itertools.count())
        arguments = tuple(with_scalars(each, names) for each in form)
        for _ in range(2):  # the first trace may fill a cache
            if (reading := self._jitted._read(arguments, keywords, where, roots, [], [], may_pass)).is_lasting:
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
        floats = sum(each is float for each in leaves((*form, *captured)))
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

    def _variant(self, name: str) -> _PassChoice:
        """A name is that of a call, then for each order of derivative, a slash and the inputs that need a gradient."""
        with _lock:
            if name not in self._variants:
                first, _, bits = name.rpartition("/")
                if not first:
                    raise ArgumentError(f"This process has not called {self._jitted.__name__} as the variant {name}.")
                earlier, wanted = self._variant(first), tuple(bit == "1" for bit in bits)
                # What has been saved has no history, so a pass that is to be differentiated again does without.
                backward = Backward(earlier.forward, earlier.wanted, "nothing") if any(wanted) else earlier.backward
                assert backward is not None
                self._variants[name] = _PassChoice(backward.gradients, wanted, "nothing")
            return self._variants[name]

    def _run(self, tensors: Sequence[Any], floats: Sequence[float], variant: str) -> list[Any]:
        arrays = [tensor.detach().resolve_neg() for tensor in tensors]
        (found := self._variant(variant)).check()
        return found.running.run([*arrays, *floats])

    def _fake(self, tensors: Sequence[Any], floats: Sequence[float], variant: str) -> list[Any]:
        running = self._variant(variant).running
        shapes = output_shapes(running.traced, running.inputs, tensors)
        return [
            tensors[0].new_empty(shape, dtype=getattr(torch, output.dtype))
            for output, shape in zip(running.traced.outputs, shapes, strict=True)
        ]

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Any]) -> None:
        tensors, ctx.floats, ctx.variant = inputs
        if (backward := self._variant(ctx.variant).backward) is not None:
            more = output[backward.outputs :]
            ctx.save_for_backward(*tensors, *(output[k] for k in backward.saved if k < backward.outputs), *more)
            ctx.mark_non_differentiable(*more)
            ctx.set_materialize_grads(False)
            ctx.outputs = [(each.shape, each.dtype) for each in output[: backward.outputs]]

    def _backward(self, ctx: Any, given: Sequence[Any]) -> tuple[Any, ...]:
        wanted, kept = self._variant(ctx.variant).wanted, ctx.saved_tensors
        inputs, saved = kept[: len(wanted)], kept[len(wanted) :]
        heads = [
            inputs[0].new_zeros(shape, dtype=dtype) if head is None else head
            for head, (shape, dtype) in zip(given, ctx.outputs, strict=False)
            if dtype.is_floating_point
        ]
        again = _mask([*inputs, *heads])
        tensors = [*inputs, *heads, *([] if any(again) else [each.detach() for each in saved])]
        found = iter(self._op(tensors, ctx.floats, f"{ctx.variant}/{''.join(str(int(bit)) for bit in again)}"))
        return [next(found) if is_wanted else None for is_wanted in wanted], None if ctx.floats else [], None


def _mask(tensors: Sequence[Any]) -> Mask:
    return tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors)
