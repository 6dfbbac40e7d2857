"""The trials that run before a user's model trains in slices, and the warnings that follow from them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paceline.errors import InputError
from paceline.kernels.keyed import key_for, permutation
from paceline.models.pytorch import trials
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import having
from paceline.models.pytorch.feeds import Feed
from paceline.models.pytorch.forking import TrialFailed, in_fork
from paceline.models.pytorch.inspection import batch_norms, slice_dependent_layers
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.sync_batch_norm import synchronised_layers
from paceline.models.pytorch.user_code import list_parts, part_name

_SAMPLE_ROWS, _MOST_SAMPLES = 16, 128

NOT_A_MEAN = {
    "sum": "is a sum over the rows, so a slice's is on another scale. Return the mean: reduction='mean'.",
    "coupled": "is not a mean over rows. For a mean over tokens, or with class weights or ignored targets, return "
    "(sum, count), as paceline.token_loss does. If its rows depend on each other, as with in-batch negatives or a root "
    "or a maximum over the batch, take them from paceline.gather. A hook that clips a gradient has this effect too.",
    "miscounted": "is (sum, count), but the slices' sums and counts do not add up to those of the whole batch. Count "
    "exactly the terms that are summed: a causal language model never predicts its first label. Multiply any other "
    "term, such as a penalty on the weights, by the count.",
}
_UNTESTED = {
    "unknown": "the model draws at random, keeps state, or uses the batch's statistics",
    "not finite": "the loss or its gradient was not finite on any of the samples that were tried",
}


def run_trials(
    built: BuiltModel, settings: ModuleSettings, features: dict[str, Any], feed: Feed, notify: Callable[[str], None]
) -> None:
    """Run the trials, and add their results to `features`. Whole batches in one process need none."""
    if not settings.workers and not settings.is_split:
        return
    reader, items = feed.sampler(_SAMPLE_ROWS * _MOST_SAMPLES)
    # Sample the whole data set, since it may be sorted by label or length.
    indices, tensors = permutation(key_for(settings.seed, "trial"), items), features["tensors"]
    rows = min(_SAMPLE_ROWS, settings.batch, items, max(2, settings.micro_batch or _SAMPLE_ROWS))
    is_sliced = _rows_per_loss(settings) < settings.batch and rows > 1
    samples = trials.read_samples(reader, indices[: rows * _MOST_SAMPLES if is_sliced else rows], rows)

    def attempt(trial: Callable[[], Any], what: str) -> Any:
        try:
            return in_fork(trial)
        except TrialFailed as error:
            notify(f"Warning: a trial could not tell {what}, since {error}. Run `paceline check` on this job.")
            return ()

    effects = attempt(
        partial(trials.effects_of_loss, built, samples[0].whole), "whether the loss writes to a parameter"
    )
    written, gathers = effects or ((), None)
    for name in written:
        tensors[name]["rewritten"] = True
    if gathers:
        features["gathers"] = True
    if gathers is not False or synchronised_layers(built.module):  # In doubt, be ready for it.
        features["lockstep"] = True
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


def slicing_warnings(built: BuiltModel, settings: ModuleSettings) -> Iterator[str]:
    """Refuse the layers that cannot act on these slices, and warn of those that act differently."""
    layers, rows_per_loss, unit = slice_dependent_layers(built), _rows_per_loss(settings), _unit(settings)
    synchronised = [name for name in batch_norms(built.module) if name in synchronised_layers(built.module)]
    if synchronised and settings.is_split:
        raise InputError(
            f"{part_name(synchronised[0])} is a SyncBatchNorm, which needs each worker's whole slice at once. Leave "
            f"{'--exact' if settings.exact else '--micro-batch'} out, or use GroupNorm."
        )
    if rows_per_loss < settings.batch and not settings.exact and layers:
        remedy = " torch.nn.SyncBatchNorm takes the statistics of the whole batch." * (
            "batch normalisation" in layers and not settings.is_split
        )
        yield (
            f"Warning: the model's {' and '.join(layers)} will act on {unit}, so the result will not be "
            f"that of one process.{remedy} --exact gives one result on every cluster."
        )
    if settings.exact and "batch normalisation" in layers and rows_per_loss < settings.batch:
        yield (
            f"Warning: the model's batch normalisation will take its statistics from {unit}, not from the batch of "
            f"{settings.batch}. For more, raise --set grain=N."
        )


def startup_warnings(built: BuiltModel, settings: ModuleSettings, features: dict[str, Any]) -> Iterator[str]:
    unit = _unit(settings)
    if (form := features.get("loss")) in NOT_A_MEAN:
        yield (
            f"Warning: the loss will be computed on {unit}, not on the batch of {settings.batch}, so this run will "
            f"train another model than a plain loop. The loss {NOT_A_MEAN[form]}"
        )
    elif form in _UNTESTED:
        yield (
            f"The loss is computed on {unit}, so it must be a mean over rows or (sum, count). A trial could not test "
            f"that, since {_UNTESTED[form]}."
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


def _unit(settings: ModuleSettings) -> str:
    if settings.exact:
        return f"each grain of {settings.grain} rows"
    return "each micro-batch" if settings.micro_batch else "each worker's slice"


def _rows_per_loss(settings: ModuleSettings) -> int:
    """Return about how many rows the loss sees at once."""
    if settings.exact:
        return settings.grain
    rows = settings.batch if settings.slack is None else settings.batch // max(1, settings.workers)
    return min(rows, settings.micro_batch or rows)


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
