"""One name means one thing."""

import collections
import re
from pathlib import Path

import kernelgen

ROOT = Path(kernelgen.__file__).parent
# The public API, or the classic one that `compat` provides, fixes all of each row but one.
SHARED = {
    "Backend": ["_runtime/devices/backend.py", "graph/_onnx/backend.py"],
    "Buffer": ["_core/ir/expr.py", "_language/tensor/pointers.py"],
    "Expr": ["_core/ir/expr.py", "graph/_ir/expr.py"],
    "Kernel": ["_auto/kernel.py", "_core/ir/program.py"],
    "Op": ["_core/ir/expr.py", "compat/_intrinsics.py"],
    "PassContext": ["compat/_building.py", "graph/_passes/context.py"],
    "Task": ["_auto/logs/task.py", "compat/_autotvm.py"],
    "Var": ["_core/ir/expr.py", "_language/tensor/nodes.py", "graph/_ir/expr.py"],
}


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    # `rglob` does not follow the link to the back ends.
    for path in sorted({*ROOT.rglob("*.py"), *(ROOT / "backends").rglob("*.py")}):
        for name in re.findall(r"^class _*(\w+)", path.read_text("utf-8"), re.MULTILINE):
            homes[name].append(path.relative_to(ROOT).as_posix())
    assert "backends/sim/machine.py" in homes["Interpreter"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == SHARED
