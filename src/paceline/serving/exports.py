"""Reading exports: one folder, or a chain of deltas that begins with a full one."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline import mirrors
from paceline.config.sources import build_stored
from paceline.errors import InputError
from paceline.jobs import job_type
from paceline.ps import saved
from paceline.ps.layout import ATTACHED
from paceline.serving.deltas import Changes, applied
from paceline.serving.mapped import MappedFile, Opener
from paceline.serving.sorted_table import SortedTable, TableRows
from paceline.serving.stored import StoredModel
from paceline.trainer import checkpoints

FORMAT = 1
MANIFEST = "export.json"
PUBLISHED = "exports"  # The folder in a run where a stream publishes by default.


@dataclass(frozen=True)
class Export:
    """`model` is the digest of its parameters. A delta's `base` is that of the parameters which it changes."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Export":
        with _undamaged():
            return cls(path, saved.read_manifest(path, MANIFEST, FORMAT))

    @property
    def model(self) -> str:
        return str(self.manifest["model"])

    @property
    def base(self) -> str | None:
        return None if self.manifest["base"] is None else str(self.manifest["base"]["model"])

    def changes(self, open_file: Opener = MappedFile) -> Changes:
        changes, holders = Changes(), defaultdict[str, list[MappedFile]](list)
        deque(mirrors.fetch(self.path, self.manifest["parts"]), 0)
        with _undamaged():
            for file_name, checksum in self.manifest["parts"].items():
                file = open_file(self.path / file_name, checksum)
                for key, array in file.arrays.items():
                    if key.startswith("tensors/"):
                        changes.tensors[key.removeprefix("tensors/")] = array.copy()
                    elif key.startswith(("ids/", "evicted/")):
                        holders[key].append(file)
                file.check()
            for key, files in holders.items():
                kind, _, name = key.partition("/")
                if len(table := _table(kind, name, files)):
                    (changes.tables if kind == "ids" else changes.evicted)[name] = table
        return changes


def _table(kind: str, name: str, files: list[MappedFile]) -> SortedTable:
    """Lookups check no bounds and rely on the order, so all that the format promises is checked here."""
    pieces: list[TableRows] = []
    for file in files:
        ids = file.arrays[f"{kind}/{name}"]
        values = file.arrays.get(f"rows/{name}", ids) if kind == "ids" else TableRows.of_ids(ids.reshape(-1)).values
        dim = (pieces[0].values if pieces else values).shape[1:2]
        has_types = ids.dtype == np.uint64 and values.dtype == np.float32
        if not has_types or (ids.ndim, values.ndim, values.shape) != (1, 2, ids.shape + dim):
            raise saved.CheckpointDamaged(file.path, f"has the wrong types or shapes for the table {name!r}")
        pieces.append(TableRows(ids, values))
    table = SortedTable(pieces[0].values.shape[1], pieces, files)
    if not table.is_rising():
        raise saved.CheckpointDamaged(files[0].path.parent, f"has the ids of the table {name!r} out of order")
    return table


def read(
    path: Path, checkpoint: str | None = None, bases: Sequence[Path] = (), open_file: Opener = MappedFile
) -> StoredModel:
    """Return the model of a run, of an export, or of the newest in a folder of exports."""
    if (export := newest(path)) is None:
        if bases:
            raise InputError(f"{path} is not an export, so --base does not apply. Leave it out.")
        return StoredModel.of(checkpoints.pick(path, checkpoint), open_file)
    if checkpoint is not None:
        raise InputError(f"{path} is an export, which holds one model. Leave --checkpoint out, or name the run.")
    return assembled(chain(export, bases), open_file)


def newest(path: Path) -> Export | None:
    """Return the export that a path names: itself, or of those in it the last to be written."""
    if os.path.lexists(path / MANIFEST):
        return Export.open(path)
    if (path / "checkpoints").is_dir() or (path / saved.MANIFEST).exists():
        return None
    found = max(exports_in(path), key=lambda each: str(each.manifest["created"]), default=None)
    for folder in folders_in(path):  # One that cannot be read may be the newest, and must not be passed over.
        if found is None or (folder / MANIFEST).stat().st_mtime > (found.path / MANIFEST).stat().st_mtime:
            Export.open(folder)
    return found


