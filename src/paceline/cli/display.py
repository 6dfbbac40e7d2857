"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from paceline.cli.options import drop_messages, echo
from paceline.errors import printable
from paceline.kernels import jit
from paceline.metrics.evaluation import running_text, shown
from paceline.reports.charts import bytes_text
from paceline.trainer.streams import ENDLESS

if TYPE_CHECKING:
    from rich.progress import Progress

_PLAIN_LINE_SECONDS, _FEW_FUNCTIONS = 5.0, 5
_FIGURE_NAMES = {"accuracy": "accuracy", "f1": "F1", "auc": "AUC", "logloss": "log loss", "rmse": "RMSE", "mae": "MAE"}
_FIGURE_NAMES |= {"mrr": "MRR"}


def progress_bar() -> "Progress | None":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    # File names and messages are text, never markup.
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = BarColumn(None, table_column=Column(ratio=1)), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True, redirect_stdout=False)
    bar.add_task("starting")
    return bar if console.is_interactive else None


class Display:
    def __init__(self, quiet: bool = False, has_bar: bool = True) -> None:
        self._quiet = quiet
        self._bar = progress_bar() if has_bar and sys.stderr.isatty() and not quiet else None
        self._last_step = 0
        self._first: dict[str, Any] | None = None
        self._printed_at = self._compiling_said_at = -_PLAIN_LINE_SECONDS
        self._compiled = 0

    def __enter__(self) -> "Display":
        jit.watchers.append(self._note_compiling)
        return self

    def __exit__(self, *_: object) -> None:
        jit.watchers.remove(self._note_compiling)
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        try:
            self._observe(kind, details)
        except OSError:
            drop_messages()

    def _observe(self, kind: str, details: dict[str, Any]) -> None:
        if kind == "notice":
            self._print(details["text"])
        elif kind == "output":
            (sys.stderr if details["is_error"] else sys.stdout).write(details["text"])
            sys.stdout.flush()
        elif kind == "epoch":
            self._print(_epoch_line(details))
        elif kind == "validation":
            self._print(f"Step {details['step']:,}: valid {figures_text(details['valid'])}")
        elif kind == "partition":
            self._print("\n".join(partition_lines(details)))
        elif kind == "metrics":
            self._show(details)
        elif kind == "start":
            self._last_step = details["last_step"]
            if self._bar:
                self._bar.update(
                    self._bar.task_ids[0],
                    completed=details["step"],
                    total=None if self._last_step >= ENDLESS else self._last_step,
                )
                self._bar.start()

    def _note_compiling(self) -> None:
        self._compiled += 1
        if self._compiled >= _FEW_FUNCTIONS and time.monotonic() - self._compiling_said_at >= _PLAIN_LINE_SECONDS:
            self._compiling_said_at = time.monotonic()
            text = f"Compiling this job's kernels, which later runs will reuse: {self._compiled} so far."
            self.observe("notice", {"text": text})

    def _print(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text))
        elif not self._quiet:
            echo(text, err=True)

    def _show(self, line: dict[str, Any]) -> None:
        self._first = first = self._first or line
        left = "-:--:--"
        if (steps := line["step"] - first["step"]) > 0 and self._last_step < ENDLESS:
            pace = (line["seconds"] - first["seconds"]) / steps
            left = str(timedelta(seconds=round(pace * (self._last_step - line["step"]))))
        text = f"{line['step']}/{self._last_step} {running_text(line)} left {left}"
        if self._last_step >= ENDLESS:
            text = f"{line['step']}, {line['rows']:,} rows: {running_text(line)}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=line["step"], description=text, refresh=True)
        elif time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS or line["step"] == self._last_step:
            self._printed_at = time.monotonic()
            self._print(f"{'round' if 'round' in line else 'step'} {text}")


def figures_text(figures: dict[str, Any]) -> str:
    if "skipped_rows" not in figures:  # A user's own loss and metrics.
        means = ", ".join(f"{name} {shown(mean)}" for name, mean in figures.items() if name != "rows")
        return f"{means} ({figures['rows']:,} rows)"
    skipped = f", {figures['skipped_rows']:,} skipped" if figures["skipped_rows"] else ""
    skipped += (
        f", {figures['unknown_items']:,} with an item that is no candidate" if figures.get("unknown_items") else ""
    )
    names = _FIGURE_NAMES | ({} if figures.keys() & {"rmse", "logloss"} else {"loss": "loss"})
    said = [f"{label} {shown(figures[name])}" for name, label in names.items() if name in figures]
    said += [f"{name.replace('_at_', '@')} {shown(figures[name])}" for name in figures if "_at_" in name]
    return f"{', '.join(said)} ({figures['rows']:,} rows{skipped})"


