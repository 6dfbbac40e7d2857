"""Objects in S3 and Google Cloud Storage, through `pyarrow.fs`. Passing errors are tried again until a deadline."""

import errno
import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from paceline.errors import InputError, PacelineError
from paceline.storage import replacing

Result = TypeVar("Result")

SCHEMES = ("s3", "gs")

_RETRY_SECONDS, _CONNECT_SECONDS, _SILENCE_SECONDS = 60.0, 5.0, 20.0
_PIECE_BYTES = 32 << 20
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|InvalidToken|HTTP status 40[13]"
    r"|PERMISSION_DENIED|UNAUTHENTICATED"
)
_ABSENT = re.compile(r"NO_SUCH_BUCKET|NO_SUCH_KEY|RESOURCE_NOT_FOUND|NOT_FOUND|Bucket '.*' not found")
_MISADDRESSED = re.compile(r"HTTP status (301|400)|PermanentRedirect|InvalidBucketName|AuthorizationHeaderMalformed")
_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or the service account",
}


class NoSuchObject(InputError):
    """The object, or its bucket, is not there."""


class StoredObject(NamedTuple):
    url: str
    size: int
    modified_ns: int


def is_url(path: object) -> bool:
    return isinstance(path, str) and path.startswith(tuple(f"{scheme}://" for scheme in SCHEMES))


def find(url: str) -> StoredObject | None:
    """Return the object of just this name."""
    found = _tried(url, lambda store, key: store.get_file_info(key))
    return _stored(url, found) if found.is_file else None


def listing(url: str) -> list[StoredObject]:
    """Return the objects in a folder and its subfolders, by name."""
    from pyarrow.fs import FileSelector

    found = _tried(url, lambda store, key: store.get_file_info(FileSelector(key, allow_not_found=True, recursive=True)))
    if not found:
        check_bucket(url)
    return sorted(_stored(url, each) for each in found if each.is_file)


def subfolders(url: str) -> list[str]:
    from pyarrow.fs import FileSelector

    found = _tried(url, lambda store, key: store.get_file_info(FileSelector(key, allow_not_found=True)))
    return sorted(_stored_url(url, each) for each in found if not each.is_file)


def check_bucket(url: str) -> None:
    from pyarrow.fs import FileType

    bucket = url.split("/")[2]
    if _tried(url, lambda store, _: store.get_file_info(bucket)).type == FileType.NotFound:
        raise InputError(f"{url}: there is no bucket {bucket!r}{_at_endpoint(url)}. Check its name, or create it.")


def read(url: str) -> bytes:
    with RemoteFile(url) as file:
        return file.read()


def download(url: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with RemoteFile(url) as source, replacing(path) as copy:
        copy.writelines(iter(lambda: source.read(_PIECE_BYTES), b""))


def upload(content: Path | bytes, url: str) -> None:
    """The object appears whole, or not at all."""

    def write(store: Any, key: str) -> None:
        with store.open_output_stream(key, compression=None) as target:
            target.write(whole)

    # Read first, since a stream that is closed after a failed read would store the part that it has.
    whole = content.read_bytes() if isinstance(content, Path) else content
    _tried(url, write)


def delete(url: str) -> None:
    """Remove an object, or a folder with all that is in it, if it is there."""
    with suppress(NoSuchObject):
        _tried(
            url, lambda store, key: (store.delete_file if store.get_file_info(key).is_file else store.delete_dir)(key)
        )


class RemoteFile(io.RawIOBase):
    """Each read fetches just its own bytes."""

    def __init__(self, url: str) -> None:
        self._url, self._at = url, 0
        self._file = _tried(url, lambda store, key: store.open_input_file(key))
        self.size = int(self._file.size())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._at)
        size = left if size < 0 else min(size, left)

        def fetch(*_: object) -> bytes:
            if len(content := self._file.read_at(size, self._at)) != size:
                raise OSError("The answer was cut short")
            return bytes(content)

        content = _tried(self._url, fetch) if size else b""
        self._at += size
        return content


def _stored(url: str, info: Any) -> StoredObject:
    return StoredObject(_stored_url(url, info), info.size, info.mtime_ns or 0)


def _stored_url(url: str, info: Any) -> str:
    return f"{url.partition('://')[0]}://{info.path}"


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def _at_endpoint(url: str) -> str:
    return f" at {_endpoint()}" if url.startswith("s3") and _endpoint() else ""


@cache
def _store(scheme: str, bucket: str, _settings: tuple[tuple[str, str], ...], _process: int) -> Any:
    """The last two are only keys: a client keeps the variables that it was made with, and cannot be forked."""
    from pyarrow import fs

    if scheme == "gs":
        from datetime import timedelta

        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_CONNECT_SECONDS))
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=_endpoint(),
        region=(region or "us-east-1") if _endpoint() or region else fs.resolve_s3_region(bucket),
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_SILENCE_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )


def _is_passing(error: BaseException) -> bool:
    is_ours = isinstance(error, OSError) and error.errno not in (
        errno.ENOENT,
        errno.EACCES,
        errno.EISDIR,
        errno.ENOTDIR,
    )
    return is_ours and not any(kind.search(str(error)) for kind in (_DENIED, _ABSENT, _MISADDRESSED))


def _tried(url: str, request: Callable[[Any, str], Result]) -> Result:
    import tenacity
    from pyarrow import ArrowException

    scheme, _, key = url.rstrip("/").partition("://")
    settings = tuple(sorted(each for each in os.environ.items() if each[0].startswith(("AWS_", "GOOGLE_"))))
    patience_s = float(os.environ.get("PACELINE_RETRY_SECONDS") or _RETRY_SECONDS)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        wait=tenacity.wait_random_exponential(0.05, 5),
        stop=tenacity.stop_after_delay(patience_s),
        reraise=True,
    )
    try:
        return retrying(lambda: request(_store(scheme, key.partition("/")[0], settings, os.getpid()), key))
    except (OSError, ArrowException) as error:
        cause, place = str(error).rpartition("AWS Error ")[2][:200], f"{url}{_at_endpoint(url)}"
        if _is_passing(error):
            raise PacelineError(
                f"{place} has failed for {patience_s:g} seconds ({cause}). Check the network and the endpoint, or "
                "allow more with the variable PACELINE_RETRY_SECONDS."
            ) from None
        if _DENIED.search(str(error)) or getattr(error, "errno", None) == errno.EACCES:
            raise InputError(f"{place}: access is denied ({cause}). Check {_KEYS[scheme]}, and its rights.") from None
        if _ABSENT.search(str(error)) or isinstance(error, FileNotFoundError):
            absent = f"the bucket {key.partition('/')[0]!r}" if "NO_SUCH_BUCKET" in str(error) else "it"
            raise NoSuchObject(f"{place}: {absent} does not exist. Check the name.") from None
        raise InputError(f"{place} cannot be used ({cause}). Check the name, the region and the endpoint.") from None
