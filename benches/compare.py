#!/usr/bin/env python3
"""Merges the harnesses' JSON lines into Markdown tables, and draws them as one SVG plot."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from plot import dot_plot

OURS = ("stratapool", "stratapool-global", "stratapool-c")
# The launch or the copy with no allocator at all: shown for scale, and nobody's rival.
USE_ALONE = "use-alone"

# The least speed-up over the fastest peer, by row or else by group. No other row may be lost.
TARGETS = {
    "device/pair/1": 3.0,
    "device/churn/1": 2.25,
    "device/pair/8": 30.0,
    "device/churn/8": 18.75,
    "device/handoff/2": 2.0,
    "device/shared-pair/16": 50.0,
    "device/shared-churn/16": 25.0,
    "device/per-thread-pair/1": 2.0,
    "pinned/pair/1": 1.5,
    "pinned/pair/8": 18.75,
    "pinned/churn/8": 18.75,
    "pinned/handoff/2": 2.0,
    "replay": 3.0,
    "scratch": 1 / 1.2,
    "cold/grow/limited": 0.5,
    "cold/trim/limited": 0.5,
}
C_LIBRARY_TARGET = 2.0
# Time per operation must grow by less than this from a series' first row to its last.
GROWTH_LIMIT = 2.0
# The limit sets cache misses aside, and these rows are made of them.
GROWTH_EXEMPT = "live/random"

COMPARED = {
    "device": "Device memory: ns per allocate + free, per thread",
    "pinned": "Pinned memory: ns per allocate + free, per thread",
    "replay": "Warm replay: ns per allocate + free",
    "cold": "8 GiB in blocks of 256 MiB: ns in all",
    "scratch": "CPU scratch: ns per scope",
}
SCALED = {
    "live": "Scaling with live blocks: ns per allocate + free",
    "streams": "Scaling with streams: ns per allocate + free",
    "full": "Scaling of misses and failures: ns per request",
    "worst": "The worst call: ns per request",
}


@dataclass(frozen=True)
class Timing:
    ns: float
    # The slowest round's or run's time over the fastest's.
    spread: float
    samples: int
    p50_ns: int
    p99_ns: int
    p999_ns: int
    clock_ns: int
    checksum: int
    max_ns: int
    # For a trace: the time per operation of its first pass, and the memory held after that.
    first_pass: tuple[float, int] | None


@dataclass(frozen=True)
class Result:
    row: str
    allocator: str
    backend: str
    # A string is the reason for a failure.
    outcome: Timing | str


# One row's results, by allocator.
Row = dict[str, Result]


def parse(line: str) -> Result:
    fields = json.loads(line)
    outcome: Timing | str
    if "failed" in fields:
        outcome = str(fields["failed"])
    else:
        counts = ("samples", "p50_ns", "p99_ns", "p999_ns", "clock_ns", "checksum", "max_ns")
        figures = {key: int(fields[key]) for key in counts}
        spread = fields["slowest_ns"] / fields["fastest_ns"]
        first = (fields["first_ns"], fields["held_bytes"]) if fields.get("first_ns") else None
        outcome = Timing(float(fields["ns"]), spread, first_pass=first, **figures)
    return Result(fields["row"], fields["allocator"], fields["backend"], outcome)


def load(paths: Iterable[Path]) -> dict[str, Row]:
    runs: dict[str, dict[str, list[Result]]] = {}
    for path in paths:
        for number, line in enumerate(path.read_text().splitlines(), 1):
            try:
                result = parse(line)
            except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
                raise ValueError(f"{path}:{number}: not a result: {error!r}") from error
            runs.setdefault(result.row, {}).setdefault(result.allocator, []).append(result)
    if not runs:
        raise ValueError("there are no results")
    for name, row in runs.items():
        results = [result for each in row.values() for result in each]
        if group_of(name) not in COMPARED | SCALED:
            raise ValueError(f"{name}: unknown group of rows")
        if len({r.outcome.checksum for r in results if isinstance(r.outcome, Timing)}) > 1:
            raise ValueError(f"{name}: the allocators were not given the same requests")
        if len({result.backend for result in results}) > 1:
            raise ValueError(f"{name}: figures from Sim and from a GPU cannot be compared")
    return {name: {who: median(each) for who, each in row.items()} for name, row in runs.items()}


def median(runs: Sequence[Result]) -> Result:
    """The median run of one allocator on one row, or else its first failure."""
    timed = []
    for run in runs:
        if isinstance(run.outcome, str):
            return run
        timed.append(run.outcome)
    timed.sort(key=lambda timing: timing.ns)
    middle = timed[len(timed) // 2]
    spread = max(middle.spread, timed[-1].ns / timed[0].ns)
    return replace(runs[0], outcome=replace(middle, spread=spread))


def group_of(name: str) -> str:
    return name.partition("/")[0]


def timings(row: Row) -> dict[str, Timing]:
    return {name: r.outcome for name, r in row.items() if isinstance(r.outcome, Timing)}


def figure(ns: float) -> str:
    return f"{ns:.1f}" if ns < 100 else f"{ns:,.0f}"


def time_cell(result: Result | None) -> str:
    if result is None:
        return ""
    if isinstance(result.outcome, str):
        return "failed"
    return figure(result.outcome.ns) + ("~" if result.outcome.spread > 1.5 else "")


def percentile_cell(result: Result | None) -> str:
    if result is None or isinstance(result.outcome, str):
        return time_cell(result)
    t = result.outcome
    # A percentile means nothing without a sample above it.
    ranks = ((t.p50_ns, 2), (t.p99_ns, 100), (t.p999_ns, 1000))
    return " / ".join(f"{ns:,}" if t.samples > least else "?" for ns, least in ranks)


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def label(name: str, ours: str) -> str:
    return name + ours.removeprefix("stratapool").replace("-", ", ")


def speed_up_cells(name: str, row: Row, ours: str) -> list[str]:
    target = TARGETS.get(name, TARGETS.get(group_of(name), 1.0))
    target = C_LIBRARY_TARGET if ours == "stratapool-c" else target
    timed = timings(row)
    peers = [t.ns for peer, t in timed.items() if peer not in (*OURS, USE_ALONE)]
    if ours not in timed:
        return ["", f"{target:.2g}x", verdict(False)]
    if not peers:
        return ["", f"{target:.2g}x", "no peer"]
    speed_up = min(peers) / timed[ours].ns
    return [f"{speed_up:.2f}x", f"{target:.2g}x", verdict(speed_up >= target)]


def first_pass_cell(result: Result | None) -> str:
    if result is None or isinstance(result.outcome, str) or not result.outcome.first_pass:
        return ""
    ns, held = result.outcome.first_pass
    return f"{figure(ns)}; {held >> 20:,}"


def comparison(rows: dict[str, Row]) -> list[str]:
    peers = list(dict.fromkeys(name for row in rows.values() for name in row if name not in OURS))
    times, percentiles, first_passes = [], [], []
    for name, row in rows.items():
        for ours in [ours for ours in OURS if ours in row] or OURS[:1]:
            results = [row.get(allocator) for allocator in (ours, *peers)]
            judged = speed_up_cells(name, row, ours)
            times.append([label(name, ours), *map(time_cell, results), *judged])
            percentiles.append([label(name, ours), *map(percentile_cell, results)])
            if first_pass_cell(results[0]):
                first_passes.append([label(name, ours), *map(first_pass_cell, results)])
    header = ["row", "stratapool", *peers]
    cold = [
        "The first, cold pass: ns per allocate + free; MiB of device memory held after it:",
        table(header, first_passes),
    ]
    return [
        table([*header, "speed-up", "target", "result"], times),
        "Median / 99th / 99.9th percentile, ns:",
        table(header, percentiles),
        *(cold if first_passes else []),
    ]


def scaling(rows: dict[str, Row]) -> list[str]:
    series: dict[tuple[str, str], list[Result]] = {}
    for name, row in rows.items():
        for allocator, result in row.items():
            stem = name if group_of(name) == "worst" else name.rpartition("/")[0]
            series.setdefault((stem, allocator), []).append(result)
    lines = []
    for (name, allocator), results in series.items():
        first = results[0].outcome
        for result in results:
            growth = ["", "", ""]
            if isinstance(first, Timing) and isinstance(result.outcome, Timing):
                ratio = result.outcome.ns / first.ns
                growth[0] = f"{ratio:.2f}x"
                judged = result.backend == "cuda" and name != GROWTH_EXEMPT
                if judged and result is not results[0]:
                    growth[1:] = f"under {GROWTH_LIMIT:g}x", verdict(ratio < GROWTH_LIMIT)
            worst = f"{result.outcome.max_ns:,}" if isinstance(result.outcome, Timing) else ""
            cells = time_cell(result), percentile_cell(result), worst
            lines.append([label(result.row, allocator), *cells, *growth])
    header = ["row", "ns", "median / 99th / 99.9th", "longest", "growth", "target", "result"]
    return [table(header, lines)]


def on_sim(rows: dict[str, Row]) -> bool:
    return any(result.backend == "sim" for row in rows.values() for result in row.values())


def notes(rows: dict[str, Row]) -> list[str]:
    text = []
    if on_sim(rows):
        text.append("**This run used the simulated backend. It says nothing about a GPU.**")
    text.append(
        "The speed-up is the fastest peer's time over ours. "
        "A `~` marks a figure whose rounds or runs differed by more than 1.5x."
    )
    clocks = [t.clock_ns for row in rows.values() for t in timings(row).values()]
    if clocks:
        text.append(
            "Percentiles come from a separate pass that times each operation. They include the "
            f"clock's own cost, {min(clocks)} to {max(clocks)} ns in this run, and twice that on "
            "`handoff` and `replay` rows, where the allocate and the free are timed apart."
        )
    return text


def failures(rows: dict[str, Row]) -> list[str]:
    lines = [
        f"- {result.allocator} on {name}: `{result.outcome}`"
        for name, row in rows.items()
        for result in row.values()
        if isinstance(result.outcome, str)
    ]
    return ["## Failures", "\n".join(lines)] if lines else []


def markdown(rows: dict[str, Row]) -> str:
    blocks = notes(rows)
    for titles, tabulate in ((COMPARED, comparison), (SCALED, scaling)):
        for group, title in titles.items():
            members = {name: row for name, row in rows.items() if group_of(name) == group}
            if members:
                blocks += [f"## {title}", *tabulate(members)]
    return "\n\n".join(blocks + failures(rows)) + "\n"


def svg(rows: dict[str, Row]) -> str:
    times = {
        name: {allocator: timing.ns for allocator, timing in timings(row).items()}
        for name, row in rows.items()
        if group_of(name) in COMPARED
    }
    title = "Time per operation" + (", on the simulated backend" if on_sim(rows) else "")
    return dot_plot(f"{title} (left is faster)", times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="JSON lines from one machine")
    parser.add_argument("--svg", type=Path, help="where to write the plot")
    options = parser.parse_args()
    try:
        rows = load(options.results)
        if options.svg:
            options.svg.write_text(svg(rows))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(markdown(rows), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
