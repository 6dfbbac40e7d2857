"""The secret that a cluster's machines share. It encrypts their traffic, and admits them to each other."""

import hashlib
import json
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paceline.errors import InputError, describe_os_error
from paceline.storage import check_format

FORMAT = 1


def default_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "paceline", "keys")


def create(path: Path, content: dict[str, Any] | None = None) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write, such as {path / 'keys'}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(json.dumps({"format": FORMAT} | (content or {"secret": secrets.token_hex(32)})) + "\n")
    except FileExistsError:
        raise InputError(
            f"{path} exists, and other machines may hold its copies. Remove it, or name another."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write {describe_os_error(error)} Name another file.") from None


def chosen_path(named: str | None) -> Path:
    return Path(named or os.environ.get("PACELINE_KEYS") or default_path())


def find(named: str | None) -> str | None:
    """Return the secret in the file that is named, or that PACELINE_KEYS names, or in the default one."""
    if not (named or os.environ.get("PACELINE_KEYS") or default_path().exists()):
        return None
    return str(read(chosen_path(named))["secret"])


def read(path: Path) -> dict[str, Any]:
    with opened(path, "the key file", "a key file. Copy it again, or make one with: paceline keys new") as stored:
        if len(bytes.fromhex(stored["secret"])) != 32:
            raise ValueError
    return stored


@contextmanager
def opened(path: Path, name: str, expected: str) -> Iterator[dict[str, Any]]:
    """Yield the file's content. If the body meets a wrong or missing value, the file is not as `expected`."""
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        yield stored
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {name} {describe_os_error(error)}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is not {expected}") from None


def derived(secret: str, purpose: str) -> bytes:
    return hashlib.blake2b(purpose.encode(), digest_size=32, key=bytes.fromhex(secret)).digest()


def token_at(port: int, secret: str | None) -> str:
    """Return the token of a job that has no one launcher to hand it round, so that each member works it out."""
    return derived(secret or _users_own_secret(), f"token {port}").hex()


def _users_own_secret() -> str:
    """Return a secret that this user's processes on this machine share, for a job on loopback with no launcher."""
    folder = Path(tempfile.gettempdir(), f"paceline-user-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{folder} is not private to this user. Remove it, or give --keys.")
    if not (folder / "keys").exists():
        create(draft := folder / secrets.token_hex(8))
        try:
            os.link(draft, folder / "keys")  # Of those who race, one wins, and none sees half a file.
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    return find(str(folder / "keys")) or ""
