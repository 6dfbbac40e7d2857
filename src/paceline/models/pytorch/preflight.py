"""The trials that run before a user's model trains in slices, and the warnings that follow from them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paceline.arrays import Indices
from paceline.config.schema import Settings
from paceline.models.pytorch import trials
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import having
from paceline.models.pytorch.forking import TrialFailed, in_fork
from paceline.models.pytorch.inspection import slice_dependent_layers
from paceline.models.pytorch.item_reader import ItemReader
from paceline.models.pytorch.user_code import list_parts

_SAMPLE_ROWS, _MOST_SAMPLES = 16, 128

NOT_A_MEAN = {
    "sum": "is a sum over the rows, so a slice's is on another scale. Return the mean: reduction='mean'.",
    "coupled": "is not a mean over rows: its rows depend on each other, as with a mean over tokens, class weights or "
    "ignored targets, in-batch negatives, a root or a maximum over the batch, or a hook that clips a gradient. Compute "
    "a loss for each row alone (reduction='none'), and return its mean.",
}
_UNTESTED = {
    "unknown": "the model draws at random, keeps state, or uses the batch's statistics",
    "not finite": "the loss or its gradient was not finite on any of the samples that were tried",
}


def run_trials(
    built: BuiltModel, settings: Settings, features: dict[str, Any], indices: Indices, notify: Callable[[str], None]
) -> None:
    """Run the trials on these rows, and add their results to `features`. Whole batches in one process need none."""
    if not settings.workers and not settings.exact:
        return
    rows, tensors = min(_SAMPLE_ROWS, settings.batch, len(indices)), features["tensors"]
    is_sliced = _rows_per_loss(settings) < settings.batch and rows > 1
    reader = ItemReader(built.job, "data", settings.seed)
    samples = trials.read_samples(reader, indices[: rows * _MOST_SAMPLES if is_sliced else rows], rows)

    def attempt(trial: Callable[[], Any], what: str) -> Any:
        try:
            return in_fork(trial)
        except TrialFailed as error:
            notify(f"Warning: a trial could not tell {what}, since {error}. Run `paceline check` on this job.")
            return ()

    writes = partial(trials.written_by_loss, built, samples[0].whole)
    for name in attempt(writes, "whether the loss writes to a parameter"):
        tensors[name]["rewritten"] = True
    is_custom = features["custom_optimizer"] or features["custom_schedule"]
    if is_custom and not settings.allreduce and (settings.servers or settings.slack != 0):
        steps = partial(trials.written_by_optimiser, built, having(features, "learned"), having(features, "constant"))
        for name in attempt(steps, "which tensors the optimiser writes to"):
            if name in tensors:
                tensors[name]["stepped"] = True
            else:
                notify(
                    f"Warning: the optimiser or its schedule sets the model's {name}. They run on a server, so the "
                    "workers and the checkpoints will not see that. Register it as a buffer."
                )
    if is_sliced:
        form = attempt(partial(trials.classify_loss, built, samples), "whether the loss is a mean over rows")
        features["loss"] = form or None


def startup_warnings(built: BuiltModel, settings: Settings, features: dict[str, Any]) -> Iterator[str]:
    layers, rows_per_loss = slice_dependent_layers(built), _rows_per_loss(settings)
    unit = f"each grain of {settings.grain} rows" if settings.exact else "each worker's slice"
    if settings.workers > 1 and not settings.exact and layers:
        yield (
            f"Warning: the model's {' and '.join(layers)} will act on each worker's slice, so the result will not be "
            "that of one process. --exact gives one result on every cluster."
        )
    if settings.exact and "batch normalisation" in layers and rows_per_loss < settings.batch:
        yield (
            f"Warning: the model's batch normalisation will take its statistics from {unit}, not from the batch of "
            f"{settings.batch}. For more, raise --set grain=N."
        )
    if (form := features.get("loss")) in NOT_A_MEAN:
        yield (
            f"Warning: the loss will be computed on {unit}, not on the batch of {settings.batch}, so this run will "
            f"train another model than a plain loop. The loss {NOT_A_MEAN[form]} Or else train in one process, "
            "without --exact."
        )
    elif form in _UNTESTED:
        yield (
            f"The loss is computed on {unit}, so it must be a mean over rows. A trial could not test that, since "
            f"{_UNTESTED[form]}."
        )
    if features["custom_optimizer"] and settings.servers > 1 and not settings.allreduce:
        yield (
            f"One server will hold all dense tensors, since {features['optimizer']} is not PyTorch's own or has "
            "hooks, and so may couple them."
        )
    if features["optimizer_has_eval"]:
        yield (
            f"Warning: {features['optimizer']} has an eval() method, which paceline does not call. Scores and the "
            "saved model are of the weights that it trains on, not of those that eval() would give."
        )
    yield from _left_in_eval(built, set(having(features, "learned")))


def _rows_per_loss(settings: Settings) -> int:
    """Return about how many rows the loss sees at once."""
    if settings.exact:
        return settings.grain
    return settings.batch if settings.slack is None else settings.batch // max(1, settings.workers)


def _left_in_eval(built: BuiltModel, learned: set[str]) -> Iterator[str]:
    parts: list[str] = []
    for name, each in built.module.named_modules():
        if name and not each.training and not name.startswith(tuple(f"{part}." for part in parts)):
            parts.append(name)
    ids = {id(built.tensor(name)) for name in learned}
    learning = [name for name in parts if not ids.isdisjoint(map(id, built.module.get_submodule(name).parameters()))]
    if learning:
        yield (
            f"Warning: {list_parts(learning)} will learn in eval mode, with no dropout and fixed batch statistics, "
            "as the job's model left it. from_pretrained does that. If it is not meant, call .train() on the model "
            "before returning it."
        )
    if others := [name for name in parts if name not in learning]:
        yield f"{list_parts(others)} will stay in eval mode, as the job's model left it."
