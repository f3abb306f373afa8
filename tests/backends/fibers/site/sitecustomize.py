"""Python imports this as it starts, so that a process started by a test has the doubles too."""

import importlib
import os

from tests.backends.fibers.build import DOUBLES_VARIABLE

for double in os.environ.get(DOUBLES_VARIABLE, "").split():
    importlib.import_module(f"tests.backends.{double}.attach").attach()
