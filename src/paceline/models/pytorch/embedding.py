"""Embeddings for any 64-bit ids. In training their rows live in tables; outside it, in the module."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.arrays import Floats, Ids, Indices
from paceline.embedding.index import distinct
from paceline.embedding.rules import RULES, Rule
from paceline.embedding.table import HashTable, TableSpec
from paceline.errors import InputError
from paceline.gpu import upload


class _TableModule(torch.nn.Module):
    ids: Tensor

    def __init__(self, sizes: tuple[int, ...], std: float, optimizer: Rule | None, padding_idx: int | None) -> None:
        super().__init__()
        if len(sizes) > 1:
            raise TypeError(f"A table has no size, since it grows. Write {type(self).__name__}({sizes[1]!r}).")
        (dim,) = sizes
        if isinstance(dim, bool) or not isinstance(dim, int) or dim < 1 or not 0 <= std < 1e37:
            raise ValueError(f"dim must be a whole number above 0 and std at least 0, not {dim!r} and {std!r}.")
        if optimizer is not None and type(optimizer) not in RULES.values():
            raise ValueError(f"optimizer must be a rule such as paceline.optim.Adagrad(lr=0.1), not {optimizer!r}.")
        self.dim, self.optimizer, self.padding_idx = dim, optimizer, padding_idx
        # Drawn like any layer's initial weights, so the model's seed decides it.
        self._spec = TableSpec(dim, float(std), int(torch.randint(2**62, (), device="cpu")))
        self.register_buffer("ids", torch.zeros(0, dtype=torch.uint64))
        self.rows = torch.nn.Parameter(torch.zeros(0, dim))  # In training, a placeholder for the table in an optimiser.
        self._source: Callable[[Ids, Indices], Tensor] | None = None  # Given distinct ids, and each use's place.

    def extra_repr(self) -> str:
        return f"{self.dim}"

    def _lookup(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Return each id's index among the distinct ids, their rows, and the padding's index if it occurs."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(
                f"A paceline.nn.{type(self).__name__} cannot be traced: the trace would hold the example's ids for "
                "good. Trace the layers after it, or copy its `rows` into a torch.nn.Embedding, whose index is an "
                "id's place in its `ids`."
            )
        if ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"ids must be integers, not {ids.dtype}: floats cannot tell large neighbours apart.")
        words = ids.cpu().view(torch.int64) if ids.dtype == torch.uint64 else ids.to("cpu", torch.int64)
        wanted, indices = distinct(np.ascontiguousarray(words.numpy().reshape(-1)).view(np.uint64))
        rows = self._source(wanted, indices) if self._source else self._own_rows(wanted)
        rows = upload(rows, self.rows.device).to(self.rows.dtype)
        padding = [] if self.padding_idx is None else np.flatnonzero(wanted == self.padding_idx % 2**64).tolist()
        return upload(indices, rows.device).view(ids.shape), rows, padding[0] if padding else None

    def _own_rows(self, wanted: Ids) -> Tensor:
        known, rows = self.ids.cpu().numpy(), torch.from_numpy(HashTable(self._spec, 0).read(wanted)).to(self.rows)
        indices = np.minimum(known.searchsorted(wanted), len(known) - 1)
        found = np.flatnonzero(known[indices] == wanted) if len(known) else indices[:0]
        if len(found) < len(wanted) and self.training and self.rows.requires_grad and torch.is_grad_enabled():
            warnings.warn("Outside paceline's training, an id that the table lacks cannot learn.", stacklevel=2)
        return rows.index_copy(0, torch.from_numpy(found).to(rows.device), self.rows[torch.from_numpy(indices[found])])

    def _loaded(self) -> tuple[Ids, Floats]:
        """Return the ids and rows that the module itself holds. Training starts from them."""
        ids = np.ascontiguousarray(self.ids.cpu().numpy()).astype(np.uint64, copy=False)
        if self.rows.shape != (len(ids), self.dim) or len(np.unique(ids)) < len(ids):
            raise InputError(
                f"A table has rows of shape {list(self.rows.shape)} for {len(np.unique(ids))} distinct ids. Give it "
                f'one row for each: table.load_state_dict({{"ids": ids, "rows": rows}}), with rows of [n, {self.dim}].'
            )
        return ids, self.rows.detach().float().cpu().numpy()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["key"] = self._spec.key

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        ids, rows = state.get(f"{prefix}ids"), state.get(f"{prefix}rows")
        if isinstance(ids, Tensor) and isinstance(rows, Tensor) and rows.shape == (len(ids), self.dim):
            self.ids, self.rows.data = self.ids.new_empty(len(ids)), self.rows.new_empty(rows.shape)
            self._spec = replace(self._spec, key=metadata.get("key", self._spec.key))
            if ids.is_floating_point():
                raise TypeError(f"{prefix}ids must be integers, not {ids.dtype}.")
            words = ids.cpu().numpy().astype(np.uint64)
            if (words[1:] < words[:-1]).any():  # A lookup needs them sorted.
                order = words.argsort()
                words, rows = words[order], rows[torch.from_numpy(order)]
            state = {**state, f"{prefix}ids": torch.from_numpy(words).to(ids.device), f"{prefix}rows": rows}
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Embedding(_TableModule):
    """Like torch.nn.Embedding, with no size: any int64 or uint64 is an id, and the table grows.

    An id's first values are uniform with deviation `std`. Its row is stepped, only when it is used, like
    the job's other parameters, or else by `optimizer`. The id `padding_idx` reads as zeros.
    """

    def __init__(
        self, dim: int, *size: int, std: float = 0.1, optimizer: Rule | None = None, padding_idx: int | None = None
    ) -> None:
        super().__init__((dim, *size), std, optimizer, padding_idx)

    def forward(self, ids: Tensor) -> Tensor:
        indices, rows, padding = self._lookup(ids)
        found = functional.embedding(indices, rows)
        return found if padding is None else found * (indices != padding).unsqueeze(-1)


class EmbeddingBag(_TableModule):
    """Like torch.nn.EmbeddingBag, on a table as `Embedding` has. `mode` is "mean", "sum" or "max"."""

    def __init__(
        self,
        dim: int,
        *size: int,
        mode: str = "mean",
        std: float = 0.1,
        optimizer: Rule | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__((dim, *size), std, optimizer, padding_idx)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        indices, rows, padding = self._lookup(ids)
        return functional.embedding_bag(
            indices,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
