"""A stand-in for a CUDA GPU: a device of PyTorch's whose tensors lie in main memory and use the CPU's kernels.

Like a GPU, it refuses to mix its tensors with the CPU's or to show them to numpy, has its own random generator, and
refuses what has no deterministic kernel. It also counts the bytes that cross. It says nothing of CUDA's own kernels,
of streams, or of speed.

    STAND_IN_LOG=DIR   each process writes its crossings to DIR/PID, one to a line
    STAND_IN_GPUS=own  each process has a GPU of its own, as under `srun --gpus-per-task=1`
"""

import os
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "standin"

crossed = Counter()  # Bytes by way: "pinned" and "pageable" go up, and "down" comes back.

_aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
_TAKE_HOST_INDICES = ("index", "index_put_", "_index_put_impl_")
_NOT_DETERMINISTIC = ("_adaptive_avg_pool2d_backward", "nll_loss2d_forward", "put_", "histc", "max_unpool2d")
_kept, _counting, _drawing = [], threading.Lock(), threading.Lock()
_generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(7)))


def _count(way, size):
    with _counting:
        crossed[way] += size
        if folder := os.environ.get("STAND_IN_LOG"):
            with Path(folder, str(os.getpid())).open("a") as log:
                log.write(f"{way} {size}\n")


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def on_cpu(tensor):
    """Return a CPU tensor that shares the memory."""
    if not _is_here(tensor):
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return storage


def _pointed(tensor, at):
    place = _storage_over(at.untyped_storage()), at.storage_offset(), at.shape, at.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, *place)
    return tensor


def _on_device(tensor):
    return _pointed(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _check(name, arguments):
    for each in arguments:
        if isinstance(each, torch.Tensor) and each.is_cpu and each.ndim and each.numel():
            if name not in _TAKE_HOST_INDICES or each.is_floating_point():
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME} and cpu.")
            _count("pageable", each.nbytes)
    is_bag_maximum = name == "_embedding_bag_dense_backward" and arguments[7] == 2
    if torch.are_deterministic_algorithms_enabled() and (is_bag_maximum or name in _NOT_DETERMINISTIC):
        raise RuntimeError(f"{name} does not have a deterministic implementation.")


@contextmanager
def _own_generator():
    with _drawing:
        was = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
        try:
            yield
        finally:
            _generator.set_state(torch.get_rng_state())
            torch.set_rng_state(was)


def _run(op, *args, **kwargs):
    if not torch._C._should_allow_numbers_as_tensors(op._opname):  # PyTorch unwraps numbers that it will not take back.
        kinds = (str(each.type) for each in op._schema.arguments)
        args = [
            torch.as_tensor(each) if kind == "Tensor" and isinstance(each, int | float) else each
            for each, kind in zip(args, kinds, strict=False)
        ]
    _check(op._opname, tree_leaves((args, kwargs)))
    given = {}

    def lowered(value):
        if not _is_here(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        alias = on_cpu(value)
        given[id(alias)] = value, alias, alias.shape, alias.stride()
        return alias

    def raised(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _on_device(value)

    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*tree_map(lowered, args), **tree_map(lowered, kwargs))
    for tensor, alias, *form in given.values():
        if [alias.shape, alias.stride()] != form:
            _pointed(tensor, alias)
    if op is _aten._local_scalar_dense.default:
        _count("down", args[0].element_size())
    return tree_map(raised, result)


def _copy(source, target, non_blocking=False):
    if not _is_here(source):
        _count("pinned" if source.is_pinned() else "pageable", source.nbytes)
    elif not _is_here(target):
        _count("down", source.nbytes)
    on_cpu(target).copy_(on_cpu(source))
    return target


def _convolve_backward(gradient, inputs, weight, *rest):
    return _run(_aten.convolution_backward.default, gradient, inputs, weight, weight.shape[:1], *rest)


def _autocast(op, *args):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(*(each.to(dtype) if _is_here(each) else each for each in args))


def _pin(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a real one."""

    def set_device(self, device):
        assert torch.device(device).index == 0

    def device(self, device):
        return nullcontext()

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_device_properties(self, device):
        uuid = os.getpid() if os.environ.get("STAND_IN_GPUS") == "own" else 0
        return SimpleNamespace(uuid=f"stand-in-{uuid}", name="a stand-in for a GPU")

    def mem_get_info(self, device):
        return (int(os.environ.get("STAND_IN_BYTES", 1 << 30)),) * 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def synchronize(self, device=None):
        """Every operation has ended when it returns."""


class _Nccl:
    """gloo in NCCL's place. It sums where the tensors lie, and insists on what NCCL needs."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0", "the watchdog would end the survivors of a loss"
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo", "it would listen on the real network"
        assert os.environ.get("STAND_IN_GPUS") == "own" or size == 1, "two ranks are on one GPU"
        gloo = torch.distributed.ProcessGroupGloo
        own = gloo._Options()
        own._devices, own._timeout = [gloo.create_device(hostname="127.0.0.1")], options._timeout
        self._group = gloo(store, rank, size, own)

    def allreduce(self, tensors):
        assert all(map(_is_here, tensors))
        return self._group.allreduce([*map(on_cpu, tensors)])

    def abort(self):
        """gloo's sum fails by itself once a peer has gone."""


def _keep_parameters_when_moved():
    """A module that moves to a GPU keeps its Parameter objects. For another device, PyTorch must be told to."""
    move = torch.nn.Module._apply

    def swapping(*args, **kwargs):
        was = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return move(*args, **kwargs)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(was)

    torch.nn.Module._apply = swapping


def install():
    from paceline import machine

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    every, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(_run, "PrivateUse1")
    kernels = {
        "_copy_from": _copy,
        "convolution_overrideable": lambda *args: _run(_aten.convolution.default, *args),
        "convolution_backward_overrideable": _convolve_backward,
    }
    for name in (*_VIEWS, "set_.source_Storage_storage_offset"):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(_aten, packet), overload or "default")
        kernels[name] = lambda *args, op=op, **kwargs: op.redispatch(_CPU_KERNELS, *args, **kwargs)
    for name, kernel in kernels.items():
        named.impl(name, kernel, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "addmm", "conv2d"):
        named.impl(name, partial(_autocast, getattr(_aten, name).default), "AutocastPrivateUse1")
    _kept.extend([every, named])
    _keep_parameters_when_moved()
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda own: _storage_over(own.memory.clone()) if hasattr(own, "memory") else clone(own)
    torch.Tensor.pin_memory = _pin
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "pinned")
    torch.distributed.ProcessGroupNCCL = _Nccl
    machine.GPU_DRIVER, machine.GPU_TYPE = None, NAME
