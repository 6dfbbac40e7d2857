"""The report on one run, or on several side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

from paceline import __version__
from paceline.jobs import USERS_CODE
from paceline.reports import learning
from paceline.reports.charts import bytes_text
from paceline.reports.page import Block, Cell, Headline, HtmlPage, Notice, PageTable, Section
from paceline.reports.run import Line, Run
from paceline.reports.running import running_charts

_STATUSES = {
    "starting": "is starting",
    "running": "is still going. Make the report again to see more",
    "unfinished": "has not finished",
    "stopped": "was stopped, and goes on with --resume",
    "interrupted": "was cut off, and goes on with --resume",
    "failed": "failed",
}
_CALIBRATION = {"predicted_rate": "Predicted", "observed_rate": "Observed", "calibration_error": "Binned error"}
_PRIVATE = (
    "Metrics on valid and test rows, times and comparisons are outside the privacy guarantee. "
    "Who took part is left out of this page."
)
_MOST_EVENTS, _MOST_HEADLINES, _MOST_DIFFERENCES = 100, 3, 15


def page_of(runs: Sequence[Run]) -> HtmlPage:
    first, alone = runs[0], len(runs) == 1
    overview = list(_headlines(first)) if alone else [_overview(runs)]
    private = _PRIVATE * any(run.is_private for run in runs)
    federated = [run for run in runs if run.has_rounds]
    sections = [
        Section("", [*filter(None, (_notice(run, alone) for run in runs)), *overview]),
        Section("Settings that differ", [] if alone else [_settings(runs, differing=True)]),
        Section("Learning", list(learning.learning_charts(runs))),
        Section("Scores", [*learning.score_charts(runs), _scores(runs)]),
        Section("Rounds", [*learning.federated_charts(runs), private] if federated else []),
        Section("Running", [*running_charts(runs), _partition(first) if alone else ""]),
        Section("Events", [_events(runs)]),
        Section("Settings", [_settings(runs, differing=False)]),
    ]
    title = first.name if alone else f"{len(runs)} runs compared"
    about = _about(first) if alone else ", ".join(run.name for run in runs)
    return HtmlPage(title, sections, f"{about} · paceline {__version__}")


def _about(run: Run) -> str:
    settings = run.settings
    job = "own model" if settings.get("job") in USERS_CODE else settings.get("job", "")
    counts = [(settings.get(f"{role}s"), role) for role in ("client", "worker", "server")]
    cluster = ", ".join(f"{count:,} {role}{'s' * (count > 1)}" for count, role in counts if count) or "one process"
    modes = [
        settings[name] for name, plain in (("sync", "sync"), ("compress", "none")) if settings.get(name, plain) != plain
    ]
    modes += ["emulated speeds"] * bool(settings.get("slowdown"))
    return " · ".join(filter(None, [job, settings.get("model"), cluster, *modes, run.status]))


def _notice(run: Run, alone: bool) -> Notice | None:
    who = "The run" if alone else run.name
    if run.summary.get("stopped_early"):
        return Notice(
            f"{who} stopped early, after step {run.summary['steps']:,}. "
            f"Its final model is that of step {run.summary['final_step']:,}, the best on validation."
        )
    if run.status not in _STATUSES:
        return None
    cause = f"\n{run.events_of('error')[-1]['message']}" if run.status == "failed" and not run.is_private else ""
    empty = "" if run.metrics else " It has no metrics yet."
    return Notice(f"{who} {_STATUSES[run.status]}.{empty}{cause}", is_bad=run.status in ("failed", "interrupted"))


def _headlines(run: Run) -> Iterator[Headline]:
    split = "test" if run.figures("test") else "valid"
    figures, summary = run.figures(split), run.summary
    for name in _measures([figures])[:_MOST_HEADLINES]:
        yield Headline(learning.NAMES.get(name, name), _fixed(figures[name]), f"on {figures['rows']:,} {split} rows")
    if not run.metrics:
        return
    if not figures and run.metrics[-1].get("loss") is not None:
        yield Headline("Loss", _fixed(run.metrics[-1]["loss"]), "on the latest training rows")
    rows, seconds = run.total("rows"), run.total("seconds")
    yield Headline("Time", _duration(seconds), f"{run.total('steps'):,} {'rounds' if run.has_rounds else 'steps'}")
    if rows and seconds:
        yield Headline("Rows a second", f"{rows / seconds:,.0f}", f"{rows:,} rows")
    if (epsilon := summary.get("epsilon", run.metrics[-1].get("epsilon"))) is not None:
        unit, delta = run.settings.get("privacy_unit", "client"), summary.get("delta", run.settings.get("delta"))
        yield Headline("Epsilon spent", f"{epsilon:.3f}", f"each {unit}" + (f", δ {delta:g}" if delta else ""))
    if summary.get("peak_memory_bytes"):
        yield Headline("Peak memory", bytes_text(summary["peak_memory_bytes"]))
    if takeovers := run.events_of("takeover"):
        yield Headline("Recoveries", len(takeovers), f"cost {_duration(sum(each['seconds'] for each in takeovers))}")


def _measures(figures: Sequence[Line]) -> list[str]:
    return [
        *learning.qualities(figures),
        *(name for name in ("logloss", "loss") if any(name in each for each in figures)),
    ]


def _overview(runs: Sequence[Run]) -> PageTable:
    split = "test" if any(run.figures("test") for run in runs) else "valid"
    names = _measures([run.figures(split) for run in runs])[:_MOST_HEADLINES]
    rows = [
        [
            run.name,
            *(_fixed(run.figures(split).get(name)) for name in names),
            _duration(run.total("seconds")) if run.metrics else None,
            run.total("steps"),
            run.summary.get("rows_per_second"),
            bytes_text(peak) if (peak := run.summary.get("peak_memory_bytes")) else None,
            run.status,
        ]
        for run in runs
    ]
    measured = [f"{learning.NAMES.get(name, name)} ({split})" for name in names]
    return PageTable(["Run", *measured, "Time", "Steps", "Rows a second", "Peak memory", "State"], rows)


def _scores(runs: Sequence[Run]) -> PageTable:
    found = [
        (f"{run.name}, " * (len(runs) > 1) + split, run.figures(split))
        for run in runs
        for split in ("valid", "test")
        if run.figures(split)
    ]
    names = _measures([figures for _, figures in found])
    names += [name for name in _CALIBRATION if any(name in figures for _, figures in found)]
    rows = [[label, figures["rows"], *(_fixed(figures.get(name)) for name in names)] for label, figures in found]
    return PageTable(["Set", "Rows", *((learning.NAMES | _CALIBRATION).get(name, name) for name in names)], rows)


def _partition(run: Run) -> Block:
    if not (report := run.summary.get("partition") or next(reversed(run.events_of("partition")), None)):
        return ""
    rows: list[list[Cell]] = [
        [
            f"part {number}",
            f"{part['target_share']:.1%}",
            f"{part['achieved_share']:.1%}",
            part["nodes"],
            bytes_text(part["feature_bytes"]),
        ]
        for number, part in enumerate(report["parts"])
    ]
    title = f"Partition: {report['method']}, {report['cut']:.1%} of the edges cut"
    return PageTable(["Part", "Target share", "Training nodes", "Nodes", "Features"], rows, title)


def _events(runs: Sequence[Run]) -> PageTable:
    rows = [
        [*[run.name] * (len(runs) > 1), _duration(run.elapsed(event["time"])), text]
        for run in runs
        if not run.is_private
        for event in run.events
        if (text := _event_text(event))
    ]
    title = f"The last {_MOST_EVENTS} of {len(rows):,}" * (len(rows) > _MOST_EVENTS)
    return PageTable([*["Run"] * (len(runs) > 1), "After", "What happened"], rows[-_MOST_EVENTS:], title)


def _event_text(event: Line) -> str | None:
    match event:
        case {"event": "loss" | "error" | "damage", "message": message}:
            return str(message)
        case {"event": "takeover", "role": role, "index": index, "by": by, "seconds": seconds}:
            replayed = f"; steps replayed: {event['replayed_steps']:,}" if event["replayed_steps"] else ""
            return f"Recovered from the loss of {role} {index} in {_duration(seconds)}, by {by}{replayed}."
        case {"event": "leave", "role": role, "index": index}:
            return f"{role} {index} handed over, and left."
        case {"event": "stop" | "resume" as kind, "step": step}:
            return f"{'Stopped' if kind == 'stop' else 'Resumed'} after step {step:,}."
        case {"event": "set aside", "round": number, "client": client, "reason": reason}:
            return f"In round {number}, the update of {client} was {reason}, and was left out."
        case {"event": "skip", "round": number}:
            return f"Round {number} missed its quorum, and changed nothing."
    return None


def _settings(runs: Sequence[Run], differing: bool) -> PageTable:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        if any(value != values[0] for value in values) == differing and (differing or values[0] is not None):
            rows.append([name, *map(_setting_text, values if differing else values[:1])])
    if differing:
        is_long = len(rows) > _MOST_DIFFERENCES
        return PageTable(["Setting", *(run.name for run in runs)], rows, f"All {len(rows)}" * is_long, folded=is_long)
    return PageTable(
        ["Setting", "Value"], rows, "Those that all share" if runs[1:] else "Every setting, resolved", folded=True
    )


def _setting_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_setting_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _fixed(figure: float | None) -> Cell:
    """Format a metric to four decimal places. Very small and very large values are left as numbers."""
    return f"{figure:.4f}" if figure is not None and 0.001 <= abs(figure) < 1000 else figure


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
