"""Checking that this machine is idle and large enough to give comparable times."""

import os
import platform
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline import __version__
from paceline.config.sources import Given
from paceline.machine import usable_cores
from paceline.trainer.devices import count_gpus

_WATCH_SECONDS, _BUSY = 0.2, 0.25
_PROCESS_BYTES, _LEAST_DISK_BYTES = 200e6, 1e9


def survey(out: Path, every: Sequence[Given]) -> dict[str, Any]:
    """Describe the machine, and warn of what would spoil runs with these settings."""
    memory = _field("/proc/meminfo", "MemAvailable").removesuffix(" kB")
    machine = {
        "processor": _field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": usable_cores(),
        "gpus": count_gpus(),
        "free_memory_bytes": int(memory) * 1024 if memory else None,
        "free_disk_bytes": shutil.disk_usage(out).free,
        "busy": _busy_share(),
        "paceline": __version__,
    }
    return machine | {"warnings": _warnings(machine, every)}


def machine_text(machine: dict[str, Any]) -> str:
    memory = f", {machine['free_memory_bytes'] / 1e9:.1f} GB of memory free" if machine["free_memory_bytes"] else ""
    return (
        f"Machine: {machine['processor']}; cores {machine['cores']}, GPUs {machine['gpus']}{memory}, "
        f"{machine['busy']:.0%} busy at the start."
    )


def _warnings(machine: dict[str, Any], every: Sequence[Given]) -> list[str]:
    threads = max(map(_busy_threads, every))
    processes = max(1 + sum(each.get(name, 0) for name in ("workers", "servers", "standby")) for each in every)
    troubles = {
        f"The cores were {machine['busy']:.0%} busy with other work, which disturbs times.": machine["busy"] > _BUSY,
        f"{threads:.3g} computing threads share {machine['cores']} cores, so times show that.": (
            threads > machine["cores"]
        ),
        f"{processes} processes may not fit in the free memory.": (
            processes * _PROCESS_BYTES > (machine["free_memory_bytes"] or float("inf"))
        ),
        "Under 1 GB of disk is free for the runs.": machine["free_disk_bytes"] < _LEAST_DISK_BYTES,
    }
    return [text for text, applies in troubles.items() if applies]


def _busy_threads(settings: Given) -> float:
    """Return how many threads compute at once. A slowed worker counts as a fraction, since it partly sleeps."""
    factors = settings.get("slowdown") or [1] * settings.get("workers", 1)
    return float(settings.get("threads", 1) * sum(1 / factor for factor in factors))


def _field(file: str, name: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*: *(.+)$", Path(file).read_text(), re.MULTILINE):
            return found[1]
    return ""


def _busy_share() -> float:
    idle, total = _ticks()
    time.sleep(_WATCH_SECONDS)
    later_idle, later_total = _ticks()
    return 1 - (later_idle - idle) / (later_total - total) if later_total > total else 0.0


def _ticks() -> tuple[int, int]:
    """Return the idle time and all time, of the cores that this process may use."""
    ours, rows = {f"cpu{core}" for core in os.sched_getaffinity(0)}, []
    with suppress(OSError):
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        rows = [list(map(int, line[1:9])) for line in lines if line[0] in ours]
    return sum(row[3] + row[4] for row in rows), sum(map(sum, rows))
