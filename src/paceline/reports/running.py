"""Charts of how runs went: their speed and failures, each worker's time and share, staleness, memory and GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from paceline.reports.charts import GREY, RED, BarChart, Bars, Chart, LineChart, Marker, Series, colour
from paceline.reports.learning import curve
from paceline.reports.run import Line, Run

_PARTS = {
    "compute_seconds": ("computing", colour(0)),
    "reading_seconds": ("reading", colour(2)),
    "communication_seconds": ("communicating", colour(1)),
    "wait_seconds": ("waiting", "#b9c0cc"),
}
_INTERVALS, _MOST_WORKERS, _MOST_BARS = 60, 16, 12


def running_charts(runs: Sequence[Run]) -> Iterator[Chart]:
    names = [run.name if runs[1:] else "" for run in runs]
    markers = [] if runs[1:] else list(_failures(runs[0]))
    speeds = [_timed(name, _speeds(run), number) for number, (name, run) in enumerate(zip(names, runs, strict=True))]
    yield LineChart("Speed", speeds, "seconds", "rows a second", markers=markers, from_zero=True)
    yield _time_by_run(runs) if runs[1:] else _time_by_worker(runs[0])
    if not runs[1:]:
        yield _shares(runs[0], markers)
    yield _staleness(runs)
    memory = [_timed(names[number], _memory(run), number) for number, run in enumerate(runs)]
    yield LineChart("Memory", memory, "seconds", "bytes", from_zero=True)
    yield LineChart("GPU use", list(_gpus(runs, "utilisation")), "seconds", from_zero=True, percent=True)
    yield LineChart("GPU memory", list(_gpus(runs, "memory_bytes")), "seconds", "bytes", from_zero=True)


def _timed(name: str, points: Sequence[tuple[float, float | None]], number: int) -> Series:
    """Return a series over time. It is empty if the run was too short for two samples."""
    return replace(curve(name, points if points[1:] else (), colour(number)), dots=False)


def _failures(run: Run) -> Iterator[Marker]:
    for each in run.events_of("loss"):
        yield Marker(run.elapsed(each.get("lost_at") or each["time"]), f"{each.get('role', 'member')} lost", RED)
    for kind, text, shade in (
        ("takeover", "recovered", colour(2)),
        ("leave", "left", GREY),
        ("resume", "resumed", GREY),
    ):
        yield from (Marker(run.elapsed(each["time"]), text, shade) for each in run.events_of(kind))


def _intervals(run: Run) -> list[tuple[float, Counter[int]]]:
    """Cut the run into time intervals. Return each interval's end, and each worker's rows in it."""
    lines = [(run.elapsed(line["time"]), line["workers"]) for line in run.timeline if "workers" in line]
    least = lines[-1][0] / _INTERVALS if lines else 0.0
    found, rows, began = [], Counter[int](), 0.0
    for ended, workers in lines:
        rows.update({each["index"]: each["rows"] for each in workers})
        if ended - began > least:
            found.append((ended, rows))
            rows, began = Counter(), ended
    return found


def _speeds(run: Run) -> list[tuple[float, float]]:
    """Return rows a second as a step function, so that a stall shows for as long as it lasted."""
    intervals = [(0.0, Counter[int]()), *_intervals(run)]
    pairs = pairwise(intervals if intervals[2:] else ())
    return [(x, rows.total() / (ended - began)) for (began, _), (ended, rows) in pairs for x in (began, ended)]


def _shares(run: Run, markers: list[Marker]) -> LineChart:
    intervals = [(ended, rows) for ended, rows in _intervals(run) if rows.total()]
    workers = sorted({index for _, rows in intervals for index in rows})
    series = [
        _timed(f"worker {index}", [(ended, rows[index] / rows.total()) for ended, rows in intervals], index)
        for index in workers[: _MOST_WORKERS if workers[1:] else 0]
    ]
    note = f"The first {_MOST_WORKERS} of {len(workers)} workers." * (len(workers) > _MOST_WORKERS)
    return LineChart("Shares", series, "seconds", "of the rows", note, markers, from_zero=True, percent=True)


def _worker_totals(run: Run) -> list[Counter[str]]:
    # After --resume, the summary covers only the latest command.
    if run.summary.get("steps") and not run.events_of("resume"):
        return [Counter({name: each[name] for name in ("rows", *_PARTS)}) for each in run.summary["workers"]]
    totals = defaultdict[int, Counter[str]](Counter)
    for each in (each for line in run.timeline for each in line.get("workers", ())):
        totals[each["index"]].update({name: each[name] for name in ("rows", *_PARTS)})
    return [totals[index] for index in range(max(totals, default=-1) + 1)]


def _time_by_worker(run: Run) -> BarChart:
    workers, slowdown = _worker_totals(run), run.settings.get("slowdown", ())
    emulated = {index: f", emulated slowdown {factor:g}" for index, factor in enumerate(slowdown)}
    labels = [f"worker {index}{emulated.get(index, '')}: {each['rows']:,} rows" for index, each in enumerate(workers)]
    series = [Bars(name, [each[part] for each in workers], colour=shade) for part, (name, shade) in _PARTS.items()]
    return BarChart("Where the time went", labels, series, "seconds", run.summary.get("limit") or "", stacked=True)


def _time_by_run(runs: Sequence[Run]) -> BarChart:
    each_run = [_worker_totals(run) for run in runs]
    series = [
        Bars(name, [sum(each[part] for each in own) / len(own) if own else None for own in each_run], colour=shade)
        for part, (name, shade) in _PARTS.items()
    ]
    return BarChart(
        "Where the time went", [run.name for run in runs], series, "seconds of the mean worker", stacked=True
    )


def _staleness(runs: Sequence[Run]) -> BarChart:
    latest = [[line["staleness"] for line in run.timeline if "staleness" in line][-1:] for run in runs]
    counts = [
        own[0] if own else [1] * (any(latest) and run.settings.get("sync") == "sync")
        for run, own in zip(runs, latest, strict=True)
    ]
    size = max(map(len, counts))
    width = -(-size // _MOST_BARS) or 1
    starts = range(0, size, width)
    labels = [f"{start}{f' to {start + width - 1}' * (width > 1)} behind" for start in starts]
    series = [
        Bars(run.name, [sum(own[start : start + width]) / sum(own) for start in starts], colour=colour(number))
        for number, (run, own) in enumerate(zip(runs, counts, strict=True))
        if any(own)
    ]
    note = "How many steps were applied between a slice's pull and its own step."
    return BarChart("Staleness", labels, series, "share of slices", note, percent=True)


def _memory(run: Run) -> list[tuple[float, float | None]]:
    return [(run.elapsed(line["time"]), line["memory_bytes"]) for line in run.timeline if "memory_bytes" in line]


def _gpus(runs: Sequence[Run], figure: str) -> Iterator[Series]:
    for run in runs:
        samples = defaultdict[int, list[tuple[float, Line]]](list)
        for line in run.timeline:
            for gpu in line.get("gpus", ()):
                samples[gpu["index"]].append((run.elapsed(line["time"]), gpu))
        for index, own in samples.items():
            yield curve(f"{run.name}, " * (len(runs) > 1) + f"GPU {index}", ((x, gpu[figure]) for x, gpu in own))
