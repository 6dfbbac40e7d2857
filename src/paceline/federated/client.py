"""A federated client, for rounds that you write yourself."""

import copy
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from paceline import machine
from paceline.arrays import Indices
from paceline.config import kinds
from paceline.errors import InputError
from paceline.federated.local_training import LocalTrainer, SingleRowBatch, default_loss
from paceline.kernels.keyed import key_for, permutation
from paceline.models.pytorch.tensors import to_device
from paceline.trainer.devices import count_gpus

_OPTIONS: dict[str, tuple[Any, kinds.Kind]] = {
    "no_models": (1, kinds.whole(1)),
    "batch_size": (32, kinds.whole(1)),
    "lr": (0.01, kinds.not_negative),
    "momentum": (0.0, kinds.number("a number of at least 0 and below 1", lambda value: 0 <= value < 1)),
    "local_epochs": (1, kinds.whole(1)),
    "percentile": (None, kinds.number("a number from 0 to 100", lambda value: 0 <= value <= 100)),
    "proximal": (0.0, kinds.not_negative),
    "seed": (0, kinds.whole(0)),
    "buffers": ("average", kinds.one_of("average", "local")),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """`update` is the trained state minus the global one. `epochs` has each epoch's loss, mean_norm and threshold."""

    update: dict[str, Tensor]
    rows: int
    threshold: float | None
    epochs: list[dict[str, Any]]


class Client:
    """Trains a copy of `model` on share `id` of the `no_models` consecutive shares of `dataset`.

    `config` may also have a `loss` of (model, batch) and a `device`. Other keys are yours, and are left alone.
    Percentile clipping steadies training, and gives no privacy.
    """

    def __init__(self, config: Mapping[str, Any], model: torch.nn.Module, dataset: Any, id: int = 0) -> None:
        given, self._options = dict(config if isinstance(config, Mapping) else vars(config)), {}
        for name, (default, kind) in _OPTIONS.items():
            try:
                self._options[name] = default if given.get(name) is None else kind(given[name])
            except ValueError as expected:
                raise InputError(f"The config's {name} is {given[name]!r}, but must be {expected}.") from None
        for name in given.keys() - _OPTIONS.keys():
            for meant in difflib.get_close_matches(str(name), _OPTIONS.keys() - given.keys(), 1, 0.85):
                log.warning("The config's %r is not used. Is it meant to be %r?", name, meant)
        if not isinstance(id, int | np.integer) or not 0 <= id < (count := self._options["no_models"]):
            raise InputError(
                f"id is {id!r}, but must be from 0 to no_models - 1, which is {self._options['no_models'] - 1}."
            )
        self._device = torch.device(given.get("device") or (machine.GPU_TYPE if count_gpus() else "cpu"))
        self.id, self._model, self._dataset = int(id), copy.deepcopy(model).to(self._device), dataset
        # A submodule left in eval mode, such as a frozen backbone, stays so. A whole model is put in training mode.
        in_eval = [each for each in self._model.modules() if model.training and not each.training]
        self._model.train()
        for each in in_eval:
            each.training = False
        self._rows = np.arange(len(dataset) * id // count, len(dataset) * (id + 1) // count)
        self._loss, self._rounds = given.get("loss") or default_loss, 0
        self.grad_norms: list[float] = []

    def local_train(self, global_model: torch.nn.Module | Mapping[str, Tensor]) -> Result:
        """Train from the global weights and return the update. The global model is not modified."""
        options = self._options
        start = dict(global_model if isinstance(global_model, Mapping) else global_model.state_dict())
        own = self._model.state_dict()
        for name in sorted(own.keys() | start.keys()):
            if name not in own or name not in start or own[name].shape != start[name].shape:
                raise InputError(f"The global model differs from this client's in {name}. Give both the same layers.")
        kept = self._local_buffers()
        self._model.load_state_dict(start | (kept if self._rounds else {}))
        self._rounds += 1
        keys = (
            key_for(options["seed"], "local", self.id, self._rounds, epoch) for epoch in range(options["local_epochs"])
        )
        local = LocalTrainer(
            self._model,
            self._loss,
            self._read,
            *(options[name] for name in ("batch_size", "lr", "momentum", "proximal")),
        )
        orders = [self._rows[permutation(key, len(self._rows))] for key in keys]
        try:
            epochs = local.epochs(orders, options["percentile"], self.grad_norms)
        except SingleRowBatch:
            if len(self._rows) > 1:
                raise
            log.warning("Client %d has one row, which is too few for batch normalisation.", self.id)
            self._model.load_state_dict(start | kept)
            epochs = local.epochs([each[:0] for each in orders], None, self.grad_norms)
        for number, epoch in enumerate(epochs, 1):
            log.info(
                "client %d, local epoch %d: mean norm %s, threshold %s",
                self.id,
                number,
                epoch["mean_norm"],
                epoch["threshold"],
            )
        if all(epoch["mean_norm"] is None for epoch in epochs):
            log.warning(
                "Client %d took no step: of its %d rows, none gave a finite gradient.", self.id, len(self._rows)
            )
        trained = {
            name: each.to(start[name].device) for name, each in self._model.state_dict().items() if name not in kept
        }
        update = {name: _difference(each, start[name]) for name, each in trained.items()}
        return Result(update, len(self._rows), epochs[-1]["threshold"], epochs)

    def state_dict(self) -> dict[str, Any]:
        """Return what a restarted client needs: its history of norms, its count of rounds, and any local buffers."""
        return {"grad_norms": list(self.grad_norms), "rounds": self._rounds, "buffers": self._local_buffers()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.grad_norms, self._rounds = list(state["grad_norms"]), state["rounds"]
        self._model.load_state_dict(state["buffers"], strict=False)

    def _local_buffers(self) -> dict[str, Tensor]:
        names = dict(self._model.named_buffers()).keys() if self._options["buffers"] == "local" else ()
        return {name: each.clone() for name, each in self._model.state_dict().items() if name in names}

    def _read(self, rows: Indices) -> Any:
        return to_device(default_collate([self._dataset[row] for row in rows.tolist()]), self._device)


def _difference(trained: Tensor, start: Tensor) -> Tensor:
    """Subtract, giving 0 for unchanged entries. Otherwise a mask's infinities would give NaN."""
    if trained.dtype == torch.bool:
        return trained.long() - start.long()
    return torch.where(trained == start, 0, trained - start) if trained.layout == torch.strided else trained - start
