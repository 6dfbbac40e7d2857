"""Runs and exports in buckets. Each has a local folder that mirrors it, so that all other code sees only files.

Manifests are copied at once, and parts only when they are read. A bucket cannot rename a finished folder into place.
So a manifest is uploaded after its parts and deleted before them, and parts without one are ignored.
"""

import json
import os
import re
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from paceline import object_storage
from paceline.errors import MIRROR_FOLDER, InputError, PacelineError, with_urls
from paceline.object_storage import NoSuchObject, StoredObject
from paceline.storage import Location, write_json
from paceline.temporary import scratch_folder

UPLOADED = ".uploaded"  # In a mirror: the size and time of each file, as the bucket has it.

_CHECKPOINT, _EXPORT, _CONFIG, _SUMMARY = "manifest.json", "export.json", "config.toml", "summary.json"
_MANIFESTS = (_CHECKPOINT, _EXPORT)
_OF_A_MODEL = (*_MANIFESTS, _CONFIG, _SUMMARY)
_PART, _OWNER = ".safetensors", ".owner"
_OWN_PART = re.compile(r"(part-[0-9]+|weights-[0-9]+-[0-9a-f]+)\.safetensors")
_TRANSFERS = 4
_LOG_SECONDS = 30.0  # Logs only grow, and each upload sends all of one.


class Mirrors:
    """Gives each place in a bucket a local folder. A local path stands for itself."""

    def __init__(self, held: ExitStack) -> None:
        self._held = held
        self._root: Path | None = None
        self._seen: dict[Path, object] = {}

    def empty(self, location: Location) -> Path:
        """Return the folder, with nothing copied into it."""
        if isinstance(location, Path):
            return location
        self._root = self._root or self._held.enter_context(scratch_folder()) / MIRROR_FOLDER
        return self._root / location.replace("://", "/", 1)

    def of_model(self, location: Location) -> Path:
        """Return a run, an export or a folder of exports, to be read. A later call brings it up to date."""
        folder = self.empty(location)
        if isinstance(location, str):
            self._pull(folder, object_storage.listing(location), _OF_A_MODEL)
            if (folder / _EXPORT).exists() and json.loads((folder / _EXPORT).read_bytes()).get("base"):
                self._pull_exports_beside(folder)
        return folder

    def of_run(self, location: Location) -> Path:
        """Return a run with its logs, to be gone on with or reported on. It may be empty."""
        return self._to_write(location, _CONFIG)

    def of_export(self, location: Location) -> Path:
        """Return the folder that an export is to be written to."""
        folder = self._to_write(location, _EXPORT)
        if isinstance(location, str):
            self._pull_exports_beside(folder)
        return folder

    def of_exports(self, location: Location) -> Path:
        """Return a folder that exports are to be added to."""
        folder = self.empty(location)
        if isinstance(location, str):
            objects = object_storage.listing(location)
            self._pull(folder, objects, [_EXPORT])
            exports = {_local(folder, each).parent for each in objects if each.url.endswith(f"/{_EXPORT}")}
            _note_uploaded(folder, [each for each in objects if _local(folder, each).parent in exports])
        return folder

    def _to_write(self, location: Location, mark: str) -> Path:
        folder = self.empty(location)
        if isinstance(location, str):
            objects = [each for each in object_storage.listing(location) if not each.url.endswith(f"/{_OWNER}")]
            is_ours = f"{location}/{mark}" in (each.url for each in objects)
            # An export that was cut short has only parts.
            if not is_ours and any(mark == _CONFIG or "/weights-" not in each.url for each in objects):
                raise InputError(
                    f"{location} is not empty, and is no {'run' if mark == _CONFIG else 'export'}. Name a new folder."
                )
            self._pull(folder, objects, None)
            _note_uploaded(folder, objects)
        return folder

    def _pull(self, folder: Path, objects: list[StoredObject], names: Collection[str] | None) -> None:
        """Copy the objects of these names, or all but parts. Drop the local copies of what has left the bucket."""
        beside = defaultdict[Path, list[StoredObject]](list)
        for each in objects:
            beside[_local(folder, each).parent].append(each)
        wanted = {_local(folder, each): each for each in objects}
        for file in [
            each for each in folder.rglob("*") if each.is_file() and each not in wanted and each.name[0] != "."
        ]:
            shutil.rmtree(file.parent, ignore_errors=True) if file.name in _MANIFESTS else file.unlink(missing_ok=True)
        wanted = {
            file: each for file, each in wanted.items() if (file.name in names if names else file.suffix != _PART)
        }
        # An object's time is coarse, so a manifest also counts as changed when its parts have.
        changed = [file for file in wanted if self._seen.get(file) != beside[file.parent] or not file.exists()]
        with ThreadPoolExecutor(_TRANSFERS, "download") as pool:
            list(pool.map(lambda file: _download(file, wanted[file].modified_ns), changed))
        self._seen = {file: seen for file, seen in self._seen.items() if file.exists()}
        self._seen |= {file: beside[file.parent] for file in changed}

    def _pull_exports_beside(self, folder: Path) -> None:
        for url in object_storage.subfolders(parent) if (parent := url_of(folder.parent)) else ():
            if (other := self.empty(url)) != folder:
                _download(other / _EXPORT, 0)


