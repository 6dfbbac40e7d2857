"""Which device each worker computes on."""

import ctypes

from paceline.config.schema import Settings
from paceline.errors import InputError


def count_gpus() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")  # Without a driver, spare the seconds that importing PyTorch takes.
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolved_devices(settings: Settings) -> str:
    """Resolve `auto`, and refuse a GPU that this machine lacks, unless the workers may be on others."""
    devices = settings.device
    if devices == "auto":
        return "cuda" if count_gpus() else "cpu"
    for device in devices.split(",") if settings.on == "local" else ():
        if device != "cpu" and int(device.partition(":")[2] or 0) >= (gpus := count_gpus()):
            raise InputError(
                f"--device {device} needs a CUDA GPU, but PyTorch can use {gpus or 'none'} here. Check the "
                "driver (nvidia-smi) and that PyTorch is a CUDA build, or pass --device cpu."
            )
    return devices


def named_for(devices: str, worker: int) -> str:
    """Return a worker's entry in a list, or the one entry for all."""
    listed = devices.split(",")
    return listed[worker % len(listed)]


def numbered(device: str, local_rank: int) -> str:
    """A machine's workers take its GPUs in turn."""
    return f"cuda:{local_rank % count_gpus()}" if device == "cuda" else device
