"""A job's private folder. Only its user can enter it, and it holds the sockets, the token and spooled input."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_FOLDER_BYTES = 60  # A socket's whole path must fit in about 100.


class PrivateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @contextmanager
    def create(cls) -> Iterator["PrivateFolder"]:
        parent = tempfile.gettempdir()
        short = len(parent.encode(errors="replace")) <= _MAX_FOLDER_BYTES
        path = Path(tempfile.mkdtemp(prefix="paceline-", dir=parent if short else "/tmp"))
        try:
            (path / "token").write_text(secrets.token_hex(16))
            yield cls(path)
        finally:
            shutil.rmtree(path, ignore_errors=True)

    @property
    def token(self) -> str:
        return (self.path / "token").read_text()

    def address(self, role: str, index: int) -> str:
        return f"ipc://{self.path}/{role}{index}"
