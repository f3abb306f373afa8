"""Puts the double under this process."""

import sys
from pathlib import Path


def attach():
    sys.path.insert(0, str(Path(__file__).with_name("binding")))
