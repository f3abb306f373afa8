"""Runs a subcommand, and prints its report or its failure."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

from kernelgen._core.origin import user_origin
from kernelgen._core.printable import printable
from kernelgen._tools.cli import parser
from kernelgen._tools.cli.outcome import Exit, Report, failure
from kernelgen.errors import KernelgenWarning


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # Where no line of a user's program is to blame, a message names the line that called this.
    launcher = re.compile(re.escape(str(user_origin(""))) + r"(.*\n +)?")

    def warn(message: object, *_: object, **__: object) -> None:
        _say("warning", launcher.sub("", str(message)))

    try:
        options = parser.parse(words)
        # Only the report goes to stdout, whatever a user's file prints.
        with (
            contextlib.redirect_stdout(sys.stderr),
            warnings.catch_warnings(action="default", category=KernelgenWarning),
        ):
            warnings.showwarning = warn
            report = importlib.import_module(f"kernelgen._tools.cli.{options.command}").execute(options)
    except (Exception, KeyboardInterrupt) as error:
        if "--traceback" in words:
            traceback.print_exception(error)
        message, code = failure(error)
        _say("error", message := launcher.sub("", message))
        report = Report({"error": message, "exit_code": code}, "", code)
    text = json.dumps(report.data, indent=2, allow_nan=False) if "--json" in words else printable(report.text)
    return _print(text) or report.code


def _say(kind: str, message: str) -> None:
    print(f"kernelgen: {kind}: {printable(message)}", file=sys.stderr)


def _print(text: str) -> Exit:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if text:
            print(text.removesuffix("\n"), flush=True)
    except OSError as error:
        # Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return Exit.PIPE_CLOSED
        _say("error", f"The output cannot be written: {error.strerror}.")
        return Exit.FAILED
    return Exit.OK
