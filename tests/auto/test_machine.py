"""What the rules know of the machine, and where their numbers stand."""

import ast
import re
from pathlib import Path

import kernelgen as kg
from kernelgen import _auto
from kernelgen._auto.logs.task import stated_target
from kernelgen._core.target import processors
from kernelgen.backends import resolve_target
from kernelgen.target import Target
from tests.auto.programs import scheduled

AVX512 = "c -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -num-cores=2"


def test_a_core_gets_its_part_of_a_shared_cache(tmp_path):
    caches = [(1, "Data", "48K", "3"), (1, "Instruction", "32K", "3"), (2, "Unified", "2048K", "00,000000ff")]
    caches += [(3, "Unified", "8192K", "ff,ffffffff"), (4, "Unified", "131072K", "ff"), (2, "Unified", "", "3")]
    (tmp_path / "topology").mkdir()
    (tmp_path / "topology/thread_siblings").write_text("00,00000003\n")
    for number, values in enumerate(caches):
        (folder := tmp_path / f"cache/index{number}").mkdir(parents=True)
        for name, value in zip(("level", "type", "size", "shared_cpu_map"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert list(processors.host_caches(tmp_path).values()) == [48 << 10, 512 << 10, 8 << 20]
    assert processors.host_caches(tmp_path / "absent") == {}


def test_only_this_machine_has_its_caches_and_no_log_is_filed_under_them(monkeypatch):
    monkeypatch.setattr(processors, "host_caches", lambda: {"l2_cache_size_bytes": 1234})
    targets = ["c", "c -mcpu=native", "c -l2_cache_size_bytes=99", "c -mcpu=haswell", "c -device=arm_cpu", "cuda"]
    assert [Target(each).attrs.get("l2_cache_size_bytes") for each in targets] == [1234, 1234, 99, None, None, None]
    assert str(stated_target(resolve_target("c"), kg.cpu())) == "c"


def test_caches_size_the_blocks_and_decide_what_bypasses_them():
    def printed(option, function, *specs):
        return str(scheduled(f"{AVX512} {option}", function, *specs)[0])

    small = "-l2_cache_size_bytes=262144"
    products = [printed(option, lambda x, y: x @ y, (512, 2048), (2048, 512)) for option in ("", small)]
    assert ["depth_block" in each for each in products] == [False, True]
    copies = [printed(option, lambda x: x + 1, (2**21,)) for option in ("", "-l3_cache_size_bytes=8388608")]
    assert ["streaming_stores" in each for each in copies] == [False, True]


def test_few_rows_are_multiplied_by_long_runs_of_the_other_operand():
    printed = str(scheduled(AVX512, lambda x, y: x @ y, (16, 1024), (1024, 4096))[0])
    assert re.search(r"factor=(\d+), names=..column_block", printed)[1] == "16"


def test_no_rule_holds_a_number_without_a_name():
    """Apart from the options that a tuner may try, and positions in lists."""
    unnamed = []
    for path in Path(*_auto.__path__).glob("[acfg]*/*.py"):
        functions = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]
        nodes = {node for function in functions for node in ast.walk(function)}
        exempt = [node.args[2] for node in nodes if getattr(getattr(node, "func", None), "attr", "") == "choose"]
        exempt += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
        numbers = [node for node in nodes.difference(*map(ast.walk, exempt)) if isinstance(node, ast.Constant)]
        unnamed += [
            (path.name, n.lineno) for n in numbers if isinstance(n.value, int | float) and n.value not in (0, 1, 2)
        ]
    assert not unnamed
