"""The entry point of every process that the launcher starts: `child STATUS_FD PLACE`.

The launcher writes one message to this process's standard input, holds it open, and reads JSON lines
from STATUS_FD.
"""

import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any, NamedTuple

from paceline.errors import PacelineError, describe_os_error
from paceline.machine import keep_freed_memory


class Place(NamedTuple):
    role: str
    number: int  # among its role
    program: str  # the module whose `play` it runs
    private: str  # the job's private folder
    member: int  # among all processes
    arena: int | None  # the descriptor of their shared memory


def described(error: BaseException) -> dict[str, Any]:
    if isinstance(error, PacelineError):
        return {"message": str(error), "exit_status": error.exit_status}
    if isinstance(error, OSError):
        return {"message": describe_os_error(error), "exit_status": 1}
    return {"message": "".join(traceback.format_exception(error)).rstrip(), "exit_status": 1}


def main() -> None:
    status, place = int(sys.argv[1]), Place(*json.loads(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle.
    keep_freed_memory()
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    logging.getLogger("paceline").addHandler(logging.NullHandler())  # The launcher shows errors.
    telling = threading.Lock()

    def tell(kind: str, details: dict[str, Any]) -> None:
        with telling, suppress(BrokenPipeError), open(status, "w", closefd=False) as pipe:
            pipe.write(json.dumps([kind, details]) + "\n")

    # Nothing is torn down: exit closes the sockets, and cannot hang on a peer.
    resources, exit_status = ExitStack(), 1
    try:
        frames = _read_frames()
        threading.Thread(target=_end_with_launcher, args=(place.private,), daemon=True).start()
        from paceline.wire.message import decode

        import_module(place.program).play(place, decode(frames, b""), tell, resources)
        exit_status = 0
    except BaseException as error:
        logging.getLogger("paceline").error("%s", described(error)["message"])
        tell("error", described(error))
    finally:
        sys.stdout.flush()
        os._exit(exit_status)


def _read_frames() -> list[bytes]:
    frames = []
    while length := int.from_bytes(sys.stdin.buffer.read(8), "little"):
        frames.append(sys.stdin.buffer.read(length - 1))
    return frames


def _end_with_launcher(private: str) -> None:
    os.read(0, 1)  # Returns when the launcher's end closes, however the launcher died.
    shutil.rmtree(private, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
