"""Writing an export. It appears, or takes an earlier one's place, whole or not at all."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from paceline import __version__, mirrors
from paceline.config import kinds
from paceline.config.options import Scope
from paceline.config.schema import Settings
from paceline.errors import InputError
from paceline.jobs import job_type
from paceline.ps import saved
from paceline.serving import exports, tensor_files
from paceline.serving.deltas import Changes
from paceline.serving.exports import MANIFEST, Export
from paceline.serving.sorted_table import row_bytes
from paceline.serving.stored import StoredModel
from paceline.storage import refuse_newer, replacing, sync_folder
from paceline.temporary import DRAFT_SUFFIX, draft_folder, locked

_PART_BYTES = 64 << 20
_PARTS = "weights-*.safetensors"
_OF_STARTING = ("add", "pretrained")  # These settings name paths, or need one.
FOR_OTHER_TOOLS = ("model.onnx", "inputs.json", "item_vectors.npy", "items.csv")


def export(
    stored: StoredModel, out: Path, since: Path | None = None, bases: Sequence[Path] = (), onnx: bool = False
) -> dict[str, Any]:
    """Write a model, or with `since` what has changed from that export. Return a summary."""
    return export_after(stored, out, None if since is None else partial(_earlier, since, bases, out, stored), onnx)


def export_after(
    stored: StoredModel, out: Path, since: Callable[[], tuple[StoredModel, Export]] | None, onnx: bool = False
) -> dict[str, Any]:
    """`since` gives an earlier model and its export."""
    stored.check()
    changes, base, model = Changes(stored.tensors, stored.tables), None, stored.digest()
    _check_out(out, model, is_delta=since is not None)
    sources = [stored]
    if since is not None:
        earlier, named = since()
        changes, base = Changes.between(earlier, stored), {"name": named.path.resolve().name, "model": named.model}
        sources.append(earlier)
    about = {"job": stored.settings.job, "step": stored.step, "model": model, "base": base}
    manifest = {"format": exports.FORMAT, "paceline": __version__, **about}
    manifest |= {"settings": _portable(stored.settings), "features": stored.features}
    manifest |= {"tensors": sorted(stored.tensors)} if since else {}
    others = () if since else job_type(stored.settings.job).export_files(stored, onnx)
    size = _write(out, changes, manifest, sources, others)
    return about | {
        "rows": sum(map(len, changes.tables.values())),
        "evicted_rows": sum(map(len, changes.evicted.values())),
        "bytes": size,
    }


def _check_out(out: Path, model: str, is_delta: bool) -> None:
    if not out.exists():
        return
    ours = (MANIFEST, _PARTS, *FOR_OTHER_TOOLS, f".*{DRAFT_SUFFIX}", mirrors.UPLOADED)
    if not out.is_dir() or not all(any(map(each.match, ours)) for each in out.iterdir()):
        raise InputError(f"{out} exists, and is not an export. Name a new folder, or an export to replace.")
    refuse_newer(out / MANIFEST, exports.FORMAT)
    beside = list(exports.exports_in(out.resolve().parent))
    for replaced in (each.model for each in beside if each.path == out.resolve() and (is_delta or each.model != model)):
        for delta in (each for each in beside if each.base == replaced and each.path != out.resolve()):
            raise InputError(f"The delta {delta.path} needs {out} as it is. Name a new folder.")


def _earlier(since: Path, bases: Sequence[Path], out: Path, later: StoredModel) -> tuple[StoredModel, Export]:
    if (last := exports.newest(since)) is None:
        raise InputError(f"--since {since} is not an export. Name one, or leave it out for a full export.")
    chain = exports.chain(last, bases)
    if out.resolve() in (each.path.resolve() for each in chain):
        raise InputError(f"The delta would replace its own base, {out}. Name a new folder.")
    if not exports.is_same_kind(earlier := exports.assembled(chain), later):
        raise InputError(
            f"--since {since} is a model with other features or shapes. A delta follows an earlier state of the same "
            "run, or of one that it went on --from. Leave --since out for a full export."
        )
    return earlier, last


def _portable(settings: Settings) -> dict[str, Any]:
    """Leave out whatever tells of the machines that trained it: their paths, addresses and count."""
    declared = settings.declared()
    kept = {
        name: value
        for name, value in settings.stored().items()
        if declared[name].scope != Scope.LAUNCH and declared[name].kind not in (kinds.path, kinds.location, kinds.paths)
    }
    kept = {name: value for name, value in kept.items() if name not in _OF_STARTING}
    return kept | ({"model": Path(kept["model"]).name} if "model" in kept else {})


def _write(
    out: Path,
    changes: Changes,
    manifest: dict[str, Any],
    sources: Sequence[StoredModel],
    others: Iterable[tuple[str, Iterable[bytes]]],
) -> int:
    """Return the bytes written. `others` are the files for other tools."""
    out = out.resolve()
    replaces = out.exists()
    with ExitStack() as held:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            (draft := held.enter_context(draft_folder(out if replaces else out.parent, out.name)) / "new").mkdir()
        except OSError as error:
            raise InputError(f"Cannot create {out}: {error.strerror}. Name another folder.") from None
        parts = dict(_write_part(draft, number, content) for number, content in enumerate(_parts(changes)))
        names = []
        for name, content in others:
            with replacing(draft / name) as file:
                file.writelines(content)
            names.append(name)
        for source in sources:
            source.check()
        created = datetime.now(UTC).isoformat(timespec="microseconds")
        saved.write_manifest(draft / MANIFEST, manifest | {"created": created, "parts": parts})
        size = sum(file.stat().st_size for file in draft.iterdir())
        if not replaces and _renamed(draft, out):
            return size
        with locked(out):
            _check_out(out, manifest["model"], manifest["base"] is not None)  # Another export may have come first.
            # Parts are named by their content, so the old ones stay whole until the manifest has changed.
            for name in (*parts, *names, MANIFEST):
                (draft / name).replace(out / name)
            for stale in [each for each in out.glob(_PARTS) if each.name not in parts]:
                stale.unlink()
            for name in {*FOR_OTHER_TOOLS} - {*names}:
                (out / name).unlink(missing_ok=True)
            sync_folder(out)
        return size


def _renamed(draft: Path, out: Path) -> bool:
    try:
        draft.rename(out)
    except OSError:
        if out.exists():
            return False
        raise
    sync_folder(out.parent)
    return True


def _parts(changes: Changes) -> Iterator[list[memoryview]]:
    """Yield each file's content. That of a table is views of the mapped rows."""
    if changes.tensors:
        yield [memoryview(safetensors.numpy.save({f"tensors/{name}": each for name, each in changes.tensors.items()}))]
    for name, table in changes.tables.items():
        size = max(1, _PART_BYTES // row_bytes(table.dim))
        for first in range(0, len(table), size):
            ids, values = zip(*table.cut(first, first + size), strict=True)
            yield tensor_files.buffers({f"ids/{name}": ids, f"rows/{name}": values})
    for name, table in changes.evicted.items():
        if len(table):
            yield tensor_files.buffers({f"evicted/{name}": [each.ids for each in table.pieces]})


def _write_part(folder: Path, number: int, content: list[memoryview]) -> tuple[str, str]:
    hashed = hashlib.sha256()
    for buffer in content:
        hashed.update(buffer)
    checksum = hashed.hexdigest()
    with replacing(folder / (name := _PARTS.replace("*", f"{number:05d}-{checksum[:12]}"))) as file:
        file.writelines(content)
    return name, checksum