def figures_lines(figures: dict[str, Any], heading: str = "") -> list[str]:
    lines = [heading + figures_text(figures)]
    if "group_auc" in figures:
        counts = "{groups:,} groups; {one_class_groups:,} more have one class, and are left out".format(**figures)
        lines.append(f"  Group AUC {shown(figures['group_auc'])} ({counts})")
    if figures.get("calibration_ratio") is not None:
        lines.append(
            "  Calibration: predicted rate {predicted_rate:.4g}, observed {observed_rate:.4g}, "
            "ratio {calibration_ratio:.3f}, binned error {calibration_error:.2g}".format(**figures)
        )
    for label, own in figures.get("labels", {}).items():
        lines += [f"  {line}" for line in figures_lines(own, f"{label}: ")]
    return lines


def explanation_lines(found: dict[str, Any]) -> list[str]:
    lines = [*figures_lines(found["figures"]), "", "Rise of the loss when a feature is shuffled:"]
    width = max((len(each["feature"][:40]) for each in found["importance"]), default=0)
    for each in found["importance"]:
        changes = [
            f"{name.removesuffix('_change')} {value:+.4f}" for name, value in each.items() if name.endswith("_change")
        ]
        lines.append(
            f"  {each['feature']:<{width}.40}  {each['importance']:+.4f} ± {each['spread']:.4f}  {'  '.join(changes)}"
        )
    for output, weights in found.get("weights", {}).items():
        lines += ["", f"Largest weights for {output}:"]
        lines += [f"  {each['weight']:+9.4f}  {each['feature']}  (rows: {each['rows']:,})" for each in weights]
    return lines


def summary_lines(summary: dict[str, Any]) -> list[str]:
    lines = _round_lines(summary) if "rounds" in summary else _step_lines(summary)
    if summary.get("stopped_early"):
        lines.append("Stopped early, as the last validations brought no better model.")
    if summary.get("skipped_steps"):
        lines.append(f"Steps skipped, as nothing counted or the gradient was not finite: {summary['skipped_steps']:,}.")
    if summary["final_step"] != summary["steps"]:
        lines.append(f"The final model is that of step {summary['final_step']:,}, the best on validation.")
    if figures := summary.get("progressive"):
        lines.append(f"Progressive validation: {figures_text(figures | {'skipped_rows': summary['skipped_rows']})}")
    for split in filter(summary.get, ("valid", "test")):
        lines += figures_lines(summary[split], f"{split.title()}: ")
    return lines


def _round_lines(summary: dict[str, Any]) -> list[str]:
    lines = [
        f"Trained to round {summary['rounds']:,} on {len(summary['clients']):,} clients in {summary['seconds']:.1f} s."
    ]
    if "epsilon" in summary:
        lines.append(
            "Spent: epsilon {epsilon:.3f} at delta {delta:g}, for each {privacy_unit}. {outside_guarantee}".format(
                **summary
            )
        )
    if summary["skipped_rows"]:
        lines.append(f"Bad rows skipped: {summary['skipped_rows']:,}.")
    for split, figures in summary.get("shared", {}).items():
        if figures:
            whose, is_shown = f"{figures['sites']:,} sites' own {split} rows", summary[split] == figures
            line = f"The {split} metrics are on {whose}." if is_shown else f"On {whose}: {figures_text(figures)}."
            noised = [name for name in _FIGURE_NAMES if f"{name}_noise" in figures]
            noise = ", ".join(f"{_FIGURE_NAMES[name]} ±{figures[f'{name}_noise']:.2g}" for name in noised)
            line += f" They have noise: {noise}." * bool(noise)
            unit = summary.get("privacy_unit", "row")
            lines.append(line + f" Each {unit} counts as one row." * (unit != "row"))
    for tuned in summary.get("fine_tuned", ()):
        gains = ", ".join(
            f"{_FIGURE_NAMES[name]} {shown(tuned['before'][name])} to {shown(tuned['after'][name])}"
            for name in tuned["gain"]
        )
        lines.append(f"Fine-tuning at {tuned['name']}, on its {tuned['on']} rows: {gains}")
    if compared := summary.get("compare"):
        rows = [("Federated", compared["federated"]), ("Pooled", compared["pooled"])]
        rows += [
            (f"{each['name']} alone ({each['rows']:,} rows)", each["alone"])
            for each in compared["sites"]
            if each["alone"]
        ]
        lines.append(f"On the {compared['on']} rows; pooled and lone training are not private:")
        lines += [f"  {name}: {figures_text(figures)}" for name, figures in rows]
    return lines


