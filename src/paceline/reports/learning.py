"""Charts of what runs have learned: loss, metrics, ROC, calibration, clipping and the privacy budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from paceline.jobs import USERS_CODE
from paceline.metrics.evaluation import OF_EVERY_LINE
from paceline.metrics.ranking import CALIBRATION_FIGURES
from paceline.reports.charts import GREY, BarChart, Bars, LineChart, Marker, Series, colour, number_text
from paceline.reports.run import Line, Run

NAMES = {"auc": "AUC", "group_auc": "Group AUC", "logloss": "Log loss", "accuracy": "Accuracy", "loss": "Loss"}
NAMES |= {"lr": "Learning rate", "grad_norm": "Gradient norm", "rmse": "RMSE", "mae": "MAE"}
COUNTS = ("rows", "skipped_rows", "groups", "one_class_groups", "unknown_items")

_MOST_POINTS, _MOST_DOTS = 240, 30
_SHADES = {"train": colour(0), "valid": colour(1), "test": colour(4)}


def qualities(figures: Iterable[Line]) -> list[str]:
    """Return the names of the quality metrics, including a user's own. Losses and counts are left out."""
    names = dict.fromkeys(name for each in figures for name in each)
    return [name for name in names if name not in (*COUNTS, *CALIBRATION_FIGURES, "loss", "logloss")]


