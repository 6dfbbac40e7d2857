"""A run's checkpoints: saving one, pruning them, and picking one."""

import os
import re
import secrets
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from paceline import mirrors
from paceline.arrays import Array
from paceline.config.schema import Settings
from paceline.config.sources import build_stored
from paceline.errors import InputError, PacelineError
from paceline.ps.layout import ATTACHED, CONSTANT, Part, attached_among
from paceline.ps.saved import (
    DRAFT_PREFIX,
    MANIFEST,
    CheckpointDamaged,
    WrittenPart,
    complete,
    read_manifest,
    read_part,
    read_parts,
    write_part,
)
from paceline.storage import sync_folder
from paceline.trainer.folder import RunFolder
from paceline.trainer.health import diverged
from paceline.trainer.progress import Progress, TrainingStats
from paceline.trainer.setup import Setup

_CHOICES = "epoch:N, step:N, best or last"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Settings
    features: dict[str, Any]
    fingerprints: dict[str, str]
    progress: Progress
    checksums: dict[str, str]
    table_shards: dict[str, str] = field(default_factory=dict)  # whose ids each table part holds, where it is known

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        if "tables" in (manifest := read_manifest(path)):
            raise InputError(f"{path} holds a library client's tables, not a run. Open it with Client.load.")
        return cls(
            path,
            build_stored(manifest["settings"], f"{path / MANIFEST}: "),
            manifest["features"],
            manifest["fingerprints"],
            Progress(**manifest["progress"], fit=TrainingStats(**manifest.get("fit", {}))),
            manifest["parts"],
            manifest.get("table_portions", {}),
        )

    def parts(self) -> Iterator[Part]:
        deque(self.fetch(), 0)
        return read_parts(self.path, self.checksums)

    def attachments(self) -> dict[str, Array]:
        """Return its run's `Setup.attachments`, which are the last part."""
        file = max(self.checksums, key=lambda name: (len(name), name))
        deque(mirrors.fetch(self.path, {file: self.checksums[file]}), 0)
        whole = read_part(self.path, file, self.checksums[file]).whole
        return attached_among({name: each for (name, _), each in whole.items()})

    def fetch(self) -> Iterator[float]:
        """Download its parts, if it lies in a bucket, and yield the share that is done."""
        return mirrors.fetch(self.path, self.checksums)


def save(setup: Setup, progress: Progress, parts: Iterable[Part]) -> Path:
    return commit(setup, progress, lambda draft: (write_part(draft, *each) for each in enumerate(parts)))


def commit(setup: Setup, progress: Progress, write: Callable[[Path], Iterable[WrittenPart]]) -> Path:
    """Make a checkpoint of the parts that `write` puts, or has others put, in a new draft."""
    run = Path(setup.folder)
    # Built outside checkpoints/, which therefore holds complete checkpoints only. Its name is never used again,
    # so a server that is still busy with an earlier draft cannot write to this one.
    draft, final = run / f"{DRAFT_PREFIX}{secrets.token_hex(8)}", run / "checkpoints" / f"step-{progress.step:09d}"
    described = {"settings": setup.settings.stored(), "features": setup.features, "fingerprints": setup.fingerprints()}
    try:
        for abandoned in list(run.glob(".saving*")):
            _discard(abandoned)
        draft.mkdir()
        parts = sorted(_finite(write(draft), progress.step), key=lambda part: (len(part.name), part.name))
        if attached := {(ATTACHED + name, CONSTANT): each for name, each in setup.attachments.items()}:
            parts.append(write_part(draft, len(parts), Part({}, {}, attached)))
        shards = {part.name: part.shard for part in parts if part.shard}
        counts = asdict(progress)  # The training statistics get a key of their own, which the first release ignores.
        for later in ("stream", "bookmark", "skipped_steps"):
            if counts[later] is None:
                del counts[later]
        described |= {"fit": counts.pop("fit"), "progress": counts, "table_portions": shards}
        complete(draft, described, {part.name: part.sha256 for part in parts})
        draft.rename(final)
        sync_folder(final.parent)
    except PacelineError:
        raise  # A silent server is a TimeoutError, and so an OSError too.
    except OSError as error:
        raise PacelineError(
            f"Cannot write the checkpoint {final}: {error.strerror}. "
            "Earlier checkpoints are whole: make room, then add --resume."
        ) from None
    finally:
        _discard(draft)
    return final


def _discard(draft: Path) -> None:
    with suppress(OSError):  # Moved first, so that no server adds a file while it is emptied.
        draft = draft.rename(draft.with_suffix(".discarded"))
    shutil.rmtree(draft, ignore_errors=True)


