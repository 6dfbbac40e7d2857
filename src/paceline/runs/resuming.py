"""What --resume and --from take over from an earlier run, and what they refuse to change."""

from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline.config.catalogue import as_typed
from paceline.config.options import Scope, attribute, declared_name
from paceline.config.schema import Settings
from paceline.config.sources import Given, read_config, read_values
from paceline.errors import InputError
from paceline.jobs import job_type
from paceline.mirrors import Mirrors
from paceline.ps.saved import CheckpointDamaged
from paceline.serving import exports
from paceline.storage import location, refuse_newer
from paceline.trainer import checkpoints
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.folder import FORMAT, RunFolder
from paceline.trainer.items import UNCHECKED_DATA, IndexedDataset
from paceline.trainer.job_type import StepJob, step_job
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup


def resumed(given: Given, folder: RunFolder, notify: Callable[[str], None]) -> tuple[Given, Checkpoint | None]:
    """Return the settings to go on with, and the last checkpoint. With none, the run starts over."""
    stored = read_config(folder.config)  # It must be a run's own, and no newer, since it is written again.
    refuse_newer(folder.summary, FORMAT)
    # On a cluster, the servers verify the parts as they load them, and the trainer skips a damaged checkpoint.
    on_cluster = (given.get("workers") or given.get("servers")) and isinstance(job_type(stored["job"]), StepJob)
    if (last := (checkpoints.last_unverified if on_cluster else checkpoints.last_whole)(folder.path, notify)) is None:
        return given, None
    # The kernel decides the rounding, so under --exact it is part of the run.
    pinned = {"kernel"} if last.settings.exact and given.get("kernel") != "auto" else set()
    fixed = _names(last.settings, Scope.MODEL, Scope.RUN) | pinned
    _refuse_changes(given, last.settings, fixed, "--resume", "start a new run")
    carried = fixed | (free := _names(last.settings, Scope.FREE)) | ({"kernel"} if last.settings.exact else set())
    kept = _stored(last.settings, carried)
    return kept | {name: value for name, value in given.items() if name not in kept or name in free}, last


def continued(given: Given, mirrors: Mirrors) -> tuple[Given, Checkpoint]:
    """Return the settings of a run that starts from another's final model, and that model."""
    if ((run := mirrors.of_model(location(given["from"]))) / exports.MANIFEST).exists():
        raise InputError(f"--from {given['from']} is an export, which has no optimiser state. Name its run.")
    origin = checkpoints.pick(run)
    fixed = _names(origin.settings, Scope.MODEL)
    inherited = {name for name, info in origin.settings.declared().items() if info.inherited}
    stored, job = _stored(origin.settings, fixed | inherited), job_type(origin.settings.job)
    is_same_job = isinstance(job, StepJob) and given.get("job", origin.settings.job) == origin.settings.job
    changed = step_job(origin.settings).continued(stored, given, origin.features) if is_same_job else {}
    _refuse_changes(given, origin.settings, fixed - changed.keys(), "--from", "train from scratch")
    return {name: value for name, value in (stored | given | changed).items() if value not in (None, ())}, origin


def check_same_rows(datasets: Mapping[str, RowDataset | IndexedDataset], last: Checkpoint, folder: Path) -> None:
    for split, rows in (("train", "training"), ("valid", "validation")):
        data, stored = datasets.get(split), last.fingerprints.get(split)
        is_own = job_type(last.settings.job).runs_user_code
        if is_own and isinstance(data, IndexedDataset) and stored and data.matches(stored):
            continue
        if (data and data.fingerprint) != stored:
            names = [file.name for file in data.records.files] if isinstance(data, RowDataset) else []
            where = f" in {', '.join(names[:3])}{' and others' * (len(names) > 3)}" if names else ""
            raise InputError(
                f"The data has changed: the {rows} rows are not those that {folder} was started with, so --resume "
                f"cannot find its place{where}. Give the same rows, or go on with new ones in a new run: "
                f"--from {folder}." + f" {UNCHECKED_DATA}" * is_own
            )


def check_resumable(setup: Setup, last: Checkpoint) -> None:
    if setup.last_step() < last.progress.step:
        raise InputError(
            f"{setup.folder} is already at step {last.progress.step}, past the {setup.last_step()} asked for. "
            "Raise --steps or --epochs."
        )


def finished_summary(setup: Setup, last: Checkpoint) -> dict[str, Any] | None:
    """Return the run's summary if this command asks for no more steps than it took, and no other test rows."""
    if setup.stream and setup.settings.steps is None:  # More rows may always come.
        return None
    summary, progress = RunFolder(setup.folder).read_summary(), last.progress
    is_over = progress.step == setup.last_step() or progress.is_out_of_patience(setup.settings.patience)
    is_current = summary and summary.get("steps") == progress.step
    is_current = is_current and setup.settings.stored().get("test") == last.settings.stored().get("test")
    if not (is_over and is_current):
        return None
    try:
        deque(checkpoints.pick(Path(setup.folder)).parts(), 0)
    except CheckpointDamaged:  # It must not pass for a result. Resuming mends it, or names the damage.
        return None
    return summary


def _names(settings: Settings, *scopes: Scope) -> set[str]:
    return {name for name, info in settings.declared().items() if info.scope in scopes}


def _stored(settings: Settings, names: set[str]) -> Given:
    return read_values({name: value for name, value in settings.stored().items() if name in names})


def _typed(value: object) -> str:
    if value in (None, ()):
        return "nothing"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _refuse_changes(given: Given, earlier: Settings, fixed: set[str], option: str, remedy: str) -> None:
    for name in sorted(name for name in given if declared_name(name) in fixed):
        was = getattr(earlier, attribute(declared_name(name)))
        if entry := name.partition(".")[2]:  # It is text if it came from a command.
            was = (was or {}).get(entry)
            was = given[name] if _typed(was) == _typed(given[name]) else was
        if given[name] != was:
            raise InputError(
                f"{option} cannot change {as_typed(name)} from {_typed(was)} to {_typed(given[name])}. "
                f"Leave it as it was, or {remedy}."
            )
