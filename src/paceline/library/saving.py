"""Saving a cluster's tables, with their optimiser state, and loading them on any number of servers."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import InputError, PacelineError, describe_os_error
from paceline.library.connection import Connection, ServersChanged
from paceline.library.creation import Pages, fill, open_table
from paceline.library.definition import Definition
from paceline.library.table import stored_pages
from paceline.ps import saved
from paceline.ps.layout import Part
from paceline.storage import sync_folder
from paceline.temporary import draft_folder, locked
from paceline.transport.message import Message


def save(connection: Connection, path: Path) -> None:
    previous = path.with_name(f"{path.name}.previous-{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            if path.exists() and not (path.is_dir() and (not any(path.iterdir()) or _holds_only_tables(path))):
                raise InputError(f"{path} holds something other than saved tables. Name a folder that is new or empty.")
        with draft_folder(path.parent, path.name) as folder:
            while not _write(connection, draft := folder / "new"):
                pass
            with locked(path.parent):
                if path.exists():
                    path.rename(previous)
                draft.rename(path)
        sync_folder(path.parent)
        shutil.rmtree(previous, ignore_errors=True)
    except PacelineError:
        raise
    except OSError as error:
        raise PacelineError(f"Cannot save to {describe_os_error(error)} Any earlier save is whole.") from None


def load(connection: Connection, path: Path) -> list[str]:
    if not (path / saved.MANIFEST).exists() or "tables" not in (manifest := saved.read_manifest(path)):
        raise InputError(f"{path} holds no saved tables. Name a folder that Client.save wrote.")
    # Every check comes first, so that a load that is refused has changed nothing.
    for _ in saved.read_parts(path, manifest["parts"]):
        pass
    stored = [(Definition.from_description(entry["definition"]), entry) for entry in manifest["tables"]]
    live = {each["name"]: Definition.from_description(each) for each in connection.ask("list").get("tables", list)}
    for wanted, _ in stored:
        _check_same(live.get(wanted.name, wanted), wanted)
    for wanted, entry in stored:
        checksums = dict(list(manifest["parts"].items())[slice(*entry["parts"])])
        pages = partial(_pages, path, checksums, wanted.name)
        definition, created = open_table(connection, wanted.name, wanted, pages, entry["steps"])
        if not created:
            _check_same(definition, wanted)
            connection.ask_every_shard(Message("clear", {"table": definition.describe()}))
            fill(connection, definition, pages(), entry["steps"])
    return [wanted.name for wanted, _ in stored]


def _write(connection: Connection, draft: Path) -> bool:
    """Return False if the servers changed meanwhile."""
    entries: list[dict[str, Any]] = []

    def parts() -> Iterator[Part]:
        written = 0
        for definition in connection.ask("list").get("tables", list):
            first, steps = written, 0
            for ids, rows, counted in stored_pages(connection, {"table": definition}, True):
                if not (finite := np.isfinite(rows).all(axis=(1, 2))).all():
                    raise PacelineError(
                        f"The table {definition['name']!r} has overflowed at the id {ids[finite.argmin()]}, so nothing "
                        "was saved. Any earlier save is whole: load it, and push smaller values or lower the rate."
                    )
                yield Part({}, {definition["name"]: (ids, rows)})
                written, steps = written + 1, max(steps, counted)
            entries.append({"definition": definition, "steps": steps, "parts": [first, written]})

    try:
        saved.write(draft, parts(), lambda: {"tables": entries})
    except ServersChanged:
        return False
    return True


def _pages(path: Path, checksums: dict[str, str], name: str) -> Pages:
    return (part.tables[name] for part in saved.read_parts(path, checksums))


def _check_same(live: Definition, stored: Definition) -> None:
    live.check_against(stored.spec.dim, stored.size, stored.rule)
    if live.spec != stored.spec:  # The rows that were never pushed would differ.
        raise InputError(f"The table {live.name!r} exists with another init than was saved. Load before opening it.")


def _holds_only_tables(path: Path) -> bool:
    with suppress(InputError):
        manifest = saved.read_manifest(path)
        return "tables" in manifest and set(os.listdir(path)) <= {saved.MANIFEST, *manifest["parts"]}
    return False
