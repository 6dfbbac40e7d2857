"""A job's private folder. Only its user can enter it, and it holds the sockets, the token and spooled input."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from paceline.errors import PacelineError
from paceline.storage import writing_to
from paceline.temporary import scratch_folder

_MOST_PATH_BYTES = 107  # The limit on a Unix socket's path.
_NAME_BYTES = len("/paceline-12345678")


class PrivateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @contextmanager
    def create(cls, socket_bytes: int = 29) -> Iterator["PrivateFolder"]:
        """Create it in TMPDIR, or in /tmp if a socket's path would then exceed the limit."""
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) + _NAME_BYTES + socket_bytes <= _MOST_PATH_BYTES
        with scratch_folder(parent if short else "/tmp") as path:
            with writing_to(path):
                (path / "token").write_text(secrets.token_hex(16))
            yield cls(path)

    @cached_property
    def token(self) -> str:
        return (self.path / "token").read_text()

    def check(self) -> None:
        """Raise if the folder has been removed or emptied. Connecting to a missing socket would hang."""
        if not (self.path / "token").exists():
            raise PacelineError(
                f"The job's temporary folder {self.path} has been removed, and its sockets with it. Set TMPDIR to a "
                "folder that is not cleaned while jobs run, and add --resume to go on from the last checkpoint."
            )

    def has_room(self, socket_bytes: int) -> bool:
        return len(os.fsencode(self.path)) + socket_bytes <= _MOST_PATH_BYTES

    def address(self, role: str, index: int) -> str:
        return f"ipc://{self.path}/{role}{index}"
