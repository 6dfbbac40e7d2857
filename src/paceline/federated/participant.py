"""One client's side of a round, in a simulation or at a site: it gets a task, trains, and returns an update."""

import json
import logging
import math
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from paceline.errors import InputError, UserCodeError
from paceline.federated import fused, scaffold, updates
from paceline.federated.clipping import ClipBound
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.requests import withheld
from paceline.federated.stopping import StopCheck, never_stop
from paceline.federated.strategies import CONTROL, Tensors
from paceline.kernels.keyed import key_for, permutation
from paceline.metrics.objectives import Regression
from paceline.storage import replacing
from paceline.transport.codecs import Codec, ErrorFeedback, codec_named
from paceline.transport.message import Message

_SINGLE_ROW = "it has one row, which is too few for batch normalisation"

log = logging.getLogger(__name__)


class _TooFewRows(Exception):
    """The client cannot train at all, though others can."""


class Participant:
    """`folder` keeps its state between rounds: norms, local buffers, residuals, control variates and a bound."""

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
        plain = plain and settings.weight is None and settings.precision == "fp32"
        return model.is_dense and plain and settings.device == "cpu" and (plan is None or plan.unit == "client")

    def train_round(self, task: Message, check: StopCheck = never_stop) -> Message:
        check()
        settings, number = self._settings, task.get("round", int)
        values = {name: each for name, each in task.arrays.items() if not name.startswith(CONTROL)}
        examples, before = self._examples(), self._load_state(number)
        state, correction = dict(before), None
        if settings.strategy == "scaffold":
            correction = scaffold.correction(task, self._index, settings.control_weight, state)
        try:
            trained, figures = self._train(values, examples, number, state, check, correction)
        except _TooFewRows:
            return withheld(task, _SINGLE_ROW)
        if correction is not None:
            trained |= scaffold.new_controls(task, trained, correction, figures.pop("steps") * settings.lr, state)
        update = self._update(trained, dict(task.arrays), codec_named(task.get("compress", str)), state)
        self._save_state(number, before, state)
        return Message(
            "update", {"attempt": task.get("attempt", int)} | self._metrics_to_send(figures, examples), update
        )

    def train_alone(self, values: Tensors, check: StopCheck = never_stop) -> Tensors:
        """Return the weights after the local epochs. Nothing is sent or saved."""
        try:
            trained = self._train(values, self._examples(), 0, {}, check, None)[0]
        except _TooFewRows:
            return values
        return {name: np.ascontiguousarray(trained[name]).reshape(each.shape) for name, each in values.items()}

    def _train(
        self, values: Tensors, examples: Examples, number: int, state: Tensors, check: StopCheck,
        correction: Tensors | None,
    ) -> tuple[Tensors, dict[str, float]]:  # fmt: skip
        """Return the trained weights, and figures of the training. With a `correction`, those include its `steps`."""
        settings, objective = self._settings, self._model.objective
        keys = (key_for(settings.seed, "local", self._index, number, n) for n in range(settings.local_epochs))
        orders = [permutation(key, len(examples)) for key in keys]
        if self.is_fused(self._model, self._plan):
            assert examples.inputs is not None and examples.labels is not None  # noqa: PT018
            labels = objective.standardised(examples.labels) if isinstance(objective, Regression) else examples.labels
            how = settings.batch, settings.lr, check, correction
            trained, loss = fused.train(values, examples.inputs, labels, orders, *how)
            steps = len(orders) * math.ceil(len(examples) / settings.batch)
            figures = {"loss": loss} | ({} if correction is None else {"steps": steps})
            if isinstance(objective, Regression):  # Its health is judged against always predicting the pooled mean.
                figures["first_loss"] = float(np.square(labels, dtype=np.float64).mean() / 2)
            return trained, figures
        from paceline.federated.local_training import SingleRowBatch

        try:
            return self._train_with_torch(values, examples, orders, number, state, check, correction)
        except (InputError, UserCodeError) as error:
            if isinstance(error, SingleRowBatch) and len(examples) == 1:
                raise _TooFewRows from None
            raise type(error)(f"{self._model.features['names'][self._index]}, round {number}: {error}") from error

    def with_local_buffers(self, values: Tensors) -> Tensors:
        return values | self._local_buffers(self._load_state(sys.maxsize))

    @property
    def _adds_noise(self) -> bool:
        return self._plan is not None and self._plan.unit != "client"

    def _update(self, trained: Tensors, values: Tensors, codec: Codec | None, state: Tensors) -> Tensors:
        """Build the update. Only changed buffers are sent, uncompressed, so that no variance turns negative."""
        buffers = set(self._model.buffers)
        update = {name: updates.difference(trained[name], values[name]) for name in values if name not in buffers}
        for name, each in update.items() if codec else ():
            residual = state.get(f"residual.{name}", np.zeros(each.size, np.float32))
            state[f"residual.{name}"] = residual = np.nan_to_num(residual, posinf=0, neginf=0)
            update[name] = ErrorFeedback(codec, residual).encode(each.reshape(-1), slice(None))  # type: ignore[arg-type]
        starts = {name: values[name] for name in self._model.buffers} | self._model.unshared
        changed = [name for name in starts if name in trained and updates.has_changed(trained[name], starts[name])]
        for name in starts:
            state.pop(f"buffer.{name}", None)
        sent = [name for name in changed if name in buffers and self._settings.buffers == "average"]
        state |= {f"buffer.{name}": trained[name] for name in changed if name not in sent}
        for name in [name for name in sent if values[name].dtype.kind == "c"][:1]:
            raise InputError(f"The complex buffer {name} changes. Hold it as real numbers, with torch.view_as_real.")
        return update | {name: updates.buffer_update(trained[name], values[name]) for name in sent}

    def _metrics_to_send(self, figures: dict[str, float], examples: Examples) -> dict[str, Any]:
        """Return the metrics to send with the update. Under privacy, those are only the noisy ones."""
        if self._plan is not None:
            return {name: figures[name] for name in ("bound", "clipped_share") if name in figures}
        metrics: dict[str, Any] = {name: each for name, each in figures.items() if np.isfinite(each)}
        if examples.weights is not None and "loss" in metrics:  # Divide out the weights' scale, to get a log loss.
            metrics["loss"] /= float(examples.weights.mean(dtype=np.float64)) or 1
        classes = self._model.scored_classes
        return metrics | ({"labels": examples.label_weights(classes)} if classes else {})

    def _local_buffers(self, state: Tensors) -> Tensors:
        """Return the local buffers. DP-SGD keeps none, since they could leak a row into later gradients."""
        names = [name for name in state if name.startswith("buffer.") and not self._adds_noise]
        return {name.removeprefix("buffer."): state[name] for name in names}

    def _train_with_torch(
        self, values: Tensors, examples: Examples, orders: list[Any], number: int, state: Tensors, check: StopCheck,
        correction: Tensors | None,
    ) -> tuple[Tensors, dict[str, float]]:  # fmt: skip
        from paceline.models.pytorch.user_code import seed_for, user_code

        settings, module, plan = self._settings, self._model.module, self._plan
        module.load(values | self._local_buffers(state))
        # Random draws depend on a row's position. With a known seed, adding one row would affect all later ones.
        secret = secrets.randbits(62) if self._adds_noise else None
        module.seed(seed_for(settings.seed, "local", self._index, number) if secret is None else secret)
        local = module.trainer(examples, number if secret is None else secret, check, correction)
        steps = plan.steps_per_round if plan and self._adds_noise else sum(map(local.steps_in, orders))
        counted: dict[str, float] = {} if correction is None else {"steps": steps}
        with user_code():
            if plan is not None and self._adds_noise:
                bound = ClipBound.parse(settings.clip, settings.first_bound, plan.count_noise)
                assert bound is not None
                bound.value = start_bound = state["bound"].item() if "bound" in state else bound.value
                units = _units(examples if plan.unit == "group" else replace(examples, groups=None))
                share = local.private_steps(plan, bound, units)
                state["bound"] = np.array(bound.value)
                log.info("client %d, round %d: bound %.6g", self._index, number, bound.value)
                clipping = {} if share is None else {"bound": start_bound, "clipped_share": share}
                return module.values(), counted | clipping
            kind, _, percentile = settings.clip.partition(":")
            history = state.get("norms", np.empty(0)).tolist()
            epochs = local.epochs(orders, float(percentile) if kind == "percentile" else None, history)
        state |= {"norms": np.array(history, np.float64)} if kind == "percentile" else {}
        for epoch, record in enumerate(epochs, 1) if plan is None else ():
            log.info("client %d, round %d, local epoch %d: %s", self._index, number, epoch, json.dumps(record))
        if epochs[-1]["mean_norm"] is None:  # No step was finite. Send NaN, since zeros would look like an update.
            learned = values.keys() - set(module.buffers)
            return values | {name: np.full(values[name].shape, np.nan) for name in learned}, counted
        figures = {"loss": epochs[-1]["loss"], "skipped_steps": float(sum(each["skipped_steps"] for each in epochs))}
        figures |= counted
        return module.values(), figures | ({} if (first := epochs[0]["first_loss"]) is None else {"first_loss": first})

    def _load_state(self, number: int) -> Tensors:
        """Return the state from before round `number`, even if that round ran once before a restart."""
        stored = safetensors.numpy.load_file(self._file) if self._file.exists() else {"round": np.array(0)}
        prefix = "after/" if stored["round"].item() < number else "before/"
        return {name.removeprefix(prefix): each for name, each in stored.items() if name.startswith(prefix)}

    def _save_state(self, number: int, before: Tensors, after: Tensors) -> None:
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
