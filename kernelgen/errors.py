"""Everything that kernelgen raises or warns."""

import contextvars as _contextvars

__all__ = [
    "ArgumentError",
    "CompileError",
    "DefinitionError",
    "DeviceError",
    "FormatError",
    "KernelgenError",
    "KernelgenWarning",
    "ScheduleError",
    "SimulationError",
]


# While a function is traced, the errors that are made, since it may catch one that NumPy would not have raised.
_made: _contextvars.ContextVar[list[Exception] | None] = _contextvars.ContextVar("kernelgen_errors", default=None)


class KernelgenError(Exception):
    """The base of every kernelgen error."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (made := _made.get()) is not None:
            made.append(self)

    def __init_subclass__(cls) -> None:
        # A traceback calls an error of one of our private classes by its public base, which is what users can catch.
        if cls.__module__.startswith("kernelgen.") and "._" in cls.__module__:
            public = next(base for base in cls.__mro__ if base.__module__ == __name__)
            cls.__module__, cls.__qualname__ = __name__, public.__qualname__

    def __reduce__(self) -> tuple[object, ...]:
        kind = type(self)
        return globals()[kind.__qualname__] if kind.__module__ == __name__ else kind, self.args, vars(self)


class DefinitionError(KernelgenError):
    """A tensor expression has no meaning."""


class ScheduleError(KernelgenError):
    """A schedule would change the answer, or does not fit the target."""


class CompileError(KernelgenError):
    """Source could not be generated or compiled for a target."""


class ArgumentError(KernelgenError):
    """A call was given values that do not match what was built."""


class DeviceError(KernelgenError):
    """A device is missing, or failed."""


class FormatError(KernelgenError):
    """A stored file is damaged, foreign or too new."""


class SimulationError(KernelgenError):
    """The simulator saw a kernel misbehave."""


class KernelgenWarning(UserWarning):
    """The result is right, but a hint was not honoured or the kernel will be slow."""
