"""What a step runs its commands through, and the record that it leaves."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.jobs import run_all

PASSED, FAILED, OUT_OF_TIME, SKIPPED = "passed", "failed", "out of time", "skipped"
WORKERS = min(os.cpu_count(), 16)
MOST_LOG_BYTES, MOST_FAILURES = 12 * 2**20, 200


def status_of(job):
    return OUT_OF_TIME if job.code is None else FAILED if job.code else PASSED


def worst(statuses):
    """A skip shows only where nothing else was done."""
    return min(statuses, key=[FAILED, OUT_OF_TIME, PASSED, SKIPPED].index, default=SKIPPED)


def last_words(job):
    if job.code is None:
        return f"It was ended after {job.seconds:.0f} s." if job.seconds else "There was no time to start it."
    return "\n".join(job.output.strip().splitlines()[-6:])[-1500:]


def read_lines(path):
    """A command that was killed may have left half a line, or no file."""
    text = path.read_text("utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


class Step:
    def __init__(self, options, environment, log, seconds):
        self.options, self.environment, self.parts = options, environment, []
        self._log, self._deadline = log, time.monotonic() + seconds
        log.write_text("")

    @property
    def seconds_left(self):
        return max(self._deadline - time.monotonic(), 0)

    def new_file(self):
        return Path(tempfile.mkdtemp(dir=self.environment["TMPDIR"]), "output.json")

    def run_all(self, commands, share=1, environment=None):
        """Side by side, in that share of the time that is left."""
        deadline = time.monotonic() + share * self.seconds_left
        jobs = run_all(commands, self.environment | (environment or {}), deadline, WORKERS)
        with self._log.open("a", encoding="utf-8") as log:
            log.writelines(str(job) for job in jobs if log.tell() < MOST_LOG_BYTES)
        return jobs

    def python(self, *arguments, **how):
        return self.run_all([[sys.executable, "-m", *arguments]], **how)[0]

    def record(self, name, status, reason="", **data):
        self.parts.append({"name": name, "status": status, **({"reason": reason} if reason else {}), **data})
        print(f"  {status}: {name}" + f"\n{reason}".rstrip().replace("\n", "\n      "), flush=True)

    def record_job(self, name, job, **data):
        self.record(name, status_of(job), "" if job.code == 0 else last_words(job), **data)

    def probe(self, target, **how):
        """A description of the device, or one with `absent` or `broken` and the reason."""
        file = self.new_file()
        job = self.python("tests.gpu.probe", target, file, **how)
        return json.loads(file.read_text()) if job.code == 0 else {"broken": last_words(job) or status_of(job)}

    def pytest(self, name, target, *arguments, workers=WORKERS, share=1, environment=None):
        file, doubles = self.new_file(), ["--with=cuda-double"] if self.options.double else []
        patience = 0.8 * share * self.seconds_left + 1
        job = self.python(
            *("pytest", f"--target={target}", *doubles, "-q", "--tb=short", "--durations=5", "-p", "no:cacheprovider"),
            *("-p", "xdist.plugin", f"--numprocesses={workers}", "--max-worker-restart=1000", "--maxschedchunk=4"),
            *(
                "-p",
                "tests.gpu.outcomes",
                f"--outcomes={file}",
                f"--patience={patience:.0f}",
            ),
            *arguments,
            share=share,
            # Whatever other plugins the machine has stay out of it.
            environment={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1", **(environment or {})},
        )
        lines = read_lines(file)
        # The first failure of a test is the cause of any later one.
        failures = {line["test"]: line["failure"] for line in reversed(lines) if line.get("failure")}
        passed = {line["test"] for line in lines if "test" in line} - failures.keys()
        collected = max((line.get("collected", 0) for line in lines), default=0)
        counts = {"passed": len(passed), "failed": len(failures)}
        counts["not_run"] = max(collected - len(passed) - len(failures), 0)
        status = FAILED if failures else status_of(job)
        summary = ", ".join(f"{count} {word.replace('_', ' ')}" for word, count in counts.items() if count)
        details = sorted(failures)[:10] if failures or status == PASSED else [last_words(job)]
        kept = dict(sorted(failures.items())[:MOST_FAILURES])
        self.record(name, status, "\n".join([summary, *details]).strip(), **counts, failures=kept)

    def harness(self, name, target, rows, peers, rounds=9, share=1, environment=None):
        """A row that ends its process, as a fault does, is recorded, and another process takes the rest."""
        file, end = self.new_file(), self.seconds_left * (1 - share)
        rounds, waiting, failures, results = 1 if self.options.double else rounds, list(rows), {}, {}
        while waiting:
            job = self.python(
                *("benchmarks", *waiting, f"--target={target}", f"--peers={','.join(peers)}", f"--rounds={rounds}"),
                *("--add", f"--json={file}"),
                share=1 - end / max(self.seconds_left, 1e-9),
                environment=environment,
            )
            results = json.loads(file.read_text()) if file.exists() else {}
            done = {*results.get("workloads", ()), *results.get("overheads", ()), *filter(results.get, ["roofline"])}
            waiting = [row for row in waiting if row not in done]
            started = [row for row in re.findall(r"^Measuring (\S+)$", job.output, re.MULTILINE) if row in waiting]
            if job.code is None or not started:
                break
            failures[started[-1]] = last_words(job)
            waiting.remove(started[-1])
        failures |= {row["name"]: row["failure"] for row in results.get("workloads", {}).values() if row["failure"]}
        reasons = [f"{row}: {failure}" for row, failure in failures.items()]
        reasons += [f"Not measured: {', '.join(waiting)}", last_words(job)] if waiting else []
        status = FAILED if failures or (waiting and job.code is not None) else OUT_OF_TIME if waiting else PASSED
        self.record(name, status, "\n".join(reasons), results=results)
        if results:
            redraw = [sys.executable, "-m", "benchmarks", "--redraw", f"--json={file}"]
            [tables] = run_all([redraw], self.environment, time.monotonic() + 5)
            self.parts[-1]["tables"] = tables.output
            print(tables.output, flush=True)
        return results