def curve(name: str, points: Iterable[tuple[float, float | None]], shade: str | None = None) -> Series:
    """Return a series of the points. If there are too many to draw, neighbours are averaged."""
    known = [(x, y) for x, y in points if y is not None]
    size = -(-len(known) // _MOST_POINTS) or 1
    runs = [known[start : start + size] for start in range(0, len(known), size)]
    x, y = [each[-1][0] for each in runs], [fmean(y for _, y in each) for each in runs]
    return Series(name, x, y, dots=len(x) <= _MOST_DOTS, colour=shade)


def learning_charts(runs: Sequence[Run]) -> Iterator[LineChart]:
    charted = set[str]()
    running = [name for name in ("accuracy", "auc") if any(line.get(name) for run in runs for line in run.metrics)]
    for name in dict.fromkeys(
        ["loss", *running, *qualities(each for run in runs for each in run.validations.values())]
    ):
        yield _figure_chart(runs, name)
        charted.add(name)
    for name in dict.fromkeys(name for run in runs for name in _logged(run) if name not in charted):
        yield _figure_chart(runs, name)


def _logged(run: Run) -> Iterator[str]:
    """Yield the names of what a user's job has added to its metrics lines."""
    if run.settings.get("job") in USERS_CODE:
        yield from (name for line in run.metrics for name in line if name not in OF_EVERY_LINE)


def _figure_chart(runs: Sequence[Run], name: str) -> LineChart:
    series, alone = [], len(runs) == 1
    # Batches may differ between runs, so steps would not compare.
    by_rows = not alone and not any(run.has_rounds for run in runs)
    for number, run in enumerate(runs):
        scale = run.total("rows") / run.total("steps") if by_rows and run.total("steps") else 1
        own = [(split, points) for split, points in _histories(run, name).items() if points]
        for split, points in own:
            label, shade = (split, _SHADES[split]) if alone else (f"{run.name}, {split}", colour(number))
            drawn = curve(label, ((step * scale, value) for step, value in points), shade)
            series.append(
                replace(drawn, dashed=True, dots=False) if split == "train" and own[1:] and not alone else drawn
            )
    across = "rows trained on" if by_rows else "round" if all(run.has_rounds for run in runs) else "step"
    markers = list(_markers(runs[0])) if alone else []
    corrected = name == "loss" and any(run.settings.get("negative_rate", 1) < 1 and run.validations for run in runs)
    note = "The training loss is of the rows as they are. The valid loss counts the dropped negatives." * corrected
    return LineChart(NAMES.get(name, name), series, across, note=note, markers=markers)


def _histories(run: Run, name: str) -> dict[str, list[tuple[int, float]]]:
    def known(lines: Iterable[Line]) -> list[tuple[int, float]]:
        return [(line["step"], line[name]) for line in lines if line.get(name) is not None]

    valid = known({"loss": each.get("logloss")} | each | {"step": step} for step, each in run.validations.items())
    if run.has_rounds and name != "loss":  # Its lines hold figures of the held-out rows.
        return {"valid": valid} if run.validations else {"test": known(run.metrics)}
    # Where epochs are short, there are more of them than lines.
    return {"train": max(known(run.metrics), known(run.progress.epochs), key=len), "valid": valid}


def _markers(run: Run) -> Iterator[Marker]:
    yield from (Marker(each["step"], f"{each['role']} lost") for each in run.events_of("takeover"))
    if run.best_step is not None and len(run.validations) > 1:
        yield Marker(run.best_step, "best model", colour(2))


def score_charts(runs: Sequence[Run]) -> Iterator[LineChart]:
    """Yield the ROC and calibration charts. With several runs, each shows its test split, or else its valid split."""
    rocs, calibrations, classes = [], [], 2
    for number, run in enumerate(runs):
        for split in list(run.curves)[0 if len(runs) == 1 else -1 :]:
            found, area = run.curves[split], run.figures(split).get("auc")
            label, shade = (split, _SHADES[split]) if len(runs) == 1 else (f"{run.name}, {split}", colour(number))
            (wrong, right), (predicted, observed) = found["roc"], found["calibration"]
            if wrong:
                rocs.append(Series(f"{label} (AUC {number_text(area)})", [0, *wrong], [0, *right], colour=shade))
            calibrations.append(Series(label, predicted, observed, dots=True, colour=shade))
            classes = max(classes, found["classes"])
    if rocs:
        note = "The mean of each class's curve against the rest." * (classes > 2)
        yield LineChart("ROC", [*rocs, _diagonal("chance", 0, 1)], "false positive rate", "true positive rate", note)
    if rates := [x for each in calibrations for x in each.x]:
        note = "Each dot is a tenth of the rows." + " It is of the predicted class, and how often that is right." * (
            classes > 2
        )
        series = [*calibrations, _diagonal("perfect", min(rates), max(rates))]
        yield LineChart("Calibration", series, "predicted rate", "observed rate", note)


def _diagonal(name: str, low: float, high: float) -> Series:
    return Series(name, (low, high), (low, high), dashed=True, colour=GREY)


def federated_charts(runs: Sequence[Run]) -> Iterator[LineChart | BarChart]:
    def by_round(name: str) -> list[Series]:
        return [
            curve(
                run.name if runs[1:] else "", ((line["step"], line.get(name)) for line in run.metrics), colour(number)
            )
            for number, run in enumerate(runs)
            if any(line.get(name) is not None for line in run.metrics)
        ]

    spent = by_round("epsilon")
    budgets = sorted({run.settings["epsilon"] for run in runs if run.is_private}) if spent else []
    rounds = (1, max(run.settings.get("rounds", 1) for run in runs))
    limits = [Series("budget", rounds, (each, each), dashed=True, colour=GREY) for each in budgets]
    spent = [replace(each, name=each.name or "spent") for each in spent]
    yield LineChart("Privacy budget", [*spent, *limits], "round", "epsilon", from_zero=True)
    in_sites = all(run.settings.get("privacy_unit") in ("row", "group") for run in runs)
    clipped = "gradient" if in_sites else "update"
    yield LineChart("Clipping bound", by_round("bound"), "round", f"norm of each {clipped}", from_zero=True)
    noised = "Under privacy, this share is noised." * any(run.is_private for run in runs)
    yield LineChart(
        f"{clipped.title()}s clipped", by_round("clipped_share"), "round", note=noised, from_zero=True, percent=True
    )
    yield LineChart("Participants", by_round("participants"), "round", "clients", from_zero=True)
    if len(runs) == 1 and (compared := runs[0].summary.get("compare")):
        yield _comparison(compared)


def _comparison(compared: Line) -> BarChart:
    alone = {f"{each['name']} alone": each["alone"] for each in compared["sites"][:20] if each["alone"]}
    figures = {"Federated": compared["federated"], "Pooled": compared["pooled"]} | alone
    name = next(iter(qualities([compared["federated"]])), "loss")
    bars = [Bars(name, [each.get(name) for each in figures.values()])]
    note = "Pooled and lone training are not private."
    return BarChart(
        "Together and alone", list(figures), bars, f"{compared['on']} {NAMES.get(name, name).lower()}", note
    )
