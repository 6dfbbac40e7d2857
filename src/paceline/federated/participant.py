"""A client in a job's rounds, simulated or at a site: from a task to an update."""

import json
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from paceline.compiled.keyed import key_for, permutation
from paceline.federated import fused
from paceline.federated.accounting import Plan
from paceline.federated.clipping import Bound
from paceline.federated.models import Examples, Model
from paceline.federated.strategies import Tensors
from paceline.storage import replacing
from paceline.wire.codecs import Lossy, codec_named
from paceline.wire.message import Message

log = logging.getLogger(__name__)


class Participant:
    """What it remembers between rounds lies in `folder`: norms, local buffers, residuals and an adaptive bound."""

    def __init__(
        self, model: Model, index: int, examples: Callable[[], Examples], plan: Plan | None, folder: Path
    ) -> None:
        self._model, self._settings, self._index, self._examples = model, model.settings, index, examples
        self._plan, self._file = plan, folder / f"client-{index}.safetensors"

    @staticmethod
    def is_fused(model: Model, plan: Plan | None) -> bool:
        settings = model.settings
        plain = not settings.momentum and settings.strategy != "fedprox" and not settings.clip.startswith("percentile")
        plain = plain and settings.weight is None
        return model.is_layers and plain and settings.device == "cpu" and (plan is None or plan.unit == "client")

    def answer(self, task: Message) -> Message:
        settings, number, values = self._settings, task.get("round", int), dict(task.arrays)
        examples, before = self._examples(), self._recalled(number)
        keys = (key_for(settings.seed, "local", self._index, number, n) for n in range(settings.local_epochs))
        memory, orders = dict(before), [permutation(key, len(examples)) for key in keys]
        if self.is_fused(self._model, self._plan):
            assert examples.inputs is not None and examples.labels is not None  # noqa: PT018
            trained, loss = fused.train(values, examples.inputs, examples.labels, orders, settings.batch, settings.lr)
            figures = {"loss": loss}
        else:
            trained, figures = self._on_torch(values, examples, orders, number, memory)
        withheld = self._model.buffers if settings.buffers == "local" else []
        with np.errstate(invalid="ignore", over="ignore"):  # The coordinator sets aside what is not finite.
            update = {
                name: np.subtract(
                    trained[name], values[name], dtype=np.float64 if values[name].dtype.kind != "f" else None
                )
                for name in values
                if name not in withheld
            }
            update = {name: np.asarray(each, np.float32) for name, each in update.items()}
        if (codec := codec_named(task.get("compress", str))) is not None:
            for name, each in update.items():
                residual = np.nan_to_num(
                    memory.get(f"residual.{name}", np.zeros(each.size, np.float32)), posinf=0, neginf=0
                )
                update[name], memory[f"residual.{name}"] = (
                    Lossy(codec, residual).encode(each.reshape(-1), slice(None)),
                    residual,
                )
        self._remember(number, before, memory)
        if self._plan is not None:
            figures.pop("loss", None)
        said = {name: each for name, each in figures.items() if np.isfinite(each)}
        return Message("update", {"attempt": task.get("attempt", int), "client": self._index} | said, update)

    def with_own_buffers(self, values: Tensors) -> Tensors:
        return values | _buffers(self._recalled(sys.maxsize))

    def _on_torch(
        self, values: Tensors, examples: Examples, orders: list[Any], number: int, memory: Tensors
    ) -> tuple[Tensors, dict[str, float]]:
        from paceline.modules.source import seed_all, seed_for, user_code

        settings, module, plan = self._settings, self._model.module, self._plan
        module.load(values | _buffers(memory))
        seed_all(seed_for(settings.seed, "local", self._index, number))
        local = module.local(examples, number)
        with user_code():
            if plan is not None and plan.unit != "client":
                bound = Bound.named(settings.clip, settings.first_bound, plan.count_noise)
                assert bound is not None
                bound.value = began_at = memory["bound"].item() if "bound" in memory else bound.value
                units = _units(examples if plan.unit == "group" else replace(examples, groups=None))
                share = local.private_steps(plan, bound, units)
                memory["bound"] = np.array(bound.value)
                figures = {} if share is None else {"bound": began_at, "clipped_share": share}
                log.info("client %d, round %d: bound %.6g", self._index, number, bound.value)
            else:
                kind, _, figure = settings.clip.partition(":")
                history = memory.get("norms", np.empty(0)).tolist()
                epochs = local.epochs(orders, float(figure) if kind == "percentile" else None, history)
                memory |= {"norms": np.array(history, np.float64)} if kind == "percentile" else {}
                for epoch, record in enumerate(epochs, 1) if plan is None else ():
                    log.info("client %d, round %d, local epoch %d: %s", self._index, number, epoch, json.dumps(record))
                figures = {"loss": epochs[-1]["loss"]}
                if epochs[-1]["mean_norm"] is None:  # No step was finite, which must not pass for an update of zero.
                    return {name: np.full(each.shape, np.nan) for name, each in values.items()}, {}
        trained = module.values()
        memory |= {f"buffer.{name}": trained[name] for name in module.buffers if settings.buffers == "local"}
        return trained, figures

    def _recalled(self, number: int) -> Tensors:
        """A round that is taken again after a restart starts from what was known before it."""
        stored = safetensors.numpy.load_file(self._file) if self._file.exists() else {"round": np.array(0)}
        prefix = "after/" if stored["round"].item() < number else "before/"
        return {name.removeprefix(prefix): each for name, each in stored.items() if name.startswith(prefix)}

    def _remember(self, number: int, before: Tensors, after: Tensors) -> None:
        if after:
            stored = {
                f"{when}/{name}": each
                for when, own in (("before", before), ("after", after))
                for name, each in own.items()
            }
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._file) as file:
                file.write(safetensors.numpy.save(stored | {"round": np.array(number)}, {"format": "1"}))


def _buffers(memory: Tensors) -> Tensors:
    return {name.removeprefix("buffer."): each for name, each in memory.items() if name.startswith("buffer.")}


def _units(examples: Examples) -> list[Any]:
    if examples.groups is None:
        return list(np.arange(len(examples))[:, None])
    order = examples.groups.argsort(kind="stable")
    return np.split(order, np.unique(examples.groups[order], return_index=True)[1][1:])
