"""One slice's passes through a user's model, and the gradient that they add up to."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.arrays import Array, Ids
from paceline.embedding.repeats import summed_by_id
from paceline.errors import InputError
from paceline.metrics.objectives import count_of
from paceline.metrics.scores import NOT_FINITE
from paceline.models.pytorch.exchanges import Exchange, TwoPassExchange
from paceline.models.pytorch.feeds import Rows
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.losses import Loss
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.tensors import to_array, widened
from paceline.ps.allreduce import COUNT_UNIT
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.peers import ALONE
from paceline.ps.store import Store
from paceline.trainer.device_sums import DeviceSum
from paceline.trainer.gradient_sums import GradientSum

_NOT_A_COUNT = (
    "The loss came as a pair whose second value is below 1. A pair means (sum, count), so the loss is divided by that. "
    "That is right for a sum of weights. If it is a metric, return the loss alone, and pass that to paceline.log."
)


class TableRead(NamedTuple):
    table: str
    ids: Ids  # distinct
    rows: Tensor
    places: Array  # of every id that was asked for, among those


class SliceStep:
    """Call `add` with the loss of each of the `passes`, and then `push`. A loop may do that several times in a step.

    In fixed point, workers push sums over rows and the shard divides. In floats, they push shares of the batch's mean.
    """

    def __init__(
        self,
        settings: ModuleSettings,
        spec: ModelSpec,
        writes: ForwardWrites,
        store: Store,
        piece: Slice,
        rows: list[Rows],
    ) -> None:
        self._settings, self._spec, self._writes, self._store = settings, spec, writes, store
        self.piece, self._parts, self.rows = piece, rows, rows[0]
        self.good_rows = sum(each.size for each in rows) if piece else 0
        peers = ALONE if settings.slack is None else store.peers  # Under async, a slice is a whole batch.
        self.exchange = (TwoPassExchange if settings.is_split else Exchange)(peers, not piece, spec.lockstep)
        self.lookups: list[TableRead] = []
        self.logged: dict[str, float] = {}  # by the current pass
        self.totals = {"rows": float(self.good_rows), "loss": 0.0, count_of("loss"): 0.0, NOT_FINITE: 0.0}
        self._logged_sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._is_last_part, self._may_push = False, False
        self._learned: Mapping[str, Tensor] = {}
        self._loss = self._terms = self._count = 0.0
        self._start_gradient()

    @property
    def is_last(self) -> bool:
        """Whether this pass completes the gradient, as far as it has run."""
        return self._is_last_part and not self.exchange.is_recording

    def passes(self) -> Iterator[Rows]:
        """Yield each part of the slice, and then each once more if the first passes only recorded what they gather."""
        yield from self._each_part()
        if isinstance(self.exchange, TwoPassExchange) and self.exchange.share_recordings():
            self.raise_interruption()
            yield from self._each_part()

    def raise_interruption(self) -> None:
        if self.exchange.interruption is not None:
            raise self.exchange.interruption

    def add(self, loss: Loss, learned: Mapping[str, Tensor]) -> float:
        """Run the backward pass, and keep the gradients of these parameters. Return the loss that counts, or 0."""
        exchange, rows, self._learned = self.exchange, self.rows, learned
        exchange.has_loss = True
        if exchange.is_recording or exchange.interruption is not None:
            self._writes.undo()
            return 0.0
        self._backward(loss)
        if not self.piece:
            self._writes.undo()
            return 0.0
        total, count = loss.totals(rows.size)
        if 0 < count < 1 < rows.size:
            warnings.warn(_NOT_A_COUNT, stacklevel=1)
        if not math.isfinite(total) and self._settings.skip_non_finite:
            self._is_finite, total, count = False, 0.0, 0.0
        self._loss, self._terms = self._loss + total, self._terms + count
        if loss.terms and self._is_whole:  # It has been divided already.
            count = self.piece.size
        self._count += round(count * COUNT_UNIT) / COUNT_UNIT if self._settings.exact else count
        self._keep_gradients()
        return total

    def push_early(self, name: str, parameter: Tensor) -> None:
        """Push a gradient as soon as it is complete, while the backward pass continues."""
        if not self._may_push or name not in self._learned:
            return
        if name in self._pushed:
            raise InputError(
                f"{name} got a gradient twice in one step. The loss must not call backward, and "
                "torch.utils.checkpoint needs use_reentrant=False."
            )
        self._push(name, self._with_earlier(name, _pop_gradient(parameter)))

    def push(self) -> None:
        """Push all that has not been pushed. The next pass then starts another gradient."""
        store = self._store
        if isinstance(self.exchange, TwoPassExchange) and self.exchange.parts:
            self.exchange.check_same_loss()
        self.raise_interruption()
        for name, parameter in self._learned.items():
            if parameter.grad is not None and self.piece:
                self._push(name, self._with_earlier(name, _pop_gradient(parameter)))
            parameter.grad = None
        for name, total in self._float_sums.items():
            self._push(name, total)
        for name, exact in self._exact_sums.items():
            store.push(name, exact.total)
        for name, values in self._extremes.items():
            store.push(name, values.reshape(-1))
        for name, gradients in self._tables.items():
            if self._spec.counts_sightings:
                store.sight(name, summed_by_id(self._sightings[name])[1][:, 0])
            ids, sums = summed_by_id(gradients)
            store.push(name, sums.astype(self._spec.gradient_dtype, copy=False), ids)
        if self._count != self.good_rows or not self._is_finite:
            store.count(self._count if self._is_finite else math.nan)
        self.totals[NOT_FINITE] += not self._is_finite
        self.totals |= {"loss": self._loss, count_of("loss"): self._terms}
        self._start_gradient()

    def mean_logged(self) -> dict[str, float]:
        return {name: float(total / rows) for name, (total, rows) in self._logged_sums.items() if rows}

    @property
    def _is_whole(self) -> bool:
        """Whether one pass covers the batch. It then divides by the count itself, with the bits of a plain loop."""
        return len(self.rows.part) == self.piece.size and not self._settings.exact

    def _start_gradient(self) -> None:
        self._is_finite, self._loss, self._terms = True, 0.0, 0.0
        self._count = 0.0  # What the gradients that are pushed have yet to be divided by.
        self._pushed: set[str] = set()
        self._float_sums: dict[str, Tensor] = {}
        self._exact_sums: dict[str, GradientSum | DeviceSum] = {}
        self._extremes: dict[str, Array] = {}
        self._tables: dict[str, list[tuple[Ids, Array]]] = defaultdict(list)
        self._sightings: dict[str, list[tuple[Ids, Array]]] = defaultdict(list)

    def _each_part(self) -> Iterator[Rows]:
        parts = [each for each in self._parts if each.size]
        for number, self.rows in enumerate(parts):
            self._is_last_part, self.lookups = number == len(parts) - 1, []
            self.logged.clear()
            if isinstance(self.exchange, TwoPassExchange):
                self.exchange.begin(number)
            yield self.rows
            self.raise_interruption()
            for name, value in () if self.exchange.is_recording else self.logged.items():
                self._logged_sums[name] += value * self.rows.size, self.rows.size

    def _backward(self, loss: Loss) -> None:
        exchange, size, rows = self.exchange, self.piece.size, self.rows.size
        awaited, exchange.results = exchange.results, []
        is_empty = not loss.value.requires_grad or (loss.terms == 0 and math.isnan(loss.value.item()))
        is_needed = bool(awaited) if is_empty else bool(self.piece or exchange.uses)
        if not is_needed:
            return
        if is_empty:
            # The other workers wait for this one's part of the backward pass, and theirs may reach its rows.
            weighed = sum((each.flatten()[:0].sum() for each in awaited), loss.value.new_zeros(()))
        elif loss.terms and self._is_whole:
            weighed = loss.mean()
        else:
            # Passing the weight to `backward` would give the same bits, but would import sympy.
            weighed = loss.value * ((rows if loss.terms is None else 1) / (1 if self._settings.exact else size))
        if isinstance(exchange, TwoPassExchange):
            exchange.boost = size / rows if loss.terms is None else exchange.parts
        # Sums must start in the same order on every worker, so none may come between the exchanges.
        self._may_push = self.is_last and not (self._settings.exact or exchange.uses or is_empty)
        # Between passes the sum is held here, where no zero_grad reaches it. Autograd adds to it with no copy.
        for name, parameter in self._learned.items() if self._float_sums else ():
            if name in self._float_sums and parameter.grad is None and self._float_sums[name].dtype == parameter.dtype:
                parameter.grad = self._float_sums.pop(name)
        try:
            weighed.backward()  # type: ignore[no-untyped-call]
        finally:
            self._may_push = False

    def _keep_gradients(self) -> None:
        part, bits = self.rows.part, self._spec.fixed_point_bits
        for name, parameter in self._learned.items() if self._settings.is_split else ():
            if parameter.grad is not None:
                self._keep(name, _pop_gradient(parameter))
        for name, change in self._writes.extract(part, len(part) / (1 if bits else part.size), self._extremes):
            self._keep(name, change)
        for name, ids, found, places in self.lookups:
            if found.grad is not None and self._passes_check(found.grad):
                (total := GradientSum(name, bits, None)).add(found.grad.numpy())
                self._tables[name].append((ids, total.total))
                if self._spec.counts_sightings:
                    self._sightings[name].append((ids, np.bincount(places, None, len(ids)).astype(np.uint32)[:, None]))

    def _keep(self, name: str, gradient: Tensor) -> None:
        if (bits := self._spec.fixed_point_bits) is None:
            self._float_sums[name] = self._with_earlier(name, gradient)
        elif self._passes_check(gradient):
            total = self._exact_sums.setdefault(name, (GradientSum if gradient.is_cpu else DeviceSum)(name, bits, None))
            total.add((to_array(gradient) if gradient.is_cpu else gradient).reshape(-1))  # type: ignore[arg-type]

    def _with_earlier(self, name: str, gradient: Tensor) -> Tensor:
        return self._float_sums.pop(name).add_(gradient) if name in self._float_sums else gradient

    def _push(self, name: str, gradient: Tensor) -> None:
        self._pushed.add(name)
        if self._passes_check(gradient):
            self._store.push(name, gradient)  # type: ignore[arg-type]

    def _passes_check(self, gradient: Tensor) -> bool:
        """What is not finite is never pushed, since compression would carry it over to the next steps."""
        if self._settings.skip_non_finite and self._is_finite:
            self._is_finite = math.isfinite(gradient.sum().item())
        return self._is_finite


def _pop_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return widened(gradient.to_dense() if gradient.is_sparse else gradient)
