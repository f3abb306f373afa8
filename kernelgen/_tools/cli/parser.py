"""The commands and their options."""

from __future__ import annotations

import argparse
import difflib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kernelgen._core.extras import own_version
from kernelgen.errors import ArgumentError

_VALUES = """\
Each VALUE goes by position, or as NAME=VALUE:
  1x3x224x224  64x64:float16  1024:int32  'float32[n,128]'   an array of this shape; a name is a symbolic size
  x.npy  inputs.npz                                          arrays from files
  1024  0.5  true  relu                                      a number, a flag or a string
  batch=8                                                    in an ONNX model, the size of a named dimension
"""
_CODES = """\
Exit codes: 0 done; 1 the kernel or the model failed; 2 a bad command line or input file;
3 a driver, device, compiler or package is missing; 70 a fault in kernelgen; 130 interrupted.
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        # Before Python 3.14, argparse takes -1e-3 for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> argparse.Namespace:
    top, commands = _parsers()
    words = _with_whole_targets(words)
    position = next((k for k, word in enumerate(words) if not word.startswith("-")), None)
    if position is None or {"-h", "--help", "-V", "--version"}.intersection(words[:position]):
        top.parse_args(words[:position] or ["--help"])
        top.error(f"name a command: {', '.join(commands)}")
    name = words.pop(position).strip().lower()
    if name == "help":
        return parse([*words[position : position + 1], "--help"])
    if name not in commands:
        close = difflib.get_close_matches(name, commands, 1)
        top.error(f"{name!r} is not a command. " + (f"Try {close[0]}" if close else f"They are {', '.join(commands)}"))
    return commands[name].parse_intermixed_args(words, argparse.Namespace(command=name))


def _with_whole_targets(words: Sequence[str]) -> list[str]:
    """Joins `--target cuda -arch=sm_90`, typed without quotes."""
    joined: list[str] = []
    for word in words:
        follows_target = joined[-2:-1] in (["-t"], ["--target"]) or (joined and joined[-1].startswith("--target="))
        if follows_target and re.match(r"-[a-z][\w-]+=", word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            if 0 < (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole number' if kind is int else 'number'} above 0")

    return read


def _size(text: str) -> tuple[str, float]:
    name, _, size = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a size, such as batch=8")
    return name.strip(), _positive(int)(size)


def _word(text: str) -> str:
    return text.strip().lower()


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    top = _Parser(
        prog="kernelgen", description="Generates fast kernels from Python and from ONNX models.", epilog=_CODES
    )
    top.add_argument("-V", "--version", action="version", version=f"kernelgen {own_version()}")
    group = top.add_subparsers(title="commands", metavar="COMMAND")
    commands: dict[str, _Parser] = {}

    def command(name: str, summary: str, *examples: str, subject: str = "") -> _Parser:
        shown = "".join(f"\n  kernelgen {name} {example}" for example in examples)
        epilog = f"Examples:{shown}" if examples else ""
        if subject:
            epilog = f"{_VALUES}\n{epilog}"
        made = commands[name] = group.add_parser(name, help=summary, epilog=epilog)
        made.description = f"{summary[0].upper()}{summary[1:]}."
        if subject:
            made.add_argument("file", metavar="FILE[:NAME]", help=subject)
            made.add_argument("values", nargs="*", default=[], metavar="VALUE", help="its arguments or inputs")
            made.add_argument(
                "-t", "--target", help="such as cuda, opencl:1 or 'c -mcpu=x86-64-v3' (default: its own, or c)"
            )
            made.add_argument(
                "--typical",
                type=_size,
                action="append",
                default=[],
                metavar="NAME=N",
                help="a symbolic size's usual value",
            )
        return made

    command("devices", "list the devices that are present")

    doctor = command("doctor", "say what works, what is missing and how to install it", "", "cuda onnx")
    doctor.add_argument(
        "names", nargs="*", type=_word, default=[], metavar="NAME", help="a target or an extra that must work"
    )

    demo = command("demo", "build, check and time a fused layer", "--target opencl -o demo.html")
    demo.add_argument("-t", "--target", help="default: a GPU if there is one, else the processor")
    demo.add_argument("--size", type=_positive(int), metavar="N", help="of the matrices (default: 512)")
    demo.add_argument("-o", "--output", metavar="FILE", help="also write its source, its library or its .html page")

    source = "a Python file, and the name of a kernel in it; or an ONNX model"
    compiler = command(
        "compile",
        "turn a kernel or a model into source, a library or a page that explains it",
        "layers.py:dense 64x256 256x128 --target cuda",
        "model.onnx batch=1 -o libmodel.so",
        subject=source,
    )
    compiler.add_argument(
        "-o", "--output", metavar="FILE", help=".so, .o, .html, or source such as .c (default: print source)"
    )
    compiler.add_argument("--cc", metavar="COMMAND", help="the C compiler, for a library or an object")

    run = command(
        "run",
        "run a model or a jitted function on arrays",
        "model.onnx image.npy -o scores.npy",
        "libmodel.so inputs.npz -o outputs.npz --time",
        subject=f"{source}; or a model's library",
    )
    run.add_argument("-o", "--output", metavar="FILE", help="a .npz file, or a .npy file for one output")
    run.add_argument("--time", action="store_true", help="also time some more runs")
    for each in (compiler, run):
        each.add_argument("--log", metavar="FILE", help="use the schedules in a tuning log")

    tune = command("tune", "search for faster schedules", "model.onnx batch=1 --seconds 300", subject=source)
    tune.add_argument(
        "--log", default="tuning.jsonl", metavar="FILE", help="resumed and added to (default: %(default)s)"
    )
    tune.add_argument(
        "--seconds", type=_positive(float), metavar="S", help="when to end (default: 60, without --trials)"
    )
    tune.add_argument("--trials", type=_positive(int), metavar="N", help="how many candidates to compile")
    tune.add_argument(
        "--workers", type=_positive(int), metavar="N", help="trials in flight (default: the cores, up to 4)"
    )
    tune.add_argument("--timeout", type=_positive(float), metavar="S", help="for each step of a trial (default: 15)")
    tune.add_argument("--search", type=_word, choices=("guided", "random", "grid"), help="default: guided")
    tune.add_argument("--seed", type=int, metavar="N", help="of the search (default: 0)")
    tune.add_argument("--plot", metavar="FILE", help="also draw the trials, as .png, .svg or .pdf")

    cache = command("cache", "show or empty the cache of compiled kernels", "", "clear")
    cache.add_argument("action", nargs="?", type=_word, choices=("info", "path", "clear"), default="info")

    for each in commands.values():
        each.add_argument("--json", action="store_true", help="print the report as JSON")
        each.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return top, commands
