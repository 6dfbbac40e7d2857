"""The sections of a page that show scaling."""

from typing import Any

from paceline.experiments.outputs import Rows
from paceline.reports.page import Block, LineChart, Marker, Notice, PageTable, Section, Series

_COLUMNS = {
    "workers": ("Workers", "d"),
    "step_seconds": ("Step, s", ".4f"),
    "ideal": ("Ideal speed-up", ".2f"),
    "speed_up": ("Speed-up", ".2f"),
    "efficiency": ("Efficiency", ".0%"),
    "model_seconds": ("Model's step, s", ".4f"),
    "model_error": ("Model's error", "+.1%"),
    "used_to": ("Used to", ""),
    "exchange_share": ("Serving share", ".0%"),
}


def scaling_sections(scaling: dict[str, Any], labels: list[str]) -> list[Section]:
    rows, projected = scaling["runs"], scaling["projected"]
    if not rows:
        return []
    title = "Speed-up" + f" ({', '.join(labels)})" * bool(labels)
    text = f"Speed-up is of a step on the same global batch, against the fewest workers ({rows[0]['workers']})."
    if scaling["emulated"]:
        text += f" So that they fit on the cores, all workers are emulated at 1/{scaling['pace']} of their speed."
    series = [_line("Ideal", rows, "ideal", dashed=True), _line("Actual", rows, "speed_up")]
    if projected:
        modelled = [rows[0]["step_seconds"] / row["model_seconds"] for row in rows]
        series.append(Series("Cost model", series[0].x, modelled, dashed=True))
    measured: list[Block] = [text, _table(title, rows), LineChart(title, series, "workers", from_zero=True)]
    return [
        Section("Scaling", measured),
        Section("Projection", _projection(projected, rows, labels) if projected else []),
    ]


def _projection(projected: dict[str, Any], measured: Rows, labels: list[str]) -> list[Block]:
    rows, link, servers = projected["runs"], projected["link"], projected["model"]["servers"]
    title = f"Speed-up ({', '.join(['projected', *labels])})"
    errors = [abs(row["model_error"]) for row in measured if row["used_to"] == "check"]
    trust = (
        f"On the runs that it was not fitted on, it is off by at most {max(errors):.1%}."
        if errors
        else "It is unchecked."
    )
    saturation = projected["servers_saturate_at"]
    finding = f"Projected: a step is shortest with {projected['fastest_at']} workers."
    servers = "one beside each worker" if projected["model"].get("has_server_per_worker") else servers
    if saturation:
        finding += f" The servers ({servers}) saturate at {saturation}: they then take longer than the computing."
    elif servers:
        finding += f" The servers ({servers}) do not saturate with up to {rows[-1]['workers']}."
    markers = [Marker(saturation, "servers saturate")] if saturation else []
    series = [_line("Ideal", rows, "ideal", dashed=True), _line("Projected", rows, "speed_up")]
    return [
        "These figures are projected by a cost model, and not measured: for a machine to each worker, at this one's "
        f"full speed, on links of {link['gigabits']:g} Gbit/s and {link['latency_ms']:g} ms. {trust}",
        Notice(finding),
        _table(title, rows),
        LineChart(title, series, "workers", markers=markers, log_x=True, log_y=True),
    ]


def _line(name: str, rows: Rows, column: str, dashed: bool = False) -> Series:
    return Series(name, [row["workers"] for row in rows], [row[column] for row in rows], dots=not dashed, dashed=dashed)


def _table(title: str, rows: Rows) -> PageTable:
    names = [name for name in _COLUMNS if name in rows[0]]
    cells = [[format(row[name], _COLUMNS[name][1]) for name in names] for row in rows]
    return PageTable([_COLUMNS[name][0] for name in names], cells, title)
