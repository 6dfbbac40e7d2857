"""Which device each worker computes on."""

import ctypes

from paceline import machine
from paceline.config.schema import Settings
from paceline.errors import InputError


def count_gpus() -> int:
    try:
        ctypes.CDLL(machine.GPU_DRIVER)  # Without a driver, spare the seconds that importing PyTorch takes.
    except OSError:
        return 0
    import torch

    module = torch.get_device_module(machine.GPU_TYPE)
    return module.device_count() if module.is_available() else 0


def resolved_devices(settings: Settings) -> str:
    """Resolve `auto`, and refuse a GPU that this machine lacks, unless the workers may be on others."""
    devices = settings.device
    if devices == "auto":
        return "cuda" if count_gpus() else "cpu"
    for device in devices.split(",") if settings.on == "local" else ():
        if device != "cpu" and int(device.partition(":")[2] or 0) >= (gpus := count_gpus()):
            raise InputError(
                f"--device {device} names a GPU that is not here. The last is cuda:{gpus - 1}."
                if gpus
                else f"--device {device} needs a CUDA GPU, but PyTorch can use none here. Check the driver "
                "(nvidia-smi) and that PyTorch is a CUDA build, or pass --device cpu."
            )
    return devices


def named_for(devices: str, worker: int) -> str:
    """Return a worker's entry in a list, or the one entry for all."""
    listed = devices.split(",")
    return listed[worker % len(listed)]


def numbered(device: str, local_rank: int) -> str:
    """A machine's workers take its GPUs in turn."""
    return f"cuda:{local_rank % count_gpus()}" if device == "cuda" else device


def taken(device: str, local_rank: int, exact: bool) -> str:
    """Make this process ready to compute on a device, and return PyTorch's name for it."""
    if device == "cpu":
        return device
    from paceline.gpu import take

    take(name := numbered(device, local_rank).replace("cuda", machine.GPU_TYPE), exact)
    return name


def identify(device: str) -> tuple[str | None, str]:
    """Return a GPU's UUID, and the kind of processor."""
    if device == "cpu":
        return None, "a CPU"
    from paceline.gpu import identity

    return identity(device)


def setting_for(device: object) -> str:
    """Return the value of --device that means one of PyTorch's devices."""
    return str(device).replace(machine.GPU_TYPE, "cuda")
