"""Faults that a test injects into chosen processes of a real job.

    with injected({("worker", 1): partial(faults.abort_on_the_first_row_of_step, 4)}):
        train(...)

A fault is a function of this file. It runs in the chosen process before that process takes up its role, and patches
paceline there. Its arguments travel as JSON, so a path arrives as a string.
"""

import ctypes
import json
import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import safetensors.numpy

from paceline.cluster import process, roles
from paceline.models.rows.learner import RowLearner
from paceline.ps.client import RemoteStore
from paceline.ps.files import PartWriter
from paceline.ps.host import ShardHost
from paceline.ps.shared_step import SharedStore
from paceline.transport import sockets

FORK_SERVER = ("fork server", 0)  # The parent of each launcher's workers and servers.

_PLAN = "PACELINE_TEST_FAULTS"
_FOLDERS = [str(Path(__file__).parent / "fault_hook"), str(Path(__file__).parent)]


@contextmanager
def injected(faults):
    """Give the jobs that start within this block these faults, by role and index. Restarted processes get them too."""
    calls = {member: partial(fault) for member, fault in faults.items()}
    plan = [[member, call.func.__name__, call.args] for member, call in calls.items()]
    path = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))
    with (
        mock.patch.dict(os.environ, {_PLAN: json.dumps(plan, default=str), "PYTHONPATH": path}),
        mock.patch.object(sys, "path", [*_FOLDERS, *sys.path]),  # A launcher hands its own path to its children.
    ):
        yield


def install_planned():
    """Called in the fork server, by fault_hook/sitecustomize.py."""
    plan = {tuple(member): partial(globals()[name], *given) for member, name, given in json.loads(os.environ[_PLAN])}
    if FORK_SERVER in plan:
        plan[FORK_SERVER]()

    @_before(process, "run")
    def _(info, _status):
        if (info.role, info.number) in plan:
            plan[info.role, info.number]()


def _before(owner, name):
    """Make the decorated function run ahead of each call of `owner.name`, with the same positional arguments."""
    real = getattr(owner, name)

    def decorate(hook):
        def call(*arguments, **options):
            hook(*arguments)
            return real(*arguments, **options)

        setattr(owner, name, call)

    return decorate


def _is_first_time(mark):
    """Return True to exactly one caller, even if two processes ask at once."""
    try:
        os.mkdir(mark)
    except FileExistsError:
        return False
    return True


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def never_join():
    signal.pause()


def raise_in_commit():
    @_before(SharedStore, "commit")
    def _(*_arguments):
        raise ZeroDivisionError


def hang_in_commit():
    @_before(SharedStore, "commit")
    def _(*_arguments):
        while True:
            signal.pause()


def abort_on_the_first_row_of_step(step):
    @_before(RowLearner, "learn")
    def _(_learner, _store, piece, _batch):
        if (piece.step, piece.start) == (step, 0):
            os.abort()


def hold_the_gil_in_step(step, seconds):
    @_before(RowLearner, "learn")
    def _(_learner, _store, piece, _batch):
        if piece.step == step:
            ctypes.PyDLL(None).sleep(seconds)


def die_once_between_two_servers(step, mark):
    """The first server has applied the whole step, and the second has not had this worker's gradients."""

    @_before(RemoteStore, "_send")
    def _(store, server):
        if (store._piece.step, server) == (step, 1) and _is_first_time(mark):
            store._ask("reach", store._everyone[:1], step=step + 1)
            store._reply(store._links[0])
            _die()


def die_once_after_a_push(step, mark):
    real = RemoteStore._send

    def send(store, server, **fields):
        real(store, server, **fields)
        if store._piece.step == step and _is_first_time(mark):
            _die()

    RemoteStore._send = send


def die_once_while_scoring(mark):
    @_before(RowLearner, "evaluate")
    def _(*_arguments):
        if _is_first_time(mark):
            _die()


def raise_on_any_request():
    @_before(ShardHost, "handle")
    def _(*_arguments):
        raise ZeroDivisionError


def die_once_in_the_second_save(run, mark):
    @_before(PartWriter, "_read")
    def _(_writer, part):
        if part == 1 and os.listdir(Path(run, "checkpoints")) and _is_first_time(mark):
            _die()


def see_no_shared_storage():
    real = roles.CheckpointFiles
    roles.CheckpointFiles = lambda *_: real([])


def advertise_a_proxy(proxy, note):
    """The server writes its real address to the file `note`, for the proxy to read."""

    def advertised(bound, _advertise):
        Path(note).write_text(bound)
        return proxy

    roles.advertised = advertised


def log_table_bytes(log):
    """Append a line to `log` with the bytes of tables in each message sent or received, and each file read."""
    real_decode, real_load = sockets.decode, safetensors.numpy.load

    def note(arrays):
        with open(log, "a") as file:
            print(sum(each.nbytes for key, each in arrays.items() if key.startswith(("ids/", "rows/"))), file=file)

    @_before(sockets, "encode")
    def _(message, *_rest):
        note(message.arrays)

    def decode(*arguments):
        note((message := real_decode(*arguments)).arrays)
        return message

    def load(content):
        note(arrays := real_load(content))
        return arrays

    sockets.decode, safetensors.numpy.load = decode, load


def number_children_from(pid):
    """Only for a fork server in a PID namespace of the test's own."""
    os.register_at_fork(before=lambda: Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1)))
