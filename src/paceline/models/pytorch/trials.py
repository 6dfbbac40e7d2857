"""Experiments on a user's model. They change it, so run them in a fork or on a spare model."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.arrays import Indices
from paceline.errors import UserCodeError
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.eager_optimisers import eager_step
from paceline.models.pytorch.inspection import attribute_digests, slice_dependent_layers
from paceline.models.pytorch.item_reader import ItemReader
from paceline.models.pytorch.tensors import arrays_in, to_device
from paceline.models.pytorch.user_code import user_code

_STEPS = 12
_READING_SECONDS, _COMPARING_SECONDS, _MOST_SAMPLE_BYTES = 1.0, 2.0, 128 << 20
# Relative differences that rounding cannot explain: in the loss, in the gradient, and in both at half precision.
_LOSS, _GRADIENT, _HALF = 1e-4, 1e-2, 5e-2


class _OpWatcher(TorchFunctionMode):
    """Detects what is otherwise invisible: half precision, and writes through `.data` that change no value."""

    def __init__(self) -> None:
        super().__init__()
        self.aliases: list[tuple[int, Tensor]] = []
        self.is_half = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            self.aliases.append((id(args[0]), result))
        self.is_half |= isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16)
        return result


@contextmanager
def _recording_writes(built: BuiltModel, names: Sequence[str], written: list[str]) -> Iterator[None]:
    def marks() -> list[tuple[Any, ...]]:
        tensors = map(built.tensor, names)
        return [(id(each), each._version, each.layout == torch.strided and each.data_ptr()) for each in tensors]

    before, kept = marks(), [built.tensor(name).detach() for name in names]  # Kept, so that no address is reused.
    with _OpWatcher() as watch:
        yield
    aliased = {owner for owner, alias in watch.aliases if alias._version}
    written += [name for name, was, now in zip(names, before, marks(), strict=True) if was != now or now[0] in aliased]
    del kept


def written_by_loss(built: BuiltModel, batch: Any) -> list[str]:
    """Return the parameters that a forward pass writes to."""
    written: list[str] = []
    with _recording_writes(built, list(built.parameters), written):
        built.loss(batch)
    return written


def written_by_optimiser(built: BuiltModel, learned: list[str], constants: list[str]) -> list[str]:
    """Return the constants, and the plain attributes of the model, that the first steps write to."""
    written: list[str] = []
    optimiser, scheduler = built.make_optimiser(0)
    attributes = attribute_digests(built)
    with _recording_writes(built, constants, written), user_code():
        for _ in range(_STEPS):
            for parameter in map(built.tensor, learned):
                parameter.grad = torch.randn_like(parameter)
            eager_step(optimiser)()
            if scheduler:
                scheduler.step()
    return written + [name for name, now in attribute_digests(built).items() if now != attributes.get(name)]


@dataclass(frozen=True)
class SlicedBatch:
    """A sample of rows: as one batch, as that batch read again, and as slices with their shares of the rows."""

    whole: Any
    again: Any
    slices: list[tuple[float, Any]]

    @classmethod
    def of(cls, reader: ItemReader, indices: Indices) -> "SlicedBatch":
        """The slices are unequal, so that a plain mean of their losses is not right by chance."""
        rows = len(indices)
        edges = [0, rows // 5, rows // 2, rows] if rows >= 10 else [0, max(1, rows // 3), rows]
        spans = [indices[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]
        slices = [(len(span) / rows, reader.read(span, 0)) for span in spans]
        return cls(reader.read(indices, 0), reader.read(indices, 0, redraw=True), slices)


def read_samples(reader: ItemReader, indices: Indices, rows: int) -> list[SlicedBatch]:
    """Read samples of `rows` rows each, until the indices, the time or the memory run out.

    One sample is not enough: a class weight shows only in a sample that holds a row of that class.
    """
    deadline = time.monotonic() + _READING_SECONDS
    samples = [SlicedBatch.of(reader, indices[:rows])]
    sample_bytes = 3 * sum(each.nbytes for each in arrays_in(samples[0].whole))
    with suppress(UserCodeError):  # Training will meet the same item, and report it.
        for start in range(rows, len(indices) - 1, rows):
            if time.monotonic() > deadline or len(samples) * sample_bytes > _MOST_SAMPLE_BYTES:
                break
            samples.append(SlicedBatch.of(reader, indices[start : start + rows]))
    return samples


def classify_loss(built: BuiltModel, samples: Sequence[SlicedBatch]) -> str:
    """Return "mean" if in every sample the slices add up to the whole, and otherwise "sum" or "coupled".

    Return "unknown" if randomness prevents the comparison, and "not finite" if no sample has a finite loss.
    Gradients are compared too, since an untrained model gives all rows about the same loss, whatever their weights.
    """
    try:
        # Try training mode first, without dropout and batch statistics. If that is still random, try eval mode.
        for names in slice_dependent_layers(built).values():
            for name in names:
                built.module.get_submodule(name).training = False
        if (form := _classify_samples(built, samples)) == "unknown":
            built.set_training(False)
            form = _classify_samples(built, samples)
        return form
    finally:
        built.set_training(True)


def _classify_samples(built: BuiltModel, samples: Sequence[SlicedBatch]) -> str:
    if slice_dependent_layers(built):
        return "unknown"
    run, deadline, verdict = _repeatable(built), time.monotonic() + _COMPARING_SECONDS, "not finite"
    for sample in samples:
        form = "not finite"
        # Once a sample has passed, an error is due to certain rows. Training will report it with its traceback.
        with suppress(UserCodeError) if verdict == "mean" else nullcontext():
            form = _classify_sample(run, sample, built.device)
        if form == "mean":
            verdict = form
        elif form != "not finite":
            return form
        if time.monotonic() > deadline:
            break
    return verdict


def _classify_sample(run: Callable[[Any, int], tuple[float, Tensor]], sample: SlicedBatch, device: torch.device) -> str:
    with _OpWatcher() as watch:
        loss, gradient = run(sample.whole, 0)
    limits = (_HALF, _HALF) if watch.is_half or device.type != "cpu" else (_LOSS, _GRADIENT)
    if not (math.isfinite(loss) and gradient.isfinite().all()):
        return "not finite"
    if run(sample.again, 1)[0] != loss:
        return "unknown"
    total, mean, gradients = 0.0, 0.0, torch.zeros_like(gradient)
    for share, rows in sample.slices:
        own, own_gradient = run(rows, 0)
        total, mean, gradients = total + own, mean + share * own, gradients.add_(own_gradient, alpha=share)
    is_near = math.isclose(loss, mean, rel_tol=limits[0], abs_tol=1e-6)
    if is_near and (gradient - gradients).norm() <= limits[1] * gradient.norm() + 1e-7:
        return "mean"
    return "sum" if loss and math.isclose(loss, total, rel_tol=limits[0]) else "coupled"


def _repeatable(built: BuiltModel) -> Callable[[Any, int], tuple[float, Tensor]]:
    """Return a function from rows and a seed to the loss and its flat gradient, which leaves the buffers alone."""
    buffers = {name: built.tensor(name).clone() for name in built.buffer_names}
    learning = [each for each in built.parameters.values() if each.requires_grad]

    def run(rows: Any, seed: int) -> tuple[float, Tensor]:
        built.seed("trial", seed)
        built.module.zero_grad()
        if (loss := built.loss(to_device(rows, built.device))).requires_grad:
            with user_code():
                loss.backward()  # type: ignore[no-untyped-call]
        for name, was in buffers.items():
            built.tensor(name).data = was.clone()
        found = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in learning]
        return loss.item(), torch.cat([torch.zeros(1, device=built.device), *(each.flatten() for each in found)])

    return run
