"""An experiment's results as a page. The Markdown and the terminal's output are made from the same page."""

from collections import defaultdict
from typing import Any

from paceline.experiments import stats
from paceline.experiments.figures import QUALITIES, about
from paceline.experiments.hardware import machine_text
from paceline.experiments.scaling_page import scaling_sections
from paceline.experiments.toml_tables import settings_text, value_text
from paceline.reports.page import BarChart, Bars, Block, HtmlPage, LineChart, Notice, PageTable, Section, Series

Results = dict[str, Any]

_WIDE_RANGE = 8


def of_experiment(results: Results) -> HtmlPage:
    sections = [
        Section("", [results["description"], *caveats(results), *_failures(results)]),
        Section("Results", [_method(results), _means(results), *_charts(results)]),
        Section("Gains", _gains(results) if results["ablation"] else []),
        *(scaling_sections(results["scaling"], labels_of(results)) if results["scaling"] else []),
        Section(f"Against the baseline: {results['baseline']}", _comparisons(results)),
        Section("Method", [machine_text(results["machine"]), *_details(results)]),
    ]
    return HtmlPage(
        results["title"], sections, f"Variants: {len(results['variants'])}. Seeds: {len(results['seeds'])}."
    )


def labels_of(results: Results) -> list[str]:
    return [name for name in ("synthetic", "emulated") if results[name]]


def labelled(title: str, results: Results) -> str:
    return f"{title} ({', '.join(labels)})" if (labels := labels_of(results)) else title


def caveats(results: Results) -> list[Notice]:
    texts = {
        "quick": "This is the quick size. It shows that everything runs, but its results mean little.",
        "synthetic": "The data is synthetic. For your own, give --data.",
        "emulated": "The workers' speeds are emulated: they are slowed by sleeping.",
        "side_by_side": "Runs were side by side on Ray, so their times may have disturbed each other.",
    }
    return list(
        map(Notice, [text for name, text in texts.items() if results.get(name)] + results["machine"]["warnings"])
    )


def is_wide(values: list[float]) -> bool:
    """Return whether the values span enough to need a logarithmic axis."""
    return bool(values) and 0 < _WIDE_RANGE * min(values) <= max(values)


def settings_table(settings: dict[str, Any]) -> PageTable:
    return PageTable(
        ["Setting", "Value"], [[name, value_text(each)] for name, each in settings.items()], "Base job", True
    )


def undefined_notes(results: Results) -> list[str]:
    seeds = defaultdict(list)
    for run in results["runs"]:
        for metric in (metric for metric in run.get("undefined") or () if metric in results["metrics"]):
            seeds[run["variant"], metric].append(str(run["seed"]))
    return [
        f"{variant}: {metric} is NaN or undefined for seed {', '.join(own)}, so it has no mean and no test."
        for (variant, metric), own in seeds.items()
    ]


def _failures(results: Results) -> list[Notice]:
    return [Notice(text, is_bad=True) for text in undefined_notes(results)] + [
        Notice(f"{run['variant']}, seed {run['seed']}, failed: {run['error'].splitlines()[-1]}", is_bad=True)
        for run in results["runs"]
        if run["error"]
    ]


def _method(results: Results) -> str:
    splits = sorted({run["scored_on"] for run in results["runs"] if run["scored_on"]})
    quality = f" Quality is on the {' or '.join(splits).replace('valid', 'validation')} rows." * bool(splits)
    if not splits and set(QUALITIES) & set(results["metrics"]):
        quality = " No rows were held out, so no quality is measured. Give --test."
    if len(results["seeds"]) == 1:
        return f"With one seed there are no intervals and no tests, and any difference may be chance.{quality}"
    return f"Means over the seeds, ± half of their 95% interval.{quality}"


def _estimate(metric: str, mean: float | None, interval: list[float] | None, sign: str = "") -> str:
    if mean is None:
        return "n/a"
    form = about(metric).form
    return f"{mean:{sign}{form}}" + (f" ± {(interval[1] - interval[0]) / 2:{form}}" if interval else "")


def _means(results: Results) -> PageTable:
    rows = [
        [
            each["name"],
            str(sum(run["variant"] == each["name"] and not run["error"] for run in results["runs"])),
            *(_estimate(metric, figure["mean"], figure["interval"]) for metric, figure in each["metrics"].items()),
        ]
        for each in results["variants"]
    ]
    columns = ["Variant", "Runs", *(about(metric).label for metric in results["metrics"])]
    return PageTable(columns, rows, labelled("Means", results))


