"""The examples and the README's program, run as a user would run them. Each checks itself against NumPy."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.mark.parametrize(
    "name", ["vector_add", "row_sum", "gpu_matmul", "tensor_core_matmul", "cpu_matmul", "segmented_argsort"]
)
def test_an_example_matches_numpy(name):
    assert "matches NumPy" in run(ROOT / "examples" / f"{name}.py")


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/language.md", "docs/schedules.md", "docs/imperative.md", "docs/jit.md", "docs/models.md"],
)
def test_the_programs_of_a_page_run(page):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert run("-c", "\n".join([*programs, "print('finished')"])).endswith("finished\n")
    assert programs
