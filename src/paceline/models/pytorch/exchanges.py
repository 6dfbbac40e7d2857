"""What `paceline.gather` and synchronised batch normalisation do in a step."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.tensors import to_array, to_tensor, widened
from paceline.ps.peers import ALONE, Peers
from paceline.transport.shared_sums import OutOfStep
from paceline.transport.sockets import ConnectionLost, GenerationChanged

Result = TypeVar("Result")

INTERRUPTIONS = (GenerationChanged, ConnectionLost)

_ROUNDING = 0.03  # Half precision, or another processor, stays within this share of a norm.


class Exchange:
    """A `WholeBatch` for a slice that is computed at once. The backward pass adds up all workers' gradients.

    The loss of a worker is not raised into the user's code, which goes on with its own rows. It is kept as the
    `interruption`, and the step is taken again.
    """

    def __init__(self, peers: Peers, is_stand_in: bool, is_expected: bool) -> None:
        """A stand-in is a row that a worker computes only to keep in step. It counts for nothing."""
        self._peers, self._is_stand_in, self._is_expected = peers, is_stand_in, is_expected
        self.interruption: BaseException | None = None
        self.on_interruption: Callable[[], None] = lambda: None
        self.uses, self.has_loss = 0, False
        self.results: list[Tensor] = []  # Those whose backward pass the other workers will wait for.
        self.is_recording = False  # Whether this pass only shows what is gathered, so that its loss means nothing.

    def gather(self, tensor: Tensor) -> Tensor:
        return self._exchanged(_Gathered, tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._exchanged(_Summed, tensor)

    def interrupt(self, interruption: BaseException) -> None:
        self.interruption, self._peers, self._is_stand_in = interruption, ALONE, False
        self.on_interruption()

    def _exchanged(self, function: Any, tensor: Tensor) -> Tensor:
        self._note_use()
        if self._peers.size == 1:
            return tensor
        result: Tensor = function.apply(tensor, self)
        self.results += [result] * result.requires_grad
        return result

    def _note_use(self) -> None:
        self.uses += 1
        if self._peers.size > 1 and not self._is_expected:
            raise InputError(
                "The loss calls paceline.gather now, but did not on a trial batch, so the workers are not connected "
                "for it. Call it in every step."
            )

    def _among_peers(self, exchange: Callable[[], Result]) -> Result:
        try:
            return exchange()
        except INTERRUPTIONS as interruption:
            self.interrupt(interruption)
            return exchange()

    def _total(self, tensor: Tensor) -> Tensor:
        def total() -> Array:
            own = to_array(widened(tensor))
            return self._peers.sum(np.zeros_like(own) if self._is_stand_in else own)

        return torch.from_numpy(self._among_peers(total)).to(tensor, copy=True)

    def _everyones(self, own: Sequence[Tensor]) -> tuple[list[Tensor], int]:
        """Return all workers' tensors by rank, and the place of this one's first. A stand-in's are left out."""

        def exchange() -> list[dict[str, Array]]:
            sent = () if self._is_stand_in else own
            return self._peers.gather({f"{at} {each.dtype}": to_array(each) for at, each in enumerate(sent)})

        by_rank, like, found = self._among_peers(exchange), own[0], []
        for arrays in by_rank:
            for at in range(len(arrays)):
                if (array := arrays.get(f"{at} {like.dtype}")) is None or array.shape[1:] != like.shape[1:]:
                    raise InputError(
                        f"paceline.gather got {like.dtype} of shape {list(like.shape)} on one slice, and another type "
                        "or shape on the next. Only the first axis may differ: pool the rest, or pad it to one size."
                    )
                found.append(to_tensor(array, like.dtype).to(like.device))
        return found, sum(map(len, by_rank[: self._peers.rank]))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, exchange: Exchange) -> Tensor:
        context.exchange = exchange
        return exchange._total(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(gradients[0], context.exchange), None  # type: ignore[no-untyped-call]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, exchange: Exchange) -> Tensor:
        every, place = exchange._everyones([tensor])
        context.exchange, context.shape = exchange, tensor.shape
        context.first = None if exchange._is_stand_in else sum(map(len, every[:place]))
        return torch.cat(every)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total: Tensor = _Summed.apply(gradients[0], context.exchange)  # type: ignore[no-untyped-call]
        if context.first is None:
            return total.new_zeros(context.shape), None
        return total[context.first : context.first + context.shape[0]], None


class TwoPassExchange(Exchange):
    """A `WholeBatch` for a slice that is computed in parts, of which only one is in memory at a time.

    A first pass over the parts records what each gathers. In the second, a part's own rows stand among all the
    recorded ones, and its loss is that of the whole batch. Each such loss counts for a share, which is right for the
    parameters that come after the gather. The gradient of the part's own rows comes from this loss alone, so `boost`
    undoes the share for them.
    """

    def __init__(self, peers: Peers, is_stand_in: bool, is_expected: bool) -> None:
        super().__init__(peers, is_stand_in, is_expected)
        self._recorded: list[list[Tensor]] = []  # by part, and then by call
        self._calls: list[tuple[list[Tensor], int]] = []  # Each call's tensors from all parts, and this one's first.
        self._part, self._call = 0, count()
        self._sketches: list[list[float]] = []
        self.boost = 1.0

    @property
    def parts(self) -> int:
        """The number of parts in the whole batch, in the second pass. Otherwise 0."""
        return len(self._calls[0][0]) if self._calls else 0

    def begin(self, part: int) -> None:
        self._part, self._call, self.is_recording, self.has_loss = part, count(), False, False
        if not self._calls:
            self._recorded.append([])

    def share_recordings(self) -> bool:
        """End the first pass. Return whether a second is needed."""
        if len({len(each) for each in self._recorded}) > 1:
            raise OutOfStep
        self._calls = [self._everyones(parts) for parts in zip(*self._recorded, strict=True)]
        return bool(self._calls)

    def sum(self, tensor: Tensor) -> Tensor:
        raise InputError("SyncBatchNorm needs all of a slice at once. Leave --exact and --micro-batch out.")

    def gather(self, tensor: Tensor) -> Tensor:
        self._note_use()
        if self.has_loss:
            raise InputError("With micro-batches or --exact, paceline.gather must come before loop.step.")
        if not self._calls:
            self._recorded[-1].append(tensor.detach().clone())
            self.is_recording = True
            return tensor
        if (call := next(self._call)) >= len(self._calls):
            raise OutOfStep
        every, first = self._calls[call]
        if self._is_stand_in:
            return torch.cat(every)
        place = first + self._part
        _check_repeated(tensor, every[place])
        if not tensor.requires_grad:
            return torch.cat(every)
        own = tensor.view_as(tensor)
        own.register_hook(lambda gradient: gradient * self.boost)  # type: ignore[no-untyped-call]
        whole = torch.cat([*every[:place], own, *every[place + 1 :]])
        whole.register_hook(lambda gradient: self._sketch(call, gradient))  # type: ignore[no-untyped-call]
        return whole

    def check_same_loss(self) -> None:
        """Raise unless all parts, on all workers, gave the gathered rows the same gradient."""
        own = {"sketches": np.array(self._sketches).reshape(-1, 3)}
        sketches = np.concatenate([each["sketches"] for each in self._among_peers(lambda: self._peers.gather(own))])
        for call in np.unique(sketches[:, 0]):
            norms, projections = sketches[sketches[:, 0] == call, 1:].T
            if max(np.ptp(norms), np.ptp(projections)) > _ROUNDING * norms.max() + 1e-12:
                raise InputError(
                    "With micro-batches or --exact, a loss that calls paceline.gather must be the same for all of "
                    "them: the loss of the whole batch. Gather all that it compares, and use no dropout after that."
                )

    def _sketch(self, call: int, gradient: Tensor) -> None:
        flat = widened(gradient).flatten() * self.boost
        signs = torch.arange(len(flat), dtype=torch.float64).square_().sin_().to(flat)
        if math.isfinite(norm := flat.norm().item()):
            self._sketches.append([call, norm, flat.dot(signs).item()])


def _check_repeated(now: Tensor, recorded: Tensor) -> None:
    if (
        now.shape != recorded.shape
        or (now.detach().double() - recorded.double()).norm() > _ROUNDING * recorded.double().norm()
    ):
        raise InputError(
            "With micro-batches or --exact, the loss runs twice, and paceline.gather got other values the second time. "
            "What it gathers must follow from the rows alone: not from an earlier gather, nor from a generator of "
            "your own."
        )
