"""Taking a GPU into use, and moving arrays to it."""

import os

import numpy as np
import torch
from torch import Tensor

from paceline import machine
from paceline.arrays import Array


def take(device: str, exact: bool) -> None:
    """Make it this thread's GPU. Otherwise every worker would also hold memory on the first."""
    if exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    torch.get_device_module(device).set_device(device)


def identity(device: str) -> tuple[str, str]:
    """Return a GPU's UUID and its model. Its number says nothing, since a scheduler may show each task only its own."""
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(properties.uuid), properties.name


def free_bytes(device: str) -> int:
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def seed_gpu(device: torch.device, seed: int) -> None:
    if device.type == machine.GPU_TYPE:
        torch.get_device_module(device).manual_seed_all(seed)


def upload(values: Array | Tensor, device: str | torch.device) -> Tensor:
    """Return the values on the device. They go through pinned memory, so the caller need not wait for the copy."""
    tensor = torch.from_numpy(np.require(values, requirements="W")) if isinstance(values, np.ndarray) else values
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not (is_plain and str(device).startswith(machine.GPU_TYPE)):
        return tensor.to(device)
    tensor = tensor.contiguous() if 0 in tensor.stride() else tensor  # An expanded one cannot be pinned.
    with torch.get_device_module(device).device(device):  # Pinning uses the thread's current GPU.
        return tensor.pin_memory().to(device, non_blocking=True)
