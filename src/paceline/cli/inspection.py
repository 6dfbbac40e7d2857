"""`paceline data inspect`."""

from typing import Any

import click

from paceline.cli.options import echo, given_flags, json_option, print_json, setting_flags
from paceline.config.catalogue import as_typed
from paceline.config.sources import gather
from paceline.data.options import OF_COLUMNS

_READING = ("format", "task", *OF_COLUMNS, "separator", "header", "decimal", "encoding")


@click.command()
@click.argument("data", nargs=-1, required=True, metavar="DATA...")
@setting_flags(_READING, "ctr")
@json_option
def inspect(as_json: bool, **flags: Any) -> None:
    """Count rows, labels, blanks, distinct values and bad lines, and say what training will need."""
    from paceline.cli import data_inspection

    typed = given_flags(flags)
    options = [word for name in _READING if name in typed for word in (as_typed(name), typed[name])]
    found = data_inspection.inspect(gather(typed), [*flags["data"], *options], lambda text: echo(text, err=True))
    if as_json:
        print_json(found)
    else:
        echo("\n".join(line.replace("\n", " ") for line in _lines(found)))


def _lines(found: dict[str, Any]) -> list[str]:
    lines = [f"Rows: {found['rows']:,} ({found['format']})", *found["about"]]
    if found.get("label_rate") is not None:
        lines += [f"Label rate: {found['label_rate']:.4g}"]
    if columns := found.get("columns"):
        width = min(40, max(len("Column"), *(len(each["name"]) for each in columns)))
        lines += ["", f"{'Column':{width}}  Type      Missing     Distinct"]
        for each in columns:
            figures = "not read"
            if each["distinct"] is not None:
                figures = f"{each['missing'] or 0:7.1%}  {'~' * each['estimated'] + format(each['distinct'], ','):>11}"
            infinite = f"  ({each['infinite']:,} infinite, and clipped)" if "infinite" in each else ""
            lines += [f"{each['name']:{width}.{width}}  {each['kind']:8}  {figures}{infinite}"]
        lines += [""]
    if "bad_rows" in found:
        lines += [f"Bad rows: {found['bad_rows']:,}", *(f"  {fault}" for fault in found["bad_lines"])]
        lines += [f"Ids: about {found['ids']:,}"]
    sizes = ", ".join(f"{size / 1e9:.1f} GB for {job}" for job, size in found["memory_bytes"].items())
    return [*lines, f"Memory to train in one process: about {sizes}", f"Next: {found['command']}"]
