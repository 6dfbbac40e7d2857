"""What this machine offers a job: the findings of `paceline check` with nothing to train."""

import importlib.metadata
import os
import platform
import socket
from pathlib import Path
from typing import Any

import zmq

from paceline import __version__
from paceline.errors import InputError
from paceline.machine import usable_cores
from paceline.transport import keys
from paceline.transport.addresses import LOOPBACK, is_loopback

_PACKAGES = ("torch", "numpy", "numba", "pyzmq", "safetensors")
_EXTRAS = ("ray",)


def inspect_machine() -> dict[str, Any]:
    """Return the findings. `problems` stop jobs from running; `notes` only limit them."""
    problems, notes = [], []
    found: dict[str, Any] = {
        "versions": {"paceline": __version__, "python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
        "cores": usable_cores(),
        "memory_bytes": _memory_bytes(),
        "extras": {name: _version(name) for name in _EXTRAS},
    }
    try:
        import torch

        found["gpus"] = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
        found["all_reduce"] = [name for name in ("gloo", "nccl") if torch.distributed.is_backend_available(name)]
    except (ImportError, OSError, RuntimeError) as error:
        found |= {"gpus": [], "all_reduce": []}
        problems.append(f"PyTorch does not load ({error}). Install it again.")
    found["ports"] = {"loopback": _can_listen(socket.AF_INET, (LOOPBACK, 0)), "unix": _can_listen(socket.AF_UNIX, "")}
    problems += [
        f"No {kind} socket can be opened, so no cluster can run." for kind, works in found["ports"].items() if not works
    ]
    found["encryption"] = zmq.has("curve")
    if not found["encryption"]:
        problems.append("This pyzmq has no CURVE, so no job can leave loopback. Install pyzmq from its wheel.")
    try:
        found["keys"] = keys.find(None) is not None
    except InputError as error:
        found["keys"] = False
        problems.append(str(error))
    try:
        if is_loopback(socket.gethostname()):
            notes.append("This machine's name resolves to loopback. Give other machines its address as a number.")
    except InputError:
        notes.append("This machine's name has no address. Give other machines its address as a number.")
    if not found["keys"]:
        notes.append("There is no key file, which jobs need off loopback. Make one with: paceline keys new")
    notes += [
        f"--on {name} needs an extra. In paceline's source folder, run: pip install -e '.[{name}]'"
        for name, version in found["extras"].items()
        if version is None
    ]
    return found | {"problems": problems, "notes": notes}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (file := Path("/sys/fs/cgroup", name)).is_file() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


def _can_listen(family: socket.AddressFamily, address: Any) -> bool:
    try:
        with socket.socket(family) as listening, socket.socket(family) as caller:
            listening.bind(address)
            listening.listen()
            caller.settimeout(5)
            caller.connect(listening.getsockname())
    except OSError:
        return False
    return True
