"""Downloading, verifying and unpacking a public data set. Nothing is unpacked before its checksum is verified.

This does not use pooch, which cannot resume a download: Criteo's archive has 4.6 GB.
"""

import hashlib
import http.client
import shutil
import ssl
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from paceline import __version__
from paceline.data.datasets.catalogue import Download
from paceline.errors import InputError, PacelineError
from paceline.storage import replacing

# Receives the current activity, its bytes done, and its bytes in all.
Report = Callable[[str, int, int], None]

_SILENCE_SECONDS, _ATTEMPTS, _PIECE_BYTES = 60, 3, 1 << 20
_NETWORK_ERRORS = urllib.error.URLError, http.client.HTTPException, ssl.SSLError, ConnectionError, TimeoutError


class Unreachable(PacelineError):
    """The download failed. The user may still be able to fetch the file by hand."""


def fetch(
    download: Download, folder: Path, mirror: str | None, report: Report, notify: Callable[[str], None]
) -> list[Path]:
    """Download and unpack a file, and return the resulting paths. A copy in the folder is verified and reused."""
    file, wanted = folder / download.name, [folder / name for name in download.members]
    if wanted and all(path.is_file() for path in wanted):
        return wanted
    if was_there := file.exists():
        if fault := _mismatch(file, download, report):
            raise InputError(f"{file} {fault}. Remove it, and it is downloaded again.")
    else:
        *firsts, last = [f"{mirror.rstrip('/')}/{download.name}"] if mirror else download.urls
        for url in firsts:
            try:
                _download(url, file, download, report)
                break
            except Unreachable as error:
                notify(f"Warning: {error} Trying the next address.")
        else:
            _download(last, file, download, report)
    if wanted:
        _unpack(file, download.members, report)
        if not was_there:
            file.unlink()
    return wanted or [file]


def _download(url: str, file: Path, download: Download, report: Report) -> None:
    partial = file.with_name(f".{file.name}.partial")  # It is kept after an error, so that a retry resumes.
    partial.touch()
    was_begun = partial.stat().st_size > 0
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            _receive(url, partial, download, report)
            break
        except _NETWORK_ERRORS as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or not attempts_left:
                reason = error.reason if type(error) is urllib.error.URLError else error
                raise Unreachable(f"Cannot download {url}: {reason}.") from None
    if fault := _mismatch(partial, download, report):
        partial.unlink()
        if was_begun:  # The wrong bytes may be another address's.
            return _download(url, file, download, report)
        raise Unreachable(f"What {url} sent {fault}, so it was discarded. The publisher may have changed it.")
    partial.replace(file)


def _receive(url: str, partial: Path, download: Download, report: Report) -> None:
    if (done := partial.stat().st_size) >= download.size:
        return
    headers = {"User-Agent": f"paceline/{__version__}"} | ({"Range": f"bytes={done}-"} if done else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_SILENCE_SECONDS) as response:
        kept = done if response.status == http.client.PARTIAL_CONTENT else 0
        # A retired address may answer with a web page, which must not replace what another address has sent.
        if response.length is not None and kept + response.length != download.size:
            raise Unreachable(f"What {url} offers {_wrong_size(kept + response.length, download)}.")
        if response.length is None and response.headers.get_content_type() == "text/html":
            raise Unreachable(f"{url} answers with a web page, and not with the file.")
        with partial.open("ab" if kept else "wb") as target:
            while target.tell() <= download.size and (piece := response.read1(_PIECE_BYTES)):
                target.write(piece)
                report(f"Downloading {download.name}", target.tell(), download.size)
            if response.length and target.tell() < download.size:
                raise ConnectionError("the connection broke off")


def _wrong_size(size: int, download: Download) -> str:
    return f"has {'more than' if size > download.size else f'{size:,} of'} the {download.size:,} bytes expected"


def _mismatch(file: Path, download: Download, report: Report) -> str | None:
    if (size := file.stat().st_size) != download.size:
        return _wrong_size(size, download)
    algorithm, _, expected = download.checksum.partition(":")
    hashed = hashlib.new(algorithm, usedforsecurity=False)
    with file.open("rb") as source:
        while piece := source.read(_PIECE_BYTES):
            hashed.update(piece)
            report(f"Checking {download.name}", source.tell(), size)
    return None if hashed.hexdigest() == expected else f"does not have the {algorithm} checksum {expected}"


def _unpack(archive: Path, members: tuple[str, ...], report: Report) -> None:
    """Extract `members` beside the archive. Its own paths and links are ignored, so it cannot write elsewhere."""
    missing = list(members)
    try:
        for name, size, source in _files_in(archive):
            if member := next((each for each in missing if f"/{name}".endswith(f"/{each}")), None):
                _copy(source, size, archive.parent / member, report)
                missing.remove(member)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise PacelineError(f"Cannot unpack {archive} ({error}). Unpack it by hand.") from None
    if missing:
        raise PacelineError(f"{archive} does not hold {', '.join(missing)}. Unpack it by hand.")


def _files_in(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as source:
                    yield entry.filename, entry.file_size, source
        return
    with tarfile.open(archive, "r|*") as packed:
        for member in packed:
            if member.isfile() and (content := packed.extractfile(member)):
                yield member.name, member.size, content


def _copy(source: IO[bytes], size: int, path: Path, report: Report) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(path.parent).free):
        raise PacelineError(f"{path} needs {size:,} bytes, and its disk has {free:,}. Make room, then fetch again.")
    with replacing(path) as target:
        while piece := source.read(_PIECE_BYTES):
            target.write(piece)
            report(f"Unpacking {path.name}", target.tell(), size)
