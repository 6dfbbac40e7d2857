"""A study's results as a page, and as rows."""

from itertools import accumulate
from typing import Any

from paceline.experiments.figures import about
from paceline.experiments.hardware import machine_text
from paceline.experiments.pages import Results, caveats, is_wide, labelled, settings_table
from paceline.experiments.toml_tables import value_text
from paceline.reports.charts import GREY, RED
from paceline.reports.page import Block, Headline, HtmlPage, LineChart, Notice, PageTable, Section, Series

_CURVES = 6


def of_study(results: Results) -> HtmlPage:
    goal, trials = results["goal"], results["trials"]
    label = about(goal["metric"]).label
    aim = f"the best {label}" if goal["target"] is None else f"{label} {goal['target']:g} in the least time"
    failures = [
        Notice(f"Trial {each['trial']} failed: {each['error'].splitlines()[-1]}", is_bad=True)
        for each in trials
        if each["error"]
    ]
    rows = [
        [str(each["trial"]), each["status"], each["quality"], each["seconds"], str(len(each["curve"]))]
        + [value_text(each["settings"].get(name, "")) for name in results["searched"]]
        for each in trials
    ]
    columns = ["Trial", "Status", label, "Training, s", "Validations", *results["searched"]]
    sections = [
        Section("", [results["description"], *caveats(results), *failures]),
        Section(labelled("Best", results), _best(results)),
        Section("Trials", [PageTable(columns, rows, labelled("On validation rows", results)), *_charts(results)]),
        Section("Method", [machine_text(results["machine"]), settings_table(results["base"])]),
    ]
    return HtmlPage(results["title"], sections, f"Trials: {len(trials)}. Goal: {aim}, on validation rows.")


def trial_rows(results: Results) -> list[dict[str, Any]]:
    return [
        {name: each[name] for name in ("trial", "status", "quality", "seconds")}
        | {name: _cell(each["settings"].get(name)) for name in results["searched"]}
        | {"error": each["error"], "synthetic": results["synthetic"], "emulated": results["emulated"]}
        for each in results["trials"]
    ]


def _cell(value: Any) -> Any:
    return value_text(value) if isinstance(value, list | tuple) else value


def _best(results: Results) -> list[Block]:
    if (best := results["best"]) is None:
        return [Notice("No trial finished, so there is no config.", is_bad=True)]
    missed = "No trial reached the target, and this one came nearest. Ease --target, or give more --epochs."
    return [
        Notice(missed, is_bad=True) if best["status"] == "missed" else "",
        Headline("Trial", str(best["trial"])),
        Headline(f"{about(results['goal']['metric']).label} on validation", best["quality"]),
        Headline("Training, s", best["seconds"]),
        PageTable(["Setting", "Value"], [[name, value_text(value)] for name, value in best["settings"].items()]),
        "The best of many trials is partly lucky. Train with its config to measure it on test rows.",
    ]


def _charts(results: Results) -> list[Block]:
    goal, label = results["goal"], about(results["goal"]["metric"]).label
    key, y_label = ("quality", label) if goal["target"] is None else ("seconds", "Training, s")
    higher = key == "quality" and goal["higher_is_better"]
    finished = [each for each in results["trials"] if each["status"] == "finished"]
    so_far = list(accumulate((each[key] for each in finished), max if higher else min))
    history = [
        *_scatter(results["trials"], "trial", key),
        Series("Best so far", [each["trial"] for each in finished], so_far),
    ]
    curves = [_curve(each) for each in sorted(finished, key=lambda each: each[key], reverse=higher)[:_CURVES]]
    charts: list[Block] = [
        LineChart(labelled("The search", results), history, "trial", y_label),
        LineChart(labelled("The best trials", results), curves, "training, s", label),
    ]
    for name in results["searched"]:
        series = _scatter(results["trials"], name, key)
        log_x = is_wide([x for each in series for x in each.x])
        charts.append(LineChart(labelled(f"{y_label} against {name}", results), series, name, log_x=log_x))
    return charts


def _curve(trial: dict[str, Any]) -> Series:
    seconds, qualities = ([point[name] for point in trial["curve"]] for name in ("seconds", "quality"))
    return Series(f"Trial {trial['trial']}", seconds, qualities, dots=True)


def _scatter(trials: list[dict[str, Any]], x: str, y: str) -> list[Series]:
    """Return a series for each status. `x` is a setting or a field; trials where it is no number are left out."""
    placed = [each | each["settings"] for each in trials if type((each | each["settings"]).get(x)) in (int, float)]
    series = []
    for status, colour in (("finished", None), ("pruned", GREY), ("missed", RED)):
        if group := [each for each in placed if each["status"] == status]:
            xs, ys = ([each[name] for each in group] for name in (x, y))
            series.append(Series(status.title(), xs, ys, line=False, dots=True, colour=colour))
    return series
