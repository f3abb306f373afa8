"""Prints results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.goals import Goal, goals, model_goals
from benchmarks.results import OWN, TUNED, Comparison, Overhead, Results, Roofline
from benchmarks.timing import Timing
from benchmarks.workload import APART, NARROW


def show_timing(timing: Timing) -> str:
    scale, unit = (1, "s") if timing.median >= 1 else (1e3, "ms") if timing.median >= 1e-3 else (1e6, "us")
    return f"{timing.median * scale:.3g} {unit} ({timing.spread:.0%})"


def show_bytes(count: int) -> str:
    scale, unit = (2**20, "MiB") if count >= 2**20 else (2**10, "KiB") if count >= 2**10 else (1, "B")
    return f"{count / scale:.4g} {unit}"


def show_rate(row: Comparison) -> str:
    is_arithmetic = row.operations > 2 * row.bytes and "float" in row.dtype and row.kind != "small weights"
    work, unit = (row.operations, "GFLOP/s") if is_arithmetic else (row.bytes, "GB/s")
    work, unit = (row.operations, "GOP/s") if row.kind == "narrow" else (work, unit)
    return f"{work / row.timings[OWN].median / 1e9:.1f} {unit}"


def comparison_cells(row: Comparison, contestants: Iterable[str], roofline: Roofline | None) -> dict[str, str]:
    if row.failure:
        return {"Row": row.name, OWN: "failed"}
    times = {name: show_timing(timing) for name, timing in row.timings.items()}
    times |= {name: f"{times[name]}, {note}" if name in times else note for name, note in row.notes.items() if note}
    speedups = {"Speed-up": row.speedup(), "Speed-up, tuned": row.speedup(own=TUNED)}
    speedups["Gain from tuning"] = row.speedup((OWN,), TUNED)
    speedups |= {f"Over {name}": row.speedup((name,)) for name in contestants if name not in (OWN, TUNED)}
    share = roofline.share(row) if roofline else None
    workspaces = ", ".join(f"{name} {show_bytes(size)}" for name, size in row.workspaces)
    return {
        "Row": row.name,
        **{name: times.get(name, "") for name in contestants},
        **{heading: f"{speedup:.2f}x" if speedup else "" for heading, speedup in speedups.items()},
        "Rate": "" if row.kind == "program" else show_rate(row),
        "Of roofline": f"{share:.0%}" if share else "",
        "Of a plain read": f"{row.share_of_plain_read():.0%}" if row.plain_read else "",
        "First call": f"{row.first_call:.2f} s" if row.first_call else "",
        "Warm": f"{row.warm_call:.2f} s" if row.warm_call else "",
        "Weights": show_bytes(row.weights) if row.weights else "",
        "Peak memory": show_bytes(row.peak_memory) if row.peak_memory else "",
        "Workspaces": "" if row.kind in ("model", "program") else workspaces or "none",
    }


def goal_cells(goal: Goal) -> dict[str, str]:
    figure = "" if goal.figure is None else goal.unit.format(goal.figure)
    verdict = "met" if goal.is_met else "MISSED" if goal.source else "not measured"
    limit = goal.unit.format(goal.limit)
    return {"Goal": goal.name, "Limit": limit, "Measured": figure, "From": goal.source, "Verdict": verdict}


def overhead_cells(row: Overhead) -> dict[str, str]:
    shown = {name: show_timing(timing) for name, timing in row.timings.items()}
    times = "; ".join(f"{name}: {text}" if len(shown) > 1 else text for name, text in shown.items())
    return {"Overhead": row.name, "Figure": f"{row.figure:.3g} {row.unit}", "Of": row.meaning, "Times": times}


def bandwidth_cells(roofline: Roofline) -> list[dict[str, str]]:
    return [
        {"Data": show_bytes(one.footprint), "Read": f"{one.read / 1e9:.1f} GB/s", "Copy": f"{one.copy / 1e9:.1f} GB/s"}
        for one in roofline.bandwidths
    ]


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Has every column in which some row has something."""
    headings = [heading for one in sorted(rows, key=len, reverse=True) for heading in one]
    lengths = {heading: max(len(row.get(heading, "")) for row in rows) for heading in headings}
    widths = {heading: max(len(heading), length) for heading, length in lengths.items() if length}

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(map(str.ljust, cells, widths.values())) + " |"

    body = [line(row.get(heading, "") for heading in widths) for row in rows]
    return "\n".join([line(widths), line("-" * width for width in widths.values()), *body])


def report(results: Results) -> str:
    heading = f"{results.machine['processor']['name']}, {results.threads} threads. Medians (spread between quartiles)."
    parts = ["\n".join([heading, *(f"{name}: {text}" for name, text in results.contestants.items())])]
    if rows := results.workloads.values():
        parts.append(table([comparison_cells(row, results.contestants, results.roofline) for row in rows]))
        parts.append("Speed-up is the time of the fastest peer, over kernelgen's.")
        if any(row.kind not in APART or row.kind in ("backward", "simulation", "program", *NARROW) for row in rows):
            parts.append(table(list(map(goal_cells, goals(results)))))
        if any(row.kind == "model" for row in rows):
            parts.append(table(list(map(goal_cells, model_goals(results)))))
    if results.roofline:
        parts.append(f"Multiply-add peak: {results.roofline.peak / 1e9:.0f} GFLOP/s in float32.")
        parts.append(table(bandwidth_cells(results.roofline)))
    if results.overheads:
        parts.append(table(list(map(overhead_cells, results.overheads.values()))))
    return "\n\n".join(parts)
