"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from paceline.training.metrics import shown

_PLAIN_LINE_SECONDS = 5.0


class Display:
    def __init__(self) -> None:
        # File names and messages are text, never markup.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting")
        self._last_step = 0
        self._first: dict[str, Any] | None = None
        self._printed_at = -_PLAIN_LINE_SECONDS

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        if kind == "notice":
            self._console.print(details["text"])
        elif kind == "epoch":
            self._console.print(_epoch_line(details))
        elif kind == "metrics":
            self._show(details)
        elif kind == "start":
            self._last_step = details["last_step"]
            self._bar.update(self._task, completed=details["step"], total=self._last_step)
            if self._console.is_interactive:
                self._bar.start()

    def _show(self, line: dict[str, Any]) -> None:
        self._first = first = self._first or line
        left = "-:--:--"
        if steps := line["step"] - first["step"]:
            pace = (line["seconds"] - first["seconds"]) / steps
            left = str(timedelta(seconds=round(pace * (self._last_step - line["step"]))))
        text = (
            f"{line['step']}/{self._last_step} loss {shown(line['loss'])} AUC {shown(line['auc'])} "
            f"batch AUC {shown(line['batch_auc'])} left {left}"
        )
        if self._console.is_interactive:
            self._bar.update(self._task, completed=line["step"], description=text, refresh=True)
        elif time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS or line["step"] == self._last_step:
            self._printed_at = time.monotonic()
            self._console.print(f"step {text}")


def figures_text(figures: dict[str, Any]) -> str:
    skipped = f", {figures['skipped_rows']:,} skipped" if figures["skipped_rows"] else ""
    return f"AUC {shown(figures['auc'])}, log loss {shown(figures['logloss'])} ({figures['rows']:,} rows{skipped})"


def summary_lines(summary: dict[str, Any]) -> list[str]:
    speed = f", {summary['rows_per_second']:,.0f} rows a second" if summary["rows_per_second"] else ""
    amount = f"{summary['steps']:,} steps ({summary['rows']:,} rows over all epochs)"
    lines = [f"Trained {amount} in {summary['seconds']:.1f} s{speed}."]
    if summary["skipped_rows"]:
        lines.append(f"Bad rows skipped: {summary['skipped_rows']:,}.")
    if "nonzero_weights" in summary:
        lines.append(f"Non-zero weights: {summary['nonzero_weights']:,}.")
    if summary["staleness"]["max"]:
        lines.append("Staleness seen: {mean:.2f} steps on average, {max} at most.".format(**summary["staleness"]))
    if summary["final_step"] != summary["steps"]:
        lines.append(f"The final model is that of step {summary['final_step']:,}, the best on validation.")
    return lines + [f"{split.title()}: {figures_text(summary[split])}" for split in ("valid", "test") if summary[split]]


def _epoch_line(epoch: dict[str, Any]) -> str:
    name = f"Epoch {epoch['epoch']}" + ("" if epoch["complete"] else f", up to step {epoch['step']}")
    valid = f"; valid {figures_text(epoch['valid'])}" if epoch["valid"] else ""
    return f"{name}: {epoch['seconds']:.1f} s, loss {shown(epoch['loss'])}{valid}"
