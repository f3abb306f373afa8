"""The tuned column."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import kernelgen as kg
from benchmarks.contestants import Arrays, Kernelgen, Prepared
from benchmarks.first_call import CACHES
from benchmarks.results import DEFAULT_STAYS, OWN, TUNED
from benchmarks.rows.scheduled import ByHand
from benchmarks.workload import Array, Spelling, Workload


class Tuned(Kernelgen):
    """The same functions and models, built from a log that `kg.tune` has just written."""

    name = TUNED

    def __init__(self, target: str, seconds: float, logs: Path) -> None:
        super().__init__(target)
        self.description = f"kernelgen after kg.tune, with {seconds:g} s a row"
        self._seconds, self._logs = seconds, logs
        self._log, self._note = logs, ""

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if workload.kind != "program" and not any(isinstance(one, ByHand) for one in workload.spelled_for(OWN)):
            self._log = self._logs / f"{workload.name}.jsonl"
            self._log.unlink(missing_ok=True)
            for prepared in super().prepare(workload, arrays):
                yield replace(prepared, note=self._note)

    def jit(self, spelling: Spelling, inputs: Arrays) -> Any:
        self._tune(spelling, *inputs)
        return kg.jit(spelling, target=self.target, log=self._log)

    def build_model(self, mod: Any, params: Any) -> Any:
        self._tune(mod, params=params)
        return kg.graph.build(mod, self.target, params=params, log=self._log)

    def _tune(self, *args: Any, **options: Any) -> None:
        # With what earlier runs compiled, the workers would get through more candidates.
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, {cache: os.path.join(empty, cache) for cache in CACHES}),
        ):
            result = kg.tune.tune(
                *args, target=self.target, seconds=self._seconds, log=self._log, progress=False, **options
            )
        print(result, file=sys.stderr)
        self._note = DEFAULT_STAYS if all(kernel.speedup == 1 for kernel in result.kernels) else ""
