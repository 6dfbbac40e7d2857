"""The entry point of every process that the launcher starts: `child STATUS_FD PLACE`.

The launcher holds this process's standard input open, and reads JSON lines from STATUS_FD.
"""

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


def main() -> None:
    status, place = int(sys.argv[1]), Place(*json.loads(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle.
    threading.Thread(target=_end_with_launcher, args=(place.private,), daemon=True).start()
    keep_freed_memory()

    def tell(kind: str, details: dict[str, Any]) -> None:
        with suppress(BrokenPipeError), open(status, "w", closefd=False) as pipe:
            pipe.write(json.dumps([kind, details]) + "\n")

    # Nothing is torn down: exit closes the sockets, and cannot hang on a peer.
    resources, exit_status = ExitStack(), 1
    try:
        import_module(place.program).play(place, tell, resources)
        exit_status = 0
    except PacelineError as error:
        logging.getLogger("paceline").error("%s", error)
        tell("error", {"message": str(error), "exit_status": error.exit_status})
    except OSError as error:
        logging.getLogger("paceline").exception("Failed")
        tell("error", {"message": describe_os_error(error), "exit_status": 1})
    except BaseException:
        logging.getLogger("paceline").exception("Crashed")
        tell("error", {"message": traceback.format_exc().rstrip(), "exit_status": 1})
    finally:
        os._exit(exit_status)


def _end_with_launcher(private: str) -> None:
    os.read(0, 1)  # Returns when the launcher's end closes, however the launcher died.
    shutil.rmtree(private, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
