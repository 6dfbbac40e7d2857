"""What this machine offers, and how a paceline process sets itself up on it."""

import ctypes
import gc
import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# paceline spreads its own pieces of work over threads, so libraries must not add theirs on top.
ONE_LIBRARY_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

# A machine with no GPU tests the GPU's code by putting a stand-in in place of these two.
GPU_DRIVER, GPU_TYPE = "libcuda.so.1", "cuda"


def usable_cores() -> int:
    """Count the cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cores_of_worker(local_workers: int, allotted: int) -> int:
    """Count a worker's share of this machine. A scheduler that has `allotted` it cores may have pinned it to them."""
    return min(allotted, usable_cores()) or max(1, usable_cores() // local_workers)


def child_environment() -> dict[str, str]:
    """Return the environment in which a child, started with `python -P`, imports exactly what this process did."""
    return os.environ | ONE_LIBRARY_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)}


def keep_freed_memory(most_bytes: int = 128 << 20) -> None:
    """Stop glibc from handing each step's buffers back to the kernel, only to fault them in again."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, most_bytes)
        mallopt(_M_ARENA_MAX, 1)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keep the garbage collector away from what imports make. Looking through it took a tenth of the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def wake_without_preempting() -> None:
    """Where roles share cores, a process that a message wakes then lets the sender finish what it is doing."""
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_frozen(pid: int | None) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
    return False


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "paceline")


@cache
def pid_namespace() -> str:
    """Name the place where process ids mean what they mean here. Containers may share a host name and repeat ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()
