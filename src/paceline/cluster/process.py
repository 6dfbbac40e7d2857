"""The entry point of every process that a launcher starts.

The launcher writes one message to the process's standard input and keeps that pipe open. The process reports back in
JSON lines on a status pipe.
"""

import json
import logging
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from paceline.errors import PacelineError, describe_os_error

END = (
    signal.SIGVTALRM
)  # Tells a fork server to kill its children. No scheduler sends it, as they do SIGUSR1 and SIGUSR2.

_TELLING = threading.Lock()


class ProcessInfo(NamedTuple):
    role: str
    number: int  # among its role
    program: str  # the module whose `play` it runs
    private: str  # the job's private folder
    member: int = 0  # among the processes that share memory
    arena: int | None = None  # the descriptor of that memory


def run(place: ProcessInfo, status: int) -> NoReturn:
    # Nothing is torn down: exit closes the sockets, and cannot hang on a peer.
    resources, exit_status = ExitStack(), 1
    try:
        logging.getLogger("paceline").addHandler(logging.NullHandler())  # The launcher shows errors.
        with suppress(OSError):
            Path("/proc/self/comm").write_text(f"{place.role}{place.number}")  # As `top` shows it.
        frames = []
        while length := int.from_bytes(sys.stdin.buffer.read(8), "little"):
            frames.append(sys.stdin.buffer.read(length - 1))
        threading.Thread(target=_end_with_launcher, daemon=True).start()
        from paceline.transport.message import decode

        import_module(place.program).play(place, decode(frames, b""), partial(tell, status), resources)
        exit_status = 0
    except BaseException as error:
        logging.getLogger("paceline").error("%s", described(error)["message"])
        tell(status, "error", described(error))
    finally:
        os._exit(exit_status)


def tell(status: int, kind: str, details: dict[str, Any]) -> None:
    # After a newline, in case the writer before was killed in mid-line.
    with _TELLING, suppress(BrokenPipeError), open(status, "w", closefd=False) as pipe:
        pipe.write("\n" + json.dumps([kind, details]) + "\n")


def described(error: BaseException) -> dict[str, Any]:
    if isinstance(error, PacelineError):
        return {"message": str(error), "exit_status": error.exit_status}
    if isinstance(error, OSError):
        return {"message": describe_os_error(error), "exit_status": 1}
    return {"message": "".join(traceback.format_exception(error)).rstrip(), "exit_status": 1}


def _end_with_launcher() -> None:
    os.read(0, 1)  # Returns when the launcher's end closes, even if this process's parent was killed too.
    os._exit(1)
