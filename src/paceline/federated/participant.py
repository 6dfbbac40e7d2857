"""A client in a job's rounds, simulated or at a site: from a task to an update."""

import json
import logging
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from paceline.errors import InputError, UserCodeError
from paceline.federated import fused, updates
from paceline.federated.clipping import Bound
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.stopping import Check, go_on
from paceline.federated.strategies import Tensors
from paceline.kernels.keyed import key_for, permutation
from paceline.storage import replacing
from paceline.transport.codecs import Codec, ErrorFeedback, codec_named
from paceline.transport.message import Message

_LONE_ROW = "it has one row, which is too few for batch normalisation"

log = logging.getLogger(__name__)


class Participant:
    """What it remembers between rounds lies in `folder`: norms, local buffers, residuals and an adaptive bound."""

    def __init__(
        self,
        model: FederatedModel,
        index: int,
        examples: Callable[[], Examples],
        plan: PrivacyPlan | None,
        folder: Path,
    ) -> None:
        self._model, self._settings, self._index, self._examples = model, model.settings, index, examples
        self._plan, self._file = plan, folder / f"client-{index}.safetensors"

    @staticmethod
    def is_fused(model: FederatedModel, plan: PrivacyPlan | None) -> bool:
        settings = model.settings
        plain = not settings.momentum and settings.strategy != "fedprox" and not settings.clip.startswith("percentile")
        plain = plain and settings.weight is None
        return model.is_layers and plain and settings.device == "cpu" and (plan is None or plan.unit == "client")

    def answer(self, task: Message, check: Check = go_on) -> Message:
        check()
        settings, number, values = self._settings, task.get("round", int), dict(task.arrays)
        examples, before = self._examples(), self._recalled(number)
        keys = (key_for(settings.seed, "local", self._index, number, n) for n in range(settings.local_epochs))
        memory, orders = dict(before), [permutation(key, len(examples)) for key in keys]
        heading = {"attempt": task.get("attempt", int), "client": self._index}
        if self.is_fused(self._model, self._plan):
            assert examples.inputs is not None and examples.labels is not None  # noqa: PT018
            rows = examples.inputs, examples.labels
            trained, loss = fused.train(values, *rows, orders, settings.batch, settings.lr, check)
            figures = {"loss": loss}
        else:
            from paceline.federated.local import LoneRow

            try:
                trained, figures = self._on_torch(values, examples, orders, number, memory, check)
            except (InputError, UserCodeError) as error:
                if isinstance(error, LoneRow) and len(examples) == 1:
                    return Message("withheld", heading | {"reason": _LONE_ROW})
                name = self._model.features["names"][self._index]
                raise type(error)(f"{name}, round {number}: {error}") from error
        update = self._update(trained, values, codec_named(task.get("compress", str)), memory)
        self._remember(number, before, memory)
        return Message("update", heading | self._to_tell(figures, examples), update)

    def with_own_buffers(self, values: Tensors) -> Tensors:
        return values | self._own_buffers(self._recalled(sys.maxsize))

    @property
    def _adds_noise(self) -> bool:
        return self._plan is not None and self._plan.unit != "client"

    def _update(self, trained: Tensors, values: Tensors, codec: Codec | None, memory: Tensors) -> Tensors:
        """A buffer is sent only if it has changed, and is never compressed, which could make a variance negative."""
        buffers = set(self._model.buffers)
        update = {name: updates.difference(trained[name], values[name]) for name in values if name not in buffers}
        for name, each in update.items() if codec else ():
            residual = memory.get(f"residual.{name}", np.zeros(each.size, np.float32))
            memory[f"residual.{name}"] = residual = np.nan_to_num(residual, posinf=0, neginf=0)
            update[name] = ErrorFeedback(codec, residual).encode(each.reshape(-1), slice(None))  # type: ignore[arg-type]
        starts = {name: values[name] for name in self._model.buffers} | self._model.unshared
        changed = [name for name in starts if name in trained and updates.has_changed(trained[name], starts[name])]
        for name in starts:
            memory.pop(f"buffer.{name}", None)
        sent = [name for name in changed if name in buffers and self._settings.buffers == "average"]
        memory |= {f"buffer.{name}": trained[name] for name in changed if name not in sent}
        for name in [name for name in sent if values[name].dtype.kind == "c"][:1]:
            raise InputError(f"The complex buffer {name} changes. Hold it as real numbers, with torch.view_as_real.")
        return update | {name: updates.buffers_update(trained[name], values[name]) for name in sent}

    def _to_tell(self, figures: dict[str, float], examples: Examples) -> dict[str, Any]:
        """Under privacy, only what has been noised."""
        if self._plan is not None:
            return {name: figures[name] for name in ("bound", "clipped_share") if name in figures}
        told: dict[str, Any] = {name: each for name, each in figures.items() if np.isfinite(each)}
        if examples.weights is not None and "loss" in told:  # So that it is a log loss, whatever the weights' scale.
            told["loss"] /= float(examples.weights.mean(dtype=np.float64)) or 1
        classes = self._model.scored_classes
        return told | ({"labels": examples.label_weights(classes)} if classes else {})

    def _own_buffers(self, memory: Tensors) -> Tensors:
        """Where the noise is added here, no buffer may carry one unit's values into the next round's gradients."""
        names = [name for name in memory if name.startswith("buffer.") and not self._adds_noise]
        return {name.removeprefix("buffer."): memory[name] for name in names}

    def _on_torch(
        self, values: Tensors, examples: Examples, orders: list[Any], number: int, memory: Tensors, check: Check
    ) -> tuple[Tensors, dict[str, float]]:
        from paceline.models.pytorch.source import seed_all, seed_for, user_code

        settings, module, plan = self._settings, self._model.module, self._plan
        module.load(values | self._own_buffers(memory))
        # Dropout's masks and a data set's draws go by position. Were they known, a row would show in all after it.
        secret = secrets.randbits(62) if self._adds_noise else None
        seed_all(seed_for(settings.seed, "local", self._index, number) if secret is None else secret)
        local = module.local(examples, number if secret is None else secret, check)
        with user_code():
            if plan is not None and self._adds_noise:
                bound = Bound.named(settings.clip, settings.first_bound, plan.count_noise)
                assert bound is not None
                bound.value = began_at = memory["bound"].item() if "bound" in memory else bound.value
                units = _units(examples if plan.unit == "group" else replace(examples, groups=None))
                share = local.private_steps(plan, bound, units)
                memory["bound"] = np.array(bound.value)
                log.info("client %d, round %d: bound %.6g", self._index, number, bound.value)
                return module.values(), {} if share is None else {"bound": began_at, "clipped_share": share}
            kind, _, figure = settings.clip.partition(":")
            history = memory.get("norms", np.empty(0)).tolist()
            epochs = local.epochs(orders, float(figure) if kind == "percentile" else None, history)
        memory |= {"norms": np.array(history, np.float64)} if kind == "percentile" else {}
        for epoch, record in enumerate(epochs, 1) if plan is None else ():
            log.info("client %d, round %d, local epoch %d: %s", self._index, number, epoch, json.dumps(record))
        if epochs[-1]["mean_norm"] is None:  # No step was finite, which must not pass for an update of zero.
            learned = values.keys() - set(module.buffers)
            return values | {name: np.full(values[name].shape, np.nan) for name in learned}, {}
        figures = {"loss": epochs[-1]["loss"], "skipped_steps": float(sum(each["skipped_steps"] for each in epochs))}
        return module.values(), figures | ({} if (first := epochs[0]["first_loss"]) is None else {"first_loss": first})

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


def _units(examples: Examples) -> list[Any]:
    if examples.groups is None:
        return list(np.arange(len(examples))[:, None])
    order = examples.groups.argsort(kind="stable")
    return np.split(order, np.unique(examples.groups[order], return_index=True)[1][1:])