def _step_lines(summary: dict[str, Any]) -> list[str]:
    speed = f", {summary['rows_per_second']:,.0f} rows a second" if summary["rows_per_second"] else ""
    amount = f"{summary['steps']:,} steps ({summary['rows']:,} rows over all epochs)"
    lines = [f"Trained {amount} in {summary['seconds']:.1f} s{speed}."]
    lines += _cost_lines(summary) if summary["limit"] else []
    if summary["recoveries"]:
        cost = sum(each["seconds"] for each in summary["takeovers"])
        lines.append(f"Recoveries: {summary['recoveries']}, which cost {cost:.1f} s. They are in events.jsonl.")
    if summary["skipped_rows"]:
        lines.append(f"Bad rows skipped: {summary['skipped_rows']:,}.")
    if "nonzero_weights" in summary:
        lines.append(f"Non-zero weights: {summary['nonzero_weights']:,}.")
    if summary["staleness"]["max"]:
        lines.append("Staleness seen: {mean:.2f} steps on average, {max} at most.".format(**summary["staleness"]))
    return lines


def partition_lines(report: dict[str, Any]) -> list[str]:
    speeds = (", by emulated speeds" if report.get("emulated") else ", by measured speeds") * report.get("measured", 0)
    lines = [f"Partition: {report['method']}{speeds}; {report['cut_edges']:,} edges cut ({report['cut']:.1%})"]
    for number, part in enumerate(report["parts"]):
        held = part["feature_bytes"] + part.get("cache_bytes", 0)
        cache = f" + {bytes_text(part['cache_bytes'])} of cache" if "cache_bytes" in part else ""
        lines.append(
            f"  part {number}: {part['achieved_share']:.1%} of the training nodes ({part['train_nodes']:,}; target "
            f"{part['target_share']:.1%}), {part['nodes']:,} nodes, "
            f"{bytes_text(part['feature_bytes'])} of features{cache} ({held / report['feature_bytes']:.0%} of all)"
        )
    return lines


def _cost_lines(summary: dict[str, Any]) -> list[str]:
    lines = []
    for number, worker in enumerate(summary["workers"]):
        times = ", ".join(
            f"{label} {worker[f'{name}_seconds']:.1f} s"
            for name, label in (("compute",) * 2, ("reading",) * 2, ("communication",) * 2, ("wait", "waiting"))
        )
        hits = f", cache hits {rate:.0%}" if (rate := worker.get("cache_hit_rate")) is not None else ""
        factors = summary["emulated"]["slowdown"] if summary["emulated"] else []
        slowed = f" (emulated slowdown {factors[number]:g})" if number < len(factors) else ""
        lines.append(
            f"Worker {number}{slowed}: {worker['rows']:,} rows, {times}; utilisation {worker['utilisation']:.0%}{hits}"
        )
    for number, server in enumerate(summary["servers"]):
        if server["busy_seconds"] is not None:  # One process counts as a server too.
            held = f"{server['ids']:,} ids, " * bool(server["ids"]) + bytes_text(server["bytes"])
            traffic = bytes_text(server["traffic_bytes"])
            lines.append(f"Server {number}: {held}; {traffic} of traffic, busy {server['busy_seconds']:.1f} s")
    if summary.get("peak_memory_bytes"):
        lines.append(f"Peak memory: {bytes_text(summary['peak_memory_bytes'])}.")
    if summary["gradient_bytes"]:
        kinds = {"gradient_bytes": "of gradients", "pull_bytes": "pulled", "feature_bytes": "of features"}
        traffic = ", ".join(f"{bytes_text(summary[name])} {label}" for name, label in kinds.items() if summary[name])
        lines.append(f"Traffic: {traffic}. Imbalance {summary['imbalance']:.1%}.")
    return [*lines, summary["limit"]]


def _epoch_line(epoch: dict[str, Any]) -> str:
    name = f"Epoch {epoch['epoch']}" + ("" if epoch["complete"] else f", up to step {epoch['step']}")
    valid = f"; valid {figures_text(epoch['valid'])}" if epoch["valid"] else ""
    return f"{name}: {epoch['seconds']:.1f} s, loss {shown(epoch['loss'])}{valid}"
