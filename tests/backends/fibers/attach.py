"""What puts a double under a process. kernelgen knows nothing of it."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from tests.backends.fibers.build import FOLDER_VARIABLE


def built(name):
    return Path(os.environ[FOLDER_VARIABLE], name)


def load_machine():
    # Global, because kernels call into it.
    return ctypes.CDLL(built("libfibers.so"), ctypes.RTLD_GLOBAL)


def after_import(module_name, change):
    """Waits for kernelgen to import a module, so that a test still sees what kernelgen imports, and when."""

    class Loader(SourceFileLoader):
        @classmethod
        def find_spec(cls, name, path, target=None):
            if name != module_name:
                return None
            spec = PathFinder.find_spec(name, path)
            spec.loader = cls(name, spec.origin)
            return spec

        def exec_module(self, module):
            super().exec_module(module)
            change(module)

    sys.meta_path.insert(0, Loader)