def folders_in(path: Path) -> list[Path]:
    """Return the folders of the exports that lie in one. Hidden ones are still being written."""
    with suppress(OSError):
        return sorted(each for each in path.iterdir() if each.name[0] != "." and os.path.isfile(each / MANIFEST))
    return []


def exports_in(path: Path) -> Iterator[Export]:
    for folder in folders_in(path):
        with suppress(InputError):
            yield Export.open(folder)


def chain(last: Export, bases: Sequence[Path] = ()) -> list[Export]:
    """Return the shortest way from a full export to this one. Bases are known by their content, not their names.

    They are looked for in `bases`, and beside each delta. If `bases` has a full export, no other will do.
    """
    if last.base is None:
        return [last]
    given = [each for path in bases for each in _named_as_base(path)]
    deltas = [each.path for each in (last, *given) if each.base is not None]
    folders = sorted({path.parent for each in deltas for path in (each.absolute(), each.resolve())})
    only_deltas = any(each.base is None for each in given)
    known = given + [each for path in folders for each in exports_in(path) if each.base is not None or not only_deltas]
    ways, tried = deque([[last]]), {last.base}
    while ways:
        way = ways.popleft()
        for earlier in (each for each in known if each.model == way[0].base):
            if earlier.base is None:
                return [earlier, *way]
            if earlier.base not in tried:
                tried.add(earlier.base)
                ways.append([earlier, *way])
    where = f"is not {' or '.join(map(str, bases))}" if bases else "does not lie beside it, or is damaged"
    raise InputError(
        f"{way[0].path} is a delta. Its base was exported as {way[0].manifest['base']['name']!r}, and {where}. "
        "Put that export in the same folder, or name it with --base."
    )


def assembled(
    exports: Sequence[Export], open_file: Opener = MappedFile, first: StoredModel | None = None
) -> StoredModel:
    """`first` is the model of the first export, where that is in memory already."""
    last, whole = exports[-1], first or exports[0].changes(open_file)
    settings = replace(build_stored(last.manifest["settings"], f"{last.path / MANIFEST}: "), device="cpu")
    stored = StoredModel(settings, last.manifest["features"], last.manifest["step"], whole.tensors, whole.tables)
    stored = applied((each.changes(open_file) for each in exports[1:]), stored)
    if len(exports) > 1 and "tensors" in last.manifest:  # Those that a model has lost under --from are left out.
        stored = replace(
            stored, tensors={name: stored.tensors[name] for name in stored.tensors.keys() & last.manifest["tensors"]}
        )
    if len(exports) > 1 and stored.digest() != last.model:
        raise InputError(f"{last.path} and its bases do not add up to the model that was exported. Export it again.")
    return stored


def is_same_kind(one: StoredModel, other: StoredModel) -> bool:
    """Whether two models differ only in their values, or by --from, so that a delta can lead from one to the other."""

    def kind(stored: StoredModel) -> tuple[str, str, dict[str, Any]]:
        shapes = {name: each.shape for name, each in stored.tensors.items() if not name.startswith(ATTACHED)}
        widths = {name: stored.tables[name].dim for name in one.tables.keys() & other.tables.keys()}
        features = job_type(stored.settings.job).defining_features(stored.features)
        return stored.settings.job, json.dumps(features, sort_keys=True), {"shapes": shapes, "widths": widths}

    job = job_type(one.settings.job)
    has_changed = one.settings.job == other.settings.job and ("lineage" in one.features or "lineage" in other.features)
    return kind(one) == kind(other) or (has_changed and job.lineage(one.features) == job.lineage(other.features))


def _named_as_base(path: Path) -> list[Export]:
    found = [Export.open(path)] if (path / MANIFEST).exists() else list(exports_in(path))
    if not found:
        raise InputError(f"--base {path} is neither an export nor a folder of exports. Check the path.")
    return found


@contextmanager
def _undamaged() -> Iterator[None]:
    try:
        yield
    except saved.CheckpointDamaged as error:
        raise InputError(f"The export is damaged: {error.file} {error.problem}. Copy or export it again.") from None
