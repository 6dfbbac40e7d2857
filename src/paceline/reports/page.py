"""A self-contained HTML page, built from plain data. Every string is escaped.

The page has no scripts and makes no network requests. Its content security policy enforces both.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

from paceline.reports import svg
from paceline.reports.charts import BarChart, Bars, Chart, LineChart, Marker, Series, number_text
from paceline.storage import replacing

__all__ = [
    "BarChart",
    "Bars",
    "Headline",
    "HtmlPage",
    "LineChart",
    "Marker",
    "Notice",
    "PageTable",
    "Section",
    "Series",
]

Cell = str | float | None

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@dataclass(frozen=True)
class Headline:
    """One large figure."""

    label: str
    value: Cell
    detail: str = ""


@dataclass(frozen=True)
class Notice:
    """A paragraph that stands out."""

    text: str
    is_bad: bool = False


@dataclass(frozen=True)
class PageTable:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    folded: bool = False  # Only its title shows, until that is clicked.


# A string is a paragraph. Neighbouring headlines share a row, and so do charts. What is empty is left out.
Block = str | Headline | Notice | PageTable | LineChart | BarChart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class HtmlPage:
    title: str
    sections: Sequence[Section]
    subtitle: str = ""

    def html(self) -> str:
        style = Path(__file__).with_name("page.css").read_text()
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
            f"<title>{escape(self.title)}</title>\n<style>\n{style}</style></head>\n<body>\n"
            f"<header><h1>{escape(self.title)}</h1><p>{escape(self.subtitle)}</p></header>\n"
            f"<main>\n{''.join(map(_section, self.sections))}</main></body></html>\n"
        )

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.html().encode(errors="backslashreplace"))

    def save_charts(self, folder: Path, formats: Iterable[str] = ("png", "svg")) -> list[Path]:
        """Write each chart to a file that is named after its title, and return the files."""
        from paceline.reports import pictures

        folder.mkdir(parents=True, exist_ok=True)
        suffixes, names, paths = list(formats), Counter[str](), []
        for chart in self.charts():
            name = "-".join(re.findall("[a-z0-9]+", chart.title.lower()))[:80] or "chart"
            names[name] += 1
            for suffix in suffixes:
                paths.append(folder / f"{name}{f'_{names[name]}' * (names[name] > 1)}.{suffix}")
                pictures.save(chart, paths[-1])
        return paths

    def charts(self) -> list[Chart]:
        return [block for section in self.sections for block in _shown(section) if isinstance(block, Chart)]


def _shown(section: Section) -> Iterator[Block]:
    for block in section.blocks:
        if not block.is_empty() if isinstance(block, Chart) else block.rows if isinstance(block, PageTable) else block:
            yield block


def _section(section: Section) -> str:
    parts = []
    for row, blocks in groupby(_shown(section), _row_class):
        drawn = "\n".join(map(_block, blocks))
        parts.append(f'<div class="{row}">{drawn}</div>' if row else drawn)
    heading = f"<h2>{escape(section.title)}</h2>" if section.title else ""
    return f"<section>{heading}\n{''.join(parts)}</section>\n" if parts else ""


def _row_class(block: Block) -> str:
    return "charts" if isinstance(block, Chart) else "headlines" if isinstance(block, Headline) else ""


def _block(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, Notice):
        return f'<p class="notice{" bad" * block.is_bad}">{escape(block.text)}</p>'
    if isinstance(block, Headline):
        label, value, detail = map(_text, (block.label, block.value, block.detail))
        return f"<div><span>{label}</span><strong>{value}</strong><small>{detail}</small></div>"
    return _table(block) if isinstance(block, PageTable) else svg.figure(block)


def _table(table: PageTable) -> str:
    numeric = [all(map(_is_figure, column)) for column in zip(*table.rows, strict=True)]

    def row(cells: Sequence[Cell], tag: str) -> str:
        opening = (f'<{tag} class="figure">' if right else f"<{tag}>" for right in numeric)
        return "<tr>" + "".join(f"{start}{_text(cell)}</{tag}>" for start, cell in zip(opening, cells, strict=True))

    body = "\n".join(row(cells, "td") for cells in table.rows)
    drawn = f'<div class="table"><table><thead>{row(table.columns, "th")}</thead><tbody>{body}</tbody></table></div>'
    if table.folded:
        return f"<details><summary>{escape(table.title)}</summary>{drawn}</details>"
    return (f"<h3>{escape(table.title)}</h3>" if table.title else "") + drawn


def _is_figure(cell: Cell) -> bool:
    return not isinstance(cell, str) or re.fullmatch(r"|n/a|[-+<\[]? ?[0-9].{0,30}", cell) is not None


def _text(cell: Cell) -> str:
    return escape(cell) if isinstance(cell, str) else number_text(cell)
