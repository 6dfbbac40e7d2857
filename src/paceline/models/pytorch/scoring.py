"""Scoring held-out rows with a user's model, and the metrics that need the whole set."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.metrics.objectives import count_of
from paceline.metrics.ranking import auc
from paceline.metrics.scores import Scores
from paceline.models.pytorch.built import BuiltModel, check_metric_names
from paceline.models.pytorch.feeds import Rows
from paceline.models.pytorch.table_reader import columns_of
from paceline.models.pytorch.tensors import to_array, to_device, widened
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.trainer.job_type import Features
from paceline.user_job import Job, whole_set_metrics

_HIGHER_IS_BETTER = {"auc": True, "f1": True, "accuracy": True, "rmse": False, "mae": False, "loss": False}


def score(built: BuiltModel, rows: Rows, split: str, features: Features) -> Scores:
    """Return one batch's totals, and what the metrics over the whole set need of it."""
    skipped = len(rows.part) - rows.size
    if not rows.size:
        return Scores.of_totals({}, skipped=skipped)
    batch = to_device(rows.batch, built.device)
    seed_all(seed_for(built.base_seed, split, rows.part.step))
    with built.evaluating():
        loss, count = built.counted_loss(batch).totals(rows.size)
        totals = {"loss": loss, count_of("loss"): count} | built.metric_totals(batch, rows.size) | {"rows": rows.size}
        scores = Scores.of_totals(totals, skipped=skipped)
        if not whole_set_metrics(built.job):
            return scores
        outputs = {"predictions": predictions_of(built, batch), "targets": _targets(built.job, batch, features)}
    return replace(scores, outputs=outputs | {"number": np.array([rows.part.step])})


def predictions_of(built: BuiltModel, batch: Any) -> Array:
    assert built.job.predict is not None
    with user_code():
        return _as_array(built.job.predict(built.module, batch), "predict")


def _targets(job: Job, batch: Any, features: Features) -> Array:
    with user_code():
        if job.target is None and (columns := columns_of(features)):
            return _as_array(batch[columns.label].long(), "target")
        assert job.target is not None
        return _as_array(job.target(batch), "target")


def _as_array(given: Any, field: str) -> Array:
    if not isinstance(given, Tensor | np.ndarray) or not given.ndim:
        raise InputError(f"The job's {field} returned a {type(given).__name__}, but must return a tensor with rows.")
    return to_array(widened(torch.as_tensor(given))).copy()


def measure(job: Job, outputs: list[dict[str, Array]]) -> dict[str, float | None]:
    """Return each metric of the whole set. A torchmetrics object is given one batch after another."""
    ordered = sorted(outputs, key=lambda each: each["number"][0])
    batches, figures = [(each["predictions"], each["targets"]) for each in ordered], dict[str, float]()
    for name, metric in whole_set_metrics(job).items():
        with user_code():
            if hasattr(metric, "update") and hasattr(metric, "compute"):
                found = _of_metric_object(copy.deepcopy(metric).cpu(), batches)
            elif callable(metric):
                found = metric(*map(torch.from_numpy, _joined(batches)))
            else:
                found = _built_in(metric, *_joined(batches))
        for key, value in found.items() if isinstance(found, Mapping) else [(None, found)]:
            try:
                figures[name if key is None else f"{name}_{key}"] = math.nan if value is None else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"The job's metric {name} must give one number, or a dict of numbers.") from None
    check_metric_names(figures)
    return {name: figure if math.isfinite(figure) else None for name, figure in figures.items()}


def direction_of(job: Job, best_by: str) -> str:
    """Return `best_by` in the form max:NAME or min:NAME."""
    if best_by.startswith(("max:", "min:")):
        return best_by
    metric = whole_set_metrics(job).get(best_by, best_by)
    is_higher = getattr(metric, "higher_is_better", None)
    if is_higher is None:
        is_higher = _HIGHER_IS_BETTER.get(metric if isinstance(metric, str) else best_by)
    if is_higher is None:
        raise InputError(f"--best-by must say which way {best_by} improves. Write max:{best_by} or min:{best_by}.")
    return f"{'max' if is_higher else 'min'}:{best_by}"


def _of_metric_object(metric: Any, batches: list[tuple[Array, Array]]) -> Any:
    metric.reset()
    for batch in batches:
        metric.update(*(torch.from_numpy(each.copy()) for each in batch))
    return metric.compute()


def _joined(batches: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    try:
        predictions, targets = map(np.concatenate, zip(*batches, strict=True))
    except ValueError:
        raise InputError(
            "The job's predict and target must give the same shape in every batch, but for the rows. Flatten them."
        ) from None
    return predictions, targets


def _built_in(name: str, predictions: Array, targets: Array) -> float | None:
    """Predictions are numbers; or probabilities, or a score for each class; or for accuracy and F1, the classes."""
    has_classes = predictions.ndim == 2 and predictions.shape[1] > 1 and name not in ("rmse", "mae")
    if (len(predictions) if has_classes else predictions.size) != targets.size:
        raise InputError(
            f"{name} got predictions of shape {list(predictions.shape)} and targets of shape {list(targets.shape)}. "
            "Give one target for each prediction."
        )
    targets, predictions = targets.reshape(-1), predictions if has_classes else predictions.reshape(-1)
    if not np.isfinite(predictions).all():
        return None
    if name in ("rmse", "mae"):
        errors = np.abs(predictions.astype(np.float64) - targets)
        return float(errors.mean() if name == "mae" else np.sqrt(np.square(errors).mean()))
    is_score = predictions.dtype.kind == "f"
    classes = predictions.shape[1] if has_classes else 2 if is_score or name == "auc" else None
    if classes is not None and not np.isin(targets, range(classes)).all():
        raise InputError(f"{name} takes targets from 0 to {classes - 1}. Leave the others out in predict and target.")
    if name == "auc":
        scores = _softmax(predictions).T if has_classes else [predictions] * 2
        areas = [auc(scores[each], targets == each) for each in range(classes == 2, classes or 0)]
        return float(np.mean(defined)) if (defined := [area for area in areas if area is not None]) else None
    if is_score and not has_classes and not 0 <= predictions.min() <= predictions.max() <= 1:
        raise InputError(f"{name} takes probabilities, but predict gave a value beyond 0 to 1. Apply a sigmoid.")
    chosen = predictions.argmax(axis=1) if has_classes else predictions > 0.5 if is_score else predictions
    if name == "accuracy":
        return float((chosen == targets).mean())
    present = np.union1d(chosen, targets)
    counted = [1] if (classes or present.max() + 1) <= 2 else present  # With more classes, it is their mean.
    sizes = [
        ((chosen == each) & (targets == each)).sum() * 2 / max(1, (chosen == each).sum() + (targets == each).sum())
        for each in counted
    ]
    return float(np.mean(sizes))


def _softmax(scores: Array) -> Array:
    """Probabilities stay as they are."""
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02):
        return scores
    return torch.from_numpy(scores).double().softmax(1).numpy()
