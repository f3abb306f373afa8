"""The packages of the extra `tune`, which load at their first use."""

import importlib
from typing import Any

from kernelgen._core.extras import install_command
from kernelgen.errors import KernelgenError


class MissingExtraError(KernelgenError, ImportError):
    pass


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"kg.tune needs {package}, which did not load ({error}). Install the extra: {install_command('tune')}"
        ) from None
