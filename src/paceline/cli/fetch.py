"""`paceline data fetch`."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from paceline.cli.options import PATH, echo, json_option, print_json
from paceline.data.datasets.catalogue import DATA_SETS
from paceline.errors import InputError, PacelineError, describe_os_error


@click.command(short_help="Download a public data set.")
@click.argument("name", type=click.Choice(list(DATA_SETS), case_sensitive=False))
@click.option("--out", type=PATH, metavar="DIR", help="Where to put it.  [default: its name]")
@click.option("--mirror", metavar="URL", help="Download the files from this mirror instead.")
@click.option("--manual", is_flag=True, help="Only print how to get it by hand.")
@json_option
def fetch(name: str, out: Path | None, mirror: str | None, manual: bool, as_json: bool) -> None:
    """Download a public data set, check it, and unpack it as `train` reads it.

    A download that broke off goes on where it was. A file that you put into the folder yourself is used.
    """
    if mirror is not None and not re.fullmatch(r"https?://[\w.\[\]:-]+(/[!-~]*)?", mirror, re.ASCII):
        raise InputError(f"--mirror is {mirror!r}, but must be an http:// or https:// address.")
    data_set, out = DATA_SETS[name], out or Path(name)
    echo(f"{data_set.title}: {data_set.page}\nTerms: {data_set.terms}", err=True)
    about = {"name": name, "page": data_set.page, "terms": data_set.terms, "folder": str(out)}
    if manual:
        text = _manual_steps(name, out)
        result: dict[str, object] = {"steps": text.splitlines()}
    else:
        files = _fetched(name, out, mirror)
        train = f"paceline train {data_set.train.format(shlex.quote(str(out)))} --out run"
        text, result = f"{name} is in {out}. Next: {train}", {"files": list(map(str, files)), "next": train}
    if as_json:
        print_json(about | result)
    else:
        echo(text)


def _fetched(name: str, out: Path, mirror: str | None) -> list[Path]:
    from paceline.data.datasets import fetching

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --out {describe_os_error(error)} Name another folder.") from None
    try:
        with _progress() as report:
            downloads, notify = DATA_SETS[name].downloads, partial(echo, err=True)
            return [file for each in downloads for file in fetching.fetch(each, out, mirror, report, notify)]
    except fetching.Unreachable as error:
        raise PacelineError(f"{error} Try again, or do it by hand:\n{_manual_steps(name, out)}") from None


def _manual_steps(name: str, out: Path) -> str:
    data_set, folder = DATA_SETS[name], shlex.quote(str(out))
    files = []
    for each in data_set.downloads:
        files += [f"   {each.name} ({each.size:,} bytes, {each.checksum}) from", *(f"     {url}" for url in each.urls)]
    return "\n".join(
        [
            f"1. Download into {folder}, under these names. If an address has moved, see {data_set.page}",
            *files,
            f"2. Check and unpack, with no network: paceline data fetch {name} --out {folder}",
        ]
    )


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal, and elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TaskID

    tasks, tenths, live = dict[str, TaskID](), dict[str, int](), sys.stderr.isatty()

    def report(doing: str, done: int, due: int) -> None:
        if doing not in tasks:
            tasks[doing] = bars.add_task(doing, total=due)
        bars.update(tasks[doing], completed=done)
        if not live and (tenth := min(10, 10 * done // due)) != tenths.get(doing):
            tenths[doing] = tenth
            echo(f"{doing}: {10 * tenth}% of {due / 1e6:,.1f} MB", err=True)

    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not live) as bars:
        yield report
