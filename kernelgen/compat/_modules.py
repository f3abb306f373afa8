"""The modules named `tvm.*`, which exist only in `sys.modules`."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kernelgen.compat._left_out import MissingModuleError, MissingNameError, explain

_HABITUAL = re.compile(r"tvm\.(auto_scheduler|relay\.testing)\b")


class Alias(ModuleType):
    def __init__(self, name: str, names: Mapping[str, Any]) -> None:
        super().__init__(name, "An old spelling of part of kernelgen.")
        public = sorted(name for name in names if name != "_fallback")
        # As a package with an empty path, it has only the submodules that are put in `sys.modules`.
        vars(self).update(names, __all__=public, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))

    def __getattr__(self, name: str) -> Any:
        if (fallback := vars(self).get("_fallback")) and (found := fallback(name)):
            return found
        raise MissingNameError(explain(f"{self.__name__}.{name}", _known_names()))


class _Unused(Alias):
    """A package that scripts import out of habit. Only using it fails."""

    def __call__(self, *args: object, **options: object) -> None:
        raise MissingNameError(explain(self.__name__))


class _MissingModules(Loader):
    """Asked for each `tvm.*` that is not in `sys.modules`, by `from tvm import name` too."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if _HABITUAL.match(name):
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("tvm."):
            raise MissingModuleError(explain(name, _known_names()))
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Unused(spec.name, {})

    def exec_module(self, module: ModuleType) -> None:
        """It has no code to run."""


def publish(namespaces: Mapping[str, Mapping[str, Any]]) -> None:
    modules = {name: Alias(name, names) for name, names in namespaces.items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    sys.modules.update(modules)
    sys.meta_path.insert(0, _MissingModules())


def _known_names() -> list[str]:
    aliases = [module for module in list(sys.modules.values()) if type(module) is Alias]
    return [f"{alias.__name__}.{name}" for alias in aliases for name in vars(alias) if not name.startswith("_")]
