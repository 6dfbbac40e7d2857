"""Stored state: a folder of safetensors parts and a manifest, which appears whole or not at all."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from paceline import __version__
from paceline.arrays import Array
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.errors import InputError
from paceline.ps.layout import CONSTANT, Part
from paceline.storage import check_format, json_checksum, replacing, sync_folder, write_json

FORMAT = 1
MANIFEST = "manifest.json"
DRAFT_PREFIX = ".saving-"


class CheckpointDamaged(InputError):
    def __init__(self, file: Path, problem: str) -> None:
        self.file, self.problem = file, problem
        self.fault, remedy = f"The checkpoint is damaged: {file} {problem}.", "Restore the file from a copy"
        if file.parent.parent.name == "checkpoints":
            remedy += f", or move {file.parent.name} out of the run, so that an earlier checkpoint is used"
        super().__init__(f"{self.fault} {remedy}.")


class WrittenPart(NamedTuple):
    """All that the writer of a manifest needs to know about a part, so that it need not see the arrays."""

    name: str
    sha256: str
    size: int
    is_finite: bool
    nonzero_weights: int  # in its tables
    shard: str | None  # whose ids it holds, if it holds nothing but tables


def write(draft: Path, parts: Iterable[Part], describe: Callable[[], dict[str, Any]]) -> None:
    """Fill a folder for the caller to rename. `describe` is called once the parts are written."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    checksums = dict(_write_part(draft, number, part) for number, part in enumerate(parts))
    complete(draft, describe(), checksums)


def write_part(draft: Path, number: int, part: Part, shard: str = "0/1") -> WrittenPart:
    name, checksum = _write_part(draft, number, part)
    # A mask may hold infinities.
    learned = [each for key, each in part.arrays().items() if not key.startswith(f"whole/{CONSTANT}/")]
    return WrittenPart(
        name,
        checksum,
        (draft / name).stat().st_size,
        all(np.isfinite(each).all() for each in learned if each.dtype.kind == "f"),
        sum(int(np.count_nonzero(rows[:, 0] != 0)) for _, rows in part.tables.values()),
        None if part.dense or part.whole else shard,
    )


def complete(draft: Path, described: dict[str, Any], checksums: dict[str, str]) -> None:
    """Add the manifest to a folder whose parts are written."""
    manifest = {"format": FORMAT, "paceline": __version__, "logical_shards": LOGICAL_SHARDS}
    write_manifest(draft / MANIFEST, manifest | described | {"parts": checksums})


def write_manifest(file: Path, manifest: dict[str, Any]) -> None:
    write_json(file, manifest | {"sha256": json_checksum(manifest)})
    sync_folder(file.parent)


def read_manifest(folder: Path, name: str = MANIFEST, known_format: int = FORMAT) -> dict[str, Any]:
    file = folder / name
    try:
        manifest = json.loads(_read(file))
    except InputError:
        raise
    except (ValueError, RecursionError):
        manifest = None
    if not isinstance(manifest, dict):
        raise CheckpointDamaged(file, "is not a manifest")
    check_format(file, manifest.get("format"), known_format)
    if manifest.pop("sha256", None) != json_checksum(manifest):
        raise CheckpointDamaged(file, "does not match its checksum")
    return manifest


def read_parts(folder: Path, checksums: dict[str, str]) -> Iterator[Part]:
    return map(Part.from_arrays, read_arrays(folder, checksums))


def read_part(folder: Path, name: str, checksum: str) -> Part:
    return next(read_parts(folder, {name: checksum}))


def read_outline(file: Path) -> tuple[Part, bool] | None:
    """Return a part's dense and whole tensors as zeros that take no memory, and whether it holds a table's ids.

    Only the header is read, and nothing is verified. None says that the header cannot be read.
    """
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            keys = stored.keys()
            shapes = {key: stored.get_slice(key).get_shape() for key in keys if key.startswith(("dense/", "whole/"))}
        tensors = Part.from_arrays({key: np.broadcast_to(np.float32(0), shape) for key, shape in shapes.items()})
    except (OSError, ValueError, safetensors.SafetensorError):
        return None
    return (tensors, len(keys) > len(shapes)) if all(each.ndim == 2 for each in tensors.dense.values()) else None


def read_arrays(folder: Path, checksums: dict[str, str]) -> Iterator[dict[str, Array]]:
    """Yield a file's arrays at a time, each file checked before it is used."""
    for name, checksum in checksums.items():
        content = _read(folder / name)
        if hashlib.sha256(content).hexdigest() != checksum:
            raise CheckpointDamaged(folder / name, "does not match its checksum")
        yield safetensors.numpy.load(content)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise CheckpointDamaged(file, f"cannot be read ({error.strerror})") from None


def _write_part(folder: Path, number: int, part: Part) -> tuple[str, str]:
    content, name = safetensors.numpy.save(part.arrays()), f"part-{number:05d}.safetensors"
    with replacing(folder / name) as file:
        file.write(content)
    return name, hashlib.sha256(content).hexdigest()
