"""Reads a library's kernels, builds them for the host, and checks their source with clang."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.backends.fibers.batches import Batches
from tests.backends.fibers.build import build_for_host, run

HEADERS = Path(__file__).with_name("device")
KERNEL = re.compile(r"\[\[max_total_threads_per_threadgroup\((\d+)\)\]\]\nkernel void (\w+)\((.*?)\s*\) \{", re.DOTALL)
PARAMETER = re.compile(r"\s*(\w+ .*?)\w+ \[\[(\w+)(?:\((\d+)\))?\]\]", re.DOTALL)
SHARED_ARRAY = re.compile(r"\bthreadgroup (\w+ \w+\[\d+\];)")
ATTRIBUTE = re.compile(r"\[\[\w+(\(\d+\))?\]\]")
VECTOR_CONSTRUCTOR = re.compile(r"\b(u?(?:char|short|int|long)[24]|float[24])\(")
# To g++, which has no address spaces, it repeats the one for device memory.
SHARED_OVERLOAD = re.compile(r"^static inline [^(]*\(threadgroup .*?^\}", re.DOTALL | re.MULTILINE)
POSITIONS = {"threadgroup_position_in_grid": "block_index", "thread_position_in_threadgroup": "thread_index"}
BUFFER_SLOTS = 31

executed = Batches()


class Signature(NamedTuple):
    max_threads: int
    # The slots that it reads, in the order in which its entry takes them.
    buffers: list[int]
    has_dynamic_shared: bool


def build(source):
    """Gives the host build and each kernel's signature. A kernel `k` is run through `k_entry`."""
    signatures, entries = {}, []
    for threads, name, parameters in KERNEL.findall(source):
        slots, arguments = [], []
        for declared, attribute, slot in (PARAMETER.fullmatch(each).groups() for each in parameters.split(",")):
            if attribute in POSITIONS:
                arguments.append(f"fibers::{POSITIONS[attribute]}()")
                continue
            if attribute == "buffer":
                assert declared.startswith(("device ", "constant ")) and int(slot) < BUFFER_SLOTS, declared
                slots.append(int(slot))
            memory = f"buffer_{slot}" if attribute == "buffer" else "fibers::dynamic_shared_memory()"
            arguments.append(f"{'*' * ('&' in declared)}static_cast<{declared.replace('&', '*')}>({memory})")
        listed = ", ".join(f"void* buffer_{slot}" for slot in slots)
        entries.append(f"void {name}_entry({listed}) {{ {name}({', '.join(arguments)}); }}\n")
        signatures[name] = Signature(int(threads), slots, "[[threadgroup(0)]]" in parameters)
    plain = SHARED_OVERLOAD.sub("", ATTRIBUTE.sub("", source))
    # Blocks run one after another, so one copy serves them all.
    shared = SHARED_ARRAY.sub(r'static __attribute__((section("fibers_shared"))) \1', plain)
    kernels = [(f"{name}_entry", each.max_threads) for name, each in signatures.items()]
    library = build_for_host(shared + "".join(entries), kernels, "-I", HEADERS)
    executed.add(source)
    return library, signatures


def check_with_clang(source):
    """Raises if types or address spaces are wrong."""
    clang = next(filter(None, map(shutil.which, ["clang", *(f"clang-{n}" for n in range(25, 13, -1))])))
    flags = "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64", "-fsyntax-only", "-w"
    as_opencl = VECTOR_CONSTRUCTOR.sub(r"(\1)(", ATTRIBUTE.sub("", source))
    run(clang, *flags, "-I", HEADERS, "-include", "metal_stdlib", "-", source=as_opencl)
