"""Sampling, on a thread of its own, the memory of a run's processes on this machine and the use of its GPUs."""

import logging
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.trainer.folder import RunFolder, is_local
from paceline.trainer.timeline import pause_after

_LEAST_SECONDS, _END_SECONDS = 0.25, 5.0
_REST_FACTOR = 200  # Reading a large process's pages takes a while, and must stay a small share of the time.

log = logging.getLogger(__name__)


class ResourceMonitor:
    def __init__(self, folder: RunFolder, device: str) -> None:
        self._folder, self._peak, self._ended = folder, 0, threading.Event()
        self._wants_gpus = set(device.split(",")) != {"cpu"}
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(_END_SECONDS)

    def peak_memory(self) -> int | None:
        """Return the most bytes that any sample found, including one taken now."""
        return max(self._peak, self._memory()) or None

    def _watch(self) -> None:
        gpus = _Gpus() if self._wants_gpus else None
        began, rest_s, line_due = time.monotonic(), _LEAST_SECONDS, 0.0
        while not self._ended.wait(rest_s):
            worked = time.thread_time()
            self._peak = max(self._peak, memory := self._memory())
            if (now := time.monotonic()) >= line_due:
                line_due = now + pause_after(now - began, _LEAST_SECONDS)
                with suppress(OSError):  # The next checkpoint will tell of a full disk.
                    self._folder.record_timeline(memory_bytes=memory or None, gpus=gpus.read() if gpus else [])
            rest_s = max(_LEAST_SECONDS, _REST_FACTOR * (time.thread_time() - worked))
        if gpus:
            gpus.close()

    def _memory(self) -> int:
        try:
            pids = [each["pid"] for each in self._folder.processes() if is_local(each)]
        except (OSError, ValueError):
            return 0
        # Forked processes share pages, which their proportional sizes count once.
        return sum(
            (len(pids) > 1 and _size(pid, "smaps_rollup", "Pss")) or _size(pid, "status", "VmRSS") for pid in pids
        )


def _size(pid: int, file: str, name: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(errors="replace"), re.M):
            return int(found[1]) * 1024
    return 0


class _Gpus:
    """Every GPU that NVML lists. Without a driver there are none."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            self._handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            log.info("GPU use is not sampled: %s", error)

    def read(self) -> list[dict[str, Any]]:
        found = []
        for index, handle in enumerate(self._handles):
            gpu = {"index": index, "utilisation": None, "memory_bytes": None}
            with suppress(self._nvml.NVMLError):  # A card that is split by MIG tells its memory alone.
                gpu["utilisation"] = self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            with suppress(self._nvml.NVMLError):
                gpu["memory_bytes"] = self._nvml.nvmlDeviceGetMemoryInfo(handle).used
            found.append(gpu)
        return found

    def close(self) -> None:
        if self._handles:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()
