"""The public names, as the code has them. `python -m tests.docs.api` writes them to public_names.txt."""

import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import kernelgen

PINNED = Path(__file__).with_name("public_names.txt")
# Internal, though their folders at the top of the repository give them plain names.
_PRIVATE = ("kernelgen.backends.", "kernelgen.templates")
# Loaded by pytest's `-p`, and not imported: that installs the old spellings.
_ENTRY_POINTS = ("kernelgen.compat.plugin",)


def public_modules(package=kernelgen):
    yield package
    for _, name, _ in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{package.__name__}."):
        if "._" not in name and not name.startswith(_PRIVATE) and name not in _ENTRY_POINTS:
            yield from public_modules(importlib.import_module(name))


def members_of(cls):
    """The methods and properties that kernelgen gives a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("kernelgen")]
    kinds = property | functools.cached_property | staticmethod | classmethod
    return sorted(
        {
            name
            for base in own
            for name, member in vars(base).items()
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, kinds))
            if name not in getattr(cls, "__dataclass_fields__", ())
        }
    )


def public_objects(module):
    """By name, with a class's members as `Class.member`."""
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in members_of(value))


def listing():
    lines = ["# Every public name. Each must keep working. `python -m tests.docs.api` rewrites this file."]
    for module in public_modules():
        lines += [f"{module.__name__}:", *(f"    {name}" for name, _ in public_objects(module))]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PINNED.write_text(listing(), "utf-8")
