"""The process that a launcher starts. It imports what its children need, forks them, and reaps them.

Imports take from half a second to several, so each child doing its own would cost a job most of its
start. The launcher holds this process's standard input open; when that closes, every child is killed.
"""

import gc
import json
import os
import select
import shutil
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from paceline.cluster import process
from paceline.machine import keep_freed_memory
from paceline.signals import STOP_SIGNALS


def main() -> NoReturn:
    plan = json.loads(sys.argv[1])
    for number in STOP_SIGNALS:  # The launcher handles these, even if the whole group gets them.
        signal.signal(number, signal.SIG_IGN)
    keep_freed_memory()
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    for name in plan["imports"]:
        with suppress(Exception):  # A child meets the same failure, and can report it.
            import_module(name)
    gc.freeze()
    waking, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, process.END):  # Before this, END kills this process, which has no children yet.
        signal.signal(number, lambda *_: None)
    statuses = _fork_all(plan["children"], [waking, wake])
    while statuses:
        ready = select.select([0, waking], [], [])[0]  # The launcher enforces the deadlines.
        if 0 in ready or process.END in os.read(waking, 4096):
            for pid in statuses:
                os.kill(pid, signal.SIGKILL)
            while statuses:
                _reap(statuses, 0)
        while statuses and _reap(statuses, os.WNOHANG):
            pass
    if select.select([0], [], [], 0)[0]:  # The launcher has died, and cannot clean up.
        shutil.rmtree(plan["private"], ignore_errors=True)
    os._exit(0)


def _fork_all(children: list[tuple[list[object], int, int, int]], own: list[int]) -> dict[int, int]:
    """Fork the children. Return each one's status pipe by its process id."""
    statuses = {}
    for info, launch_config, output, status in children:
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, process.END):
                signal.signal(number, signal.SIG_DFL)
            for source, target in ((launch_config, 0), (output, 1), (output, 2)):
                os.dup2(source, target)
            for descriptor in {*own, *(each for _, *pipes in children for each in pipes)} - {status}:
                os.close(descriptor)
            process.run(process.ProcessInfo(*info), status)  # type: ignore[arg-type]
        statuses[pid] = status
        process.tell(status, "forked", {"pid": pid})
    return statuses


def _reap(statuses: dict[int, int], options: int) -> bool:
    pid, ending = os.waitpid(-1, options)
    if pid in statuses:
        process.tell(statuses.pop(pid), "exited", {"status": os.waitstatus_to_exitcode(ending)})
    return pid != 0


if __name__ == "__main__":
    main()
