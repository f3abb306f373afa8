"""What `tvm.testing` has beyond `kernelgen.testing`. pytest is imported only when it is used."""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any

import kernelgen as kg
from kernelgen import testing
from kernelgen.compat._adapt import with_old_keywords
from kernelgen.compat._contrib import parse_compute_version
from kernelgen.compat._hardware import enabled
from kernelgen.compat._nodes import Analyzer
from kernelgen.testing._marks import requires

PLUGIN = "kernelgen.compat.plugin"
_rows = itertools.count()
_NEVER_PRESENT = "cublas cudagraph cudnn cutlass hexagon matrixcore micro nvptx rpc tensorcore"


def main() -> None:
    """Runs the tests of the calling file."""
    import pytest

    sys.exit(pytest.main(["-p", PLUGIN, sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def parameter(*values: Any, ids: Any = None, by_dict: dict[str, Any] | None = None) -> Any:
    """A fixture that takes each of the values, under the name that it is assigned to."""
    import pytest

    params, ids = (list(by_dict.values()), list(by_dict)) if by_dict else (list(values), ids)
    return pytest.fixture(params=params, ids=ids)(lambda request: request.param)


def parameters(*value_sets: Sequence[Any], ids: Any = None) -> list[Any]:
    """A fixture for each column. They take their values from one row, which is a fixture of the calling module."""
    import pytest

    row = f"parameters_{next(_rows)}"
    sys._getframe(1).f_globals[row] = parameter(*value_sets, ids=ids)

    def column(position: int) -> Any:
        def value(**rows: Any) -> Any:
            return rows[row][position]

        vars(value)["__signature__"] = inspect.Signature([inspect.Parameter(row, inspect.Parameter.KEYWORD_ONLY)])
        return pytest.fixture(value)

    return list(map(column, range(len(value_sets[0]))))


def assert_prim_expr_equal(lhs: object, rhs: object) -> None:
    if not Analyzer().can_prove_equal(lhs, rhs):
        raise AssertionError(f"{lhs} is not known to equal {rhs}.")


def fixture(func: Any = None, *, cache_return_value: bool = False) -> Any:
    import pytest

    return pytest.fixture(func)


def requires_package(*packages: str) -> Any:
    return requires(", ".join(packages), lambda: all(map(importlib.util.find_spec, packages)))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0) -> Any:
    least = major_version, minor_version
    is_present = enabled("cuda") and parse_compute_version(kg.cuda().compute_version) >= least
    return requires(f"compute capability {major_version}.{minor_version}", lambda: is_present)


def _on_processor(names: Sequence[str]) -> Callable[..., Any]:
    return requires(f"an {names[0]} processor", lambda: platform.machine() in names)


NAMES = {
    **{f"requires_{name}": requires(name, lambda: False) for name in _NEVER_PRESENT.split()},
    "assert_allclose": with_old_keywords(testing.assert_allclose, verbose=None),
    "assert_prim_expr_equal": assert_prim_expr_equal,
    "device_enabled": enabled,
    "fixture": fixture,
    "known_failing_targets": testing.exclude_targets,
    "main": main,
    "parameter": parameter,
    "parameters": parameters,
    "requires_aarch64": _on_processor(["aarch64", "arm64"]),
    "requires_cuda_compute_version": requires_cuda_compute_version,
    "requires_package": requires_package,
    "requires_x86": _on_processor(["x86_64", "AMD64"]),
    "slow": testing.uses_gpu,  # it too only describes a test
}