def _comparisons(results: Results) -> list[Block]:
    baseline = next(each for each in results["variants"] if each["name"] == results["baseline"])["metrics"]
    rows = []
    for metric in results["metrics"]:
        for each in results["variants"]:
            if (test := each["metrics"][metric]["against_baseline"]) and test["difference"] is not None:
                relative = f"{test['difference'] / abs(mean):+.1%}" if (mean := baseline[metric]["mean"]) else "n/a"
                change = _estimate(metric, test["difference"], test["interval"], "+")
                values = ["n/a" if test[name] is None else f"{test[name]:.2g}" for name in ("p", "p_corrected")]
                rows.append([about(metric).label, each["name"], change, relative, *values, _verdict(test)])
    columns = ["Metric", "Variant", "Difference", "Relative", "p", "Corrected p", "Verdict"]
    note = (
        f"Welch's two-sided t-test. Holm's method corrects p for all {results['comparisons']} tests, and significant "
        f"means a corrected p under {stats.LEVEL}. The intervals are not corrected."
    )
    shown = len(columns) if results["comparisons"] else columns.index("p")
    table = PageTable(columns[:shown], [row[:shown] for row in rows], labelled("Differences", results))
    return [note if results["comparisons"] else "", table]


def _verdict(test: dict[str, Any]) -> str:
    if test["p"] is None:
        return "not tested"
    return (
        f"significantly {'higher' if test['difference'] > 0 else 'lower'}" if test["significant"] else "may be chance"
    )


def _gains(results: Results) -> list[Block]:
    blocks: list[Block] = [
        "A gain is the improvement on none, so less time or memory is a positive gain. Beyond the sum is what parts "
        "gain together, less what each gains alone; below zero, they overlap."
    ]
    charts: list[Block] = []
    for metric, gains in results["ablation"].items():
        title, names = labelled(f"Gain: {about(metric).label}", results), [each["variant"] for each in gains]
        columns = {"Gain": [each["gain"] for each in gains], "Beyond the sum": [each["beyond_sum"] for each in gains]}
        cells = [
            [_estimate(metric, each["mean"], each["interval"], "+") if each else "" for each in column]
            for column in columns.values()
        ]
        blocks.append(PageTable(["Parts", *columns], list(zip(names, *cells, strict=True)), title))
        charts.append(BarChart(title, names, [_bars(name, column) for name, column in columns.items()]))
    return blocks + charts


def _bars(name: str, estimates: list[Any]) -> Bars:
    return Bars(name, [each and each["mean"] for each in estimates], [each and each["interval"] for each in estimates])


def _charts(results: Results) -> list[Block]:
    charts: list[Block] = [_plot(results, each["x"], each["y"]) for each in results["plots"]]
    names = [each["name"] for each in results["variants"]]
    for metric in results["metrics"]:
        label, form, _ = about(metric)
        bars = _bars(label, [each["metrics"][metric] for each in results["variants"]])
        charts.append(BarChart(labelled(label, results), names, [bars], percent=form.endswith("%")))
    return charts


def _plot(results: Results, setting: str, metric: str) -> LineChart:
    """Plot a metric against a setting.

    Variants that differ only in that setting form one curve. A variant without it is a horizontal line.
    """
    lines, levels = defaultdict(list), []
    for each in results["variants"]:
        figure, x = each["metrics"][metric], (results["base"] | each["settings"]).get(setting)
        if isinstance(x, int | float):
            rest = {name: value for name, value in each["settings"].items() if name != setting}
            lines[settings_text(rest) or about(metric).label].append((x, figure["mean"], figure["interval"]))
        else:
            levels.append((each["name"], figure["mean"]))
    series = []
    for name, points in lines.items():
        xs, means, intervals = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        series.append(Series(name, xs, means, intervals, dots=True))
    low, high = (end((x for each in series for x in each.x), default=0) for end in (min, max))
    series += [Series(name, [low, high], [mean, mean], dashed=True) for name, mean in levels if lines]
    label = about(metric).label
    title = labelled(f"{label} against {setting}", results)
    return LineChart(title, series, setting, log_x=is_wide([low, high]))


def _details(results: Results) -> list[Block]:
    changes = [[each["name"], settings_text(each["settings"] | (each["kill"] or {}))] for each in results["variants"]]
    runs = [
        [run["variant"], str(run["seed"]), run["status"]]
        + [_estimate(metric, run["figures"].get(metric), None) for metric in results["metrics"]]
        + [run["run"]]
        for run in results["runs"]
    ]
    columns = ["Variant", "Seed", "Status", *(about(metric).label for metric in results["metrics"]), "Folder"]
    return [
        settings_table(results["base"]),
        PageTable(["Variant", "Changes"], changes, "Variants", folded=True),
        PageTable(columns, runs, labelled("Every run, in order", results), folded=True),
    ]
