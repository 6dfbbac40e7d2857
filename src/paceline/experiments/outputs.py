"""Writing results as JSON, CSV, Markdown and HTML. Names are escaped in each format."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.reports.charts import number_text
from paceline.reports.page import Headline, HtmlPage, Notice, PageTable
from paceline.storage import replacing, write_json

Rows = list[dict[str, Any]]


def write(out: Path, results: dict[str, Any], page: HtmlPage, sheets: Mapping[str, Rows]) -> None:
    write_json(out / "results.json", results)
    texts = {f"{name}.csv": _csv(rows) for name, rows in sheets.items()} | {"results.md": markdown(page)}
    for name, text in texts.items():
        with replacing(out / name) as file:
            file.write(text.encode(errors="backslashreplace"))
    page.save(out / "report.html")


def experiment_sheets(results: dict[str, Any]) -> dict[str, Rows]:
    labels = {
        each["name"]: {"synthetic": results["synthetic"], "emulated": each["emulated"]} for each in results["variants"]
    }
    means = [
        {"variant": each["name"], "metric": metric} | _flat(figure) | labels[each["name"]]
        for each in results["variants"]
        for metric, figure in each["metrics"].items()
    ]
    runs = [
        {name: run[name] for name in ("variant", "seed", "status", "error", "run")}
        | labels[run["variant"]]
        | run["figures"]
        for run in results["runs"]
    ]
    return {"results": means, "runs": runs}


def _flat(figure: dict[str, Any]) -> dict[str, Any]:
    (low, high), test = figure["interval"] or (None, None), figure["against_baseline"] or {}
    tested = {name: test.get(name) for name in ("difference", "t", "p", "p_corrected", "significant")}
    return {name: figure[name] for name in ("n", "mean", "deviation")} | {"low": low, "high": high} | tested


def _csv(rows: Rows) -> str:
    text, columns = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text).writerows(map(_guarded, line) for line in lines)
    return text.getvalue()


def _guarded(cell: Any) -> Any:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell


def markdown(page: HtmlPage, escaped: bool = True) -> str:
    """Return a page as Markdown, without its charts and folded tables. For a terminal, turn `escaped` off."""

    def text(value: str | float | None) -> str:
        plain = " ".join(value.split()) if isinstance(value, str) else number_text(value)
        return _escaped(plain) if escaped else plain

    parts = [f"# {text(page.title)}", text(page.subtitle)]
    for section in page.sections:
        blocks = []
        for block in section.blocks:
            if isinstance(block, str | Notice):
                blocks.append(text(block if isinstance(block, str) else block.text))
            elif isinstance(block, Headline):
                blocks.append(f"{text(block.label)}: {text(block.value)} {text(block.detail)}".strip())
            elif isinstance(block, PageTable) and block.rows and not block.folded:
                blocks += [f"### {text(block.title)}"] * bool(block.title)
                blocks.append(_aligned([list(map(text, row)) for row in (block.columns, *block.rows)]))
        parts += [f"## {text(section.title)}"] * bool(section.title and any(blocks)) + blocks
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(text: str) -> str:
    marked = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return marked.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