@contextmanager
def mirrored() -> Iterator[Mirrors]:
    """The folders are removed at the end. Files that are mapped by then stay readable."""
    with ExitStack() as held:
        try:
            yield Mirrors(held)
        except PacelineError as error:
            error.args = tuple(with_urls(each) if isinstance(each, str) else each for each in error.args)
            raise


def url_of(path: PurePath) -> str | None:
    """Return what a local path mirrors, if anything."""
    _, _, rest = str(path).partition(f"/{MIRROR_FOLDER}/")
    scheme, _, key = rest.partition("/")
    return f"{scheme}://{key}" if key and scheme in object_storage.SCHEMES else None


def fetch(folder: Path, names: Collection[str]) -> Iterator[float]:
    """Download those of a mirror's parts that are not here yet, and yield the share that is done.

    One that the bucket lacks stays missing, for its reader to report as damage.
    """
    if url_of(folder) and (
        lacking := [folder / name for name in names if "/" not in name and not (folder / name).exists()]
    ):
        with ThreadPoolExecutor(_TRANSFERS, "download") as pool:
            for done, _ in enumerate(pool.map(lambda file: _download(file, 0), lacking), 1):
                yield done / len(lacking)


def claim(run: Path) -> None:
    """Make this job the run's only writer. A bucket has no locks, so an earlier job finds out when it next saves."""
    if url := url_of(run):
        object_storage.upload(_owner(run), f"{url}/{_OWNER}")
        (run / _OWNER).touch()
        push(run)


def is_claimed(run: Path) -> bool:
    return url_of(run) is not None and (run / _OWNER).exists()