def prune(setup: Setup, progress: Progress, per_epoch: int | None) -> list[int]:
    """Remove the checkpoints that the settings do not keep, and return their steps. The last and the best stay."""
    run, settings = Path(setup.folder), setup.settings
    paths = saved(run)
    ends, others = (
        [step for step in paths if bool(per_epoch and step % per_epoch == 0) == is_end] for is_end in (True, False)
    )
    old = others[: -settings.keep_checkpoints] + ends[: -settings.keep_epochs if settings.keep_epochs else 0]
    old = sorted(set(old) - {progress.step, progress.best_step(), replace(progress, valid=None).best_step()})
    for step in old:
        shutil.rmtree(run / ".pruning", ignore_errors=True)
        paths[step].rename(run / ".pruning")  # Moved first, so that none is half there.
        shutil.rmtree(run / ".pruning", ignore_errors=True)
    return old


def last_unverified(run: Path, notify: Callable[[str], None]) -> Checkpoint | None:
    """Return the last checkpoint without reading its parts. `last_whole` verifies them as they are loaded."""
    with suppress(CheckpointDamaged):
        return Checkpoint.open(paths[max(paths)]) if (paths := saved(run)) else None
    return last_whole(run, notify)


def last_whole(
    run: Path, notify: Callable[[str], None], read: Callable[[Checkpoint], object] = lambda each: deque(each.parts(), 0)
) -> Checkpoint | None:
    """Return the last checkpoint that `read` finds undamaged, and move later ones aside. Raise if none is."""
    faults: dict[Path, CheckpointDamaged] = {}
    for path in reversed(saved(run).values()):
        try:
            read(checkpoint := Checkpoint.open(path))
        except CheckpointDamaged as error:
            faults[path] = error
            continue
        for damaged, fault in faults.items():
            (run / "damaged").mkdir(exist_ok=True)
            aside = damaged.rename(tempfile.mkdtemp(prefix=f"{damaged.name}-", dir=run / "damaged"))
            RunFolder(run).record_event("damage", message=fault.fault, path=str(aside.relative_to(run)))
            notify(f"Warning: {fault.fault} It is now {aside}, and {path.name} is used.")
        return checkpoint
    if faults:
        raise next(iter(faults.values()))
    return None


def saved(run: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, in order."""
    names = os.listdir(run / "checkpoints") if (run / "checkpoints").is_dir() else []
    steps = {int(match[1]): name for name in names if (match := re.fullmatch(r"step-([0-9]+)", name))}
    return {step: run / "checkpoints" / steps[step] for step in sorted(steps)}


def pick(run: Path, choice: str | None = None) -> Checkpoint:
    """Open a run's checkpoint. With no choice, its final model: the best on validation, else the last."""
    if choice is None and (run / MANIFEST).exists():
        return Checkpoint.open(run)
    if not (paths := saved(run)):
        problem = "has no checkpoint" if run.exists() else "does not exist"
        raise InputError(f"{run} {problem}. Name the --out folder of a run that has saved a model.")
    match = re.fullmatch(r"best|last|(epoch|step):([0-9]{1,18})", "last" if choice is None else choice)
    if match is None:
        raise InputError(f"--checkpoint is {choice!r}, but must be {_CHOICES}.")
    if match[1] == "step":
        return _at_step(run, paths, int(match[2]))
    if match[1] == "epoch":
        return _at_epoch(run, paths, int(match[2]))
    last = Checkpoint.open(paths[max(paths)])
    best = None if choice == "last" else last.progress.best_step()
    if choice == "best" and best is None:
        raise InputError(f"{run} has no best checkpoint, as it was never validated. Use --checkpoint last.")
    return last if best is None else _at_step(run, paths, best)


def _at_step(run: Path, paths: dict[int, Path], step: int) -> Checkpoint:
    if step not in paths:
        steps = ", ".join(map(str, list(paths)[-20:]))
        raise InputError(f"{run} has no checkpoint at step {step}. Its latest are at steps {steps}.")
    return Checkpoint.open(paths[step])


def _at_epoch(run: Path, paths: dict[int, Path], epoch: int) -> Checkpoint:
    # From the end, and past damage, since an earlier epoch is the remedy for a damaged later one.
    for path in reversed(paths.values()):
        try:
            epochs = Checkpoint.open(path).progress.epochs
        except InputError:
            if path == paths[min(paths)]:
                raise
            continue
        ends = {each["epoch"]: each["step"] for each in epochs if each["complete"]}
        if epoch in ends:
            return _at_step(run, paths, ends[epoch])
        break
    raise InputError(f"{run} has no whole checkpoint for epoch {epoch}. Epochs count from 1, up to {len(ends)}.")


def _finite(parts: Iterable[WrittenPart], step: int) -> Iterator[WrittenPart]:
    for part in parts:
        if not part.is_finite:
            raise diverged(step)
        yield part
