"""The entry point of every process that the launcher starts: `child ROLE INDEX PRIVATE_FOLDER STATUS_FD`.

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
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError, describe_os_error
from paceline.machine import keep_freed_memory


def main() -> None:
    role, index, private, status = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle.
    threading.Thread(target=_end_with_launcher, args=(private,), daemon=True).start()
    keep_freed_memory()

    def tell(kind: str, details: dict[str, Any]) -> None:
        with suppress(BrokenPipeError), open(status, "w", closefd=False) as pipe:
            pipe.write(json.dumps([kind, details]) + "\n")

    # Nothing is torn down: exit closes the sockets, and cannot hang on a peer.
    resources, exit_status = ExitStack(), 1
    try:
        from paceline.cluster.roles import play

        play(role, index, private, tell, resources)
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


def _end_with_launcher(private: Path) -> None:
    os.read(0, 1)  # Returns when the launcher's end closes, however the launcher died.
    shutil.rmtree(private, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