def push(folder: Path, with_logs: bool = True) -> None:
    """Bring the bucket up to date with a mirror. Without `with_logs`, logs go only if they have not for a while."""
    if (url := url_of(folder)) is None:
        return
    if is_claimed(folder) and not _is_owner(folder, url):
        raise PacelineError(
            f"Another job has taken {url} over, or has removed it, so this one stops and writes no more."
        )
    uploaded: dict[str, str] = json.loads((folder / UPLOADED).read_bytes()) if (folder / UPLOADED).exists() else {}
    here = _stamps(folder)
    changed = [name for name in here if here[name] != uploaded.get(name)]
    if with_logs or time.time() - (folder / _OWNER).stat().st_mtime >= _LOG_SECONDS:
        with suppress(OSError):
            os.utime(folder / _OWNER)
    else:
        changed = [name for name in changed if not name.endswith((".log", ".jsonl"))]
    for name in (name for name in changed if name.endswith(f"/{_CHECKPOINT}") and name in uploaded):
        object_storage.delete(f"{url}/{name}")  # A step is saved again, and its parts have the same names.
    is_export = not is_claimed(folder) and any(
        name in here for name in _MANIFESTS
    )  # All else goes before its manifest.
    parts = [name for name in changed if name.endswith(_PART) or (is_export and not name.endswith(_MANIFESTS))]
    with ThreadPoolExecutor(_TRANSFERS, "upload") as pool:
        list(pool.map(lambda name: object_storage.upload(folder / name, f"{url}/{name}"), parts))
    for name in sorted({*changed} - {*parts}, key=lambda name: (name == _SUMMARY, not name.endswith(_MANIFESTS), name)):
        with suppress(FileNotFoundError):
            object_storage.upload(folder / name, f"{url}/{name}")
    gone = [name for name in uploaded if name not in here and not _is_listed(folder / name)]
    for name in sorted(gone, key=lambda name: not name.endswith(_MANIFESTS)):
        object_storage.delete(f"{url}/{name}")
    for emptied in {PurePath(name).parent for name in gone if not (folder / name).parent.exists()}:
        object_storage.delete(f"{url}/{emptied}")
    kept = {name: stamp for name, stamp in uploaded.items() if name not in gone}
    write_json(folder / UPLOADED, kept | {name: here[name] for name in changed})
    for earlier in sorted(folder.glob("checkpoints/step-*"))[:-1]:  # These can be fetched again.
        for part in earlier.glob(f"*{_PART}"):
            part.unlink()


def _local(folder: Path, stored: StoredObject) -> Path:
    relative = PurePath(stored.url.removeprefix(f"{url_of(folder)}/"))
    if ".." in relative.parts or relative.is_absolute():
        raise InputError(f"{stored.url} has a name that no file can have. Remove it.")
    return folder / relative


def _download(file: Path, modified_ns: int) -> None:
    with suppress(NoSuchObject):
        object_storage.download(url_of(file) or "", file)
        os.utime(file, ns=(modified_ns, modified_ns))


def _stamps(folder: Path) -> dict[str, str]:
    """Hidden files are drafts, or the job's own."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        for file in (Path(parent, name) for name in names if name[0] != "."):
            with suppress(FileNotFoundError):
                found[str(file.relative_to(folder))] = f"{(status := file.stat()).st_size} {status.st_mtime_ns}"
    return found


def _note_uploaded(folder: Path, objects: list[StoredObject]) -> None:
    """A part gets the time 0 when it is fetched, so that it does not count as changed.

    `push` deletes what is noted here and missing locally, so a user's hidden files and own tensors are left out.
    """
    if objects := [each for each in objects if _is_mirrored(_local(folder, each).relative_to(folder))]:
        stamps = {
            _local(folder, each): f"{each.size} {each.modified_ns * (not each.url.endswith(_PART))}" for each in objects
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / UPLOADED, {str(file.relative_to(folder)): stamp for file, stamp in stamps.items()})


def _is_mirrored(name: PurePath) -> bool:
    is_hidden = any(each[0] == "." for each in name.parts)
    return not is_hidden and (name.suffix != _PART or bool(_OWN_PART.fullmatch(name.name)))


def _is_listed(part: Path) -> bool:
    """Whether a manifest beside it names a part, which then is only not fetched."""
    for manifest in (part.with_name(name) for name in _MANIFESTS if part.suffix == _PART):
        with suppress(FileNotFoundError):
            return f'"{part.name}"'.encode() in manifest.read_bytes()
    return False


def _owner(run: Path) -> bytes:
    return f"{socket.gethostname()} {str(run).partition(MIRROR_FOLDER)[0]}\n".encode()


def _is_owner(run: Path, url: str) -> bool:
    with suppress(NoSuchObject):
        return object_storage.read(f"{url}/{_OWNER}") == _owner(run)
    return False
