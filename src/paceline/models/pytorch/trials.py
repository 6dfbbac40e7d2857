"""Experiments on a user's model. They change it, so run them in a fork or on a spare model."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.arrays import Indices
from paceline.errors import UserCodeError
from paceline.models.pytorch.built import BuiltModel, needs_an_argument
from paceline.models.pytorch.eager_optimisers import eager_step
from paceline.models.pytorch.in_step import within
from paceline.models.pytorch.inspection import attribute_digests, batch_norms, slice_dependent_layers
from paceline.models.pytorch.item_reader import Reader
from paceline.models.pytorch.losses import Loss
from paceline.models.pytorch.tensors import arrays_in, to_device
from paceline.models.pytorch.user_code import user_code

_STEPS = 12
_READING_SECONDS, _COMPARING_SECONDS, _MOST_SAMPLE_BYTES = 1.0, 2.0, 128 << 20
# Relative differences that rounding cannot explain: in the loss, in the gradient, and in both at half precision.
_LOSS, _GRADIENT, _HALF = 1e-4, 1e-2, 5e-2


class _Computed(NamedTuple):
    loss: float
    plain_sum: float  # of the slices' values
    gradient: Tensor  # flat
    is_counted: bool


Slices = Sequence[tuple[float, Any]]  # Each batch, with its share of the rows.
Run = Callable[[Slices, int], _Computed]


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


def effects_of_loss(built: BuiltModel, batch: Any) -> tuple[list[str], bool]:
    """Return the parameters that a forward pass writes to, and whether it calls `paceline.gather`."""
    written: list[str] = []
    (rehearsal := _Rehearsal()).begin(is_second_pass=False)
    with _recording_writes(built, list(built.parameters), written), within(whole_batch=rehearsal):
        built.loss(batch)
    return written, any(rehearsal.gathered)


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
            if scheduler and not needs_an_argument(scheduler.step):
                scheduler.step()
    return written + [name for name, now in attribute_digests(built).items() if now != attributes.get(name)]


@dataclass(frozen=True)
class SlicedBatch:
    """A sample of rows: as one batch, as that batch read again, and as slices with their shares of the rows."""

    whole: Any
    again: Any
    slices: list[tuple[float, Any]]

    @classmethod
    def of(cls, reader: Reader, indices: Indices) -> "SlicedBatch":
        """The slices are unequal, so that a plain mean of their losses is not right by chance."""
        rows = len(indices)
        edges = [0, rows // 5, rows // 2, rows] if rows >= 10 else [0, max(1, rows // 3), rows]
        spans = [indices[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]
        slices = [(len(span) / rows, reader.read(span, 0)) for span in spans]
        return cls(reader.read(indices, 0), reader.read(indices, 0, redraw=True), slices)


def read_samples(reader: Reader, indices: Indices, rows: int) -> list[SlicedBatch]:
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
    """Return "mean" if in every sample the slices add up to the whole, and otherwise why not: see `NOT_A_MEAN`.

    Return "unknown" if randomness prevents the comparison, and "not finite" if no sample has a finite loss.
    Gradients are compared too, since an untrained model gives all rows about the same loss, whatever their weights.
    """
    cudnn = torch.backends.cudnn
    was_enabled, cudnn.enabled = (
        cudnn.enabled,
        False,
    )  # By default it rounds to 10 bits, which would hide a class weight.
    try:
        # Try training mode first, without dropout and batch statistics. If that is still random, try eval mode.
        for names in [*slice_dependent_layers(built).values(), batch_norms(built.module)]:
            for name in names:
                built.module.get_submodule(name).training = False
        if (form := _classify_samples(built, samples)) == "unknown":
            built.set_training(False)
            form = _classify_samples(built, samples)
        return form
    finally:
        cudnn.enabled = was_enabled
        built.set_training(True)


def _classify_samples(built: BuiltModel, samples: Sequence[SlicedBatch]) -> str:
    if slice_dependent_layers(built) or batch_norms(built.module):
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


def _classify_sample(run: Run, sample: SlicedBatch, device: torch.device) -> str:
    with _OpWatcher() as watch:
        whole = run([(1.0, sample.whole)], 0)
    may_be_tf32 = device.type != "cpu" and torch.get_float32_matmul_precision() != "highest"
    limits = (_HALF, _HALF) if watch.is_half or may_be_tf32 else (_LOSS, _GRADIENT)
    if not (math.isfinite(whole.loss) and whole.gradient.isfinite().all()):
        return "not finite"
    if run([(1.0, sample.again)], 1).loss != whole.loss:
        return "unknown"
    sliced = run(sample.slices, 0)
    is_near = math.isclose(whole.loss, sliced.loss, rel_tol=limits[0], abs_tol=1e-6)
    if is_near and (whole.gradient - sliced.gradient).norm() <= limits[1] * whole.gradient.norm() + 1e-6:
        return "mean"
    if whole.is_counted:
        return "miscounted"
    return "sum" if whole.loss and math.isclose(whole.loss, sliced.plain_sum, rel_tol=limits[0]) else "coupled"


class _Rehearsal:
    """A `WholeBatch` among slices in one process. Once all have run, it gives them what they have gathered."""

    def __init__(self) -> None:
        self.gathered: list[list[Tensor]] = []  # by slice, and then by call
        self._wholes: Iterator[Tensor] | None = None

    def begin(self, is_second_pass: bool) -> None:
        if is_second_pass:
            self._wholes = (torch.cat(each) for each in zip(*self.gathered, strict=True))
        else:
            self.gathered.append([])

    def gather(self, tensor: Tensor) -> Tensor:
        if self._wholes is not None:
            return next(self._wholes)
        self.gathered[-1].append(tensor)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor


def _repeatable(built: BuiltModel) -> Run:
    """Return a function that computes slices with a seed as a cluster would, and leaves the buffers alone."""
    buffers = {name: built.tensor(name).clone() for name in built.buffer_names}
    learning = [each for each in built.parameters.values() if each.requires_grad]

    def losses(slices: Slices, seed: int, rehearsal: _Rehearsal, is_second_pass: bool) -> list[Loss]:
        found = []
        for _, rows in slices:
            built.seed("trial", seed)
            rehearsal.begin(is_second_pass)
            with within(whole_batch=rehearsal):
                found.append(built.counted_loss(to_device(rows, built.device)))
            for name, was in buffers.items():
                built.tensor(name).data = was.clone()
        return found

    def run(slices: Slices, seed: int) -> _Computed:
        built.module.zero_grad()
        found = losses(slices, seed, rehearsal := _Rehearsal(), False)
        if len(slices) > 1 and any(rehearsal.gathered):
            found = losses(slices, seed, rehearsal, True)
        count = sum(each.terms or 0 for each in found) or 1
        shares = (share if each.terms is None else 1 / count for (share, _), each in zip(slices, found, strict=True))
        terms = [each.value * share for each, share in zip(found, shares, strict=True) if each.terms != 0]
        if (loss := sum(terms, torch.zeros((), device=built.device))).requires_grad:
            with user_code():
                loss.backward()  # type: ignore[no-untyped-call]
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in learning]
        flat = torch.cat([torch.zeros(1, device=built.device), *(each.flatten() for each in gradients)])
        return _Computed(loss.item(), sum(each.value.item() for each in found), flat, found[0].terms is not None)

    return run
