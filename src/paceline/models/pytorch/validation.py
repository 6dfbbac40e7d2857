"""The checks of a user's job before it starts, and the features that they find."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from paceline.errors import InputError
from paceline.metrics.evaluation import Evaluation
from paceline.models.pytorch.after_step import counts_epochs
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import check_same_model
from paceline.models.pytorch.feeds import Rows, feed_of, no_whole_batch, training_feed
from paceline.models.pytorch.forking import in_fork_or_here
from paceline.models.pytorch.inspection import inspect_model
from paceline.models.pytorch.preflight import run_trials, slicing_warnings, startup_warnings
from paceline.models.pytorch.scoring import direction_of, measure, score
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.table_reader import columns_of
from paceline.ps.ledger import Slice
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.plan import RowDataset, kept_rows
from paceline.user_job import Job, whole_set_metrics

Datasets = Mapping[str, IndexedDataset | RowDataset]

_EXAMPLE_ROWS = 8
_OF_TABLE = ("hash", "columns", "dialect", "habits", "scaling")


def validate(
    job: Job, settings: ModuleSettings, datasets: Datasets, stored: Features | None, notify: Notify
) -> Features:
    """`stored` are the features of a model to go on with, or those of a table alone."""
    of_table = {name: each for name, each in (stored or {}).items() if name in _OF_TABLE}
    built = BuiltModel(job, settings.seed, columns=columns_of(of_table))
    warnings = list(slicing_warnings(built, settings))
    with closing(training_feed(job, settings, of_table, datasets["train"])) as feed:
        features = inspect_model(
            built, lambda: _example(job, settings, of_table, datasets["train"]).batch, settings.batch
        )
        features |= of_table | of_training(built, settings, features | of_table, datasets, feed.depth)
        if stored is not None and "tensors" in stored:
            check_same_model(features, stored)
            features["tables"] = stored["tables"]
            if features["custom_optimizer"] and "custom_optimizer" not in stored:
                notify(
                    f"Warning: the release that saved this run kept only what {features['optimizer']} holds for each "
                    "parameter. Any state in its groups or attributes starts afresh."
                )
        run_trials(built, settings, features, feed, notify)
    if features.get("lockstep") and of_table and settings.bad_rows == "skip":
        raise InputError("--bad-rows skip cannot be used with paceline.gather or SyncBatchNorm. Mend the rows.")
    if not built.tables and (settings.min_count, settings.max_ids, settings.max_age) != (1, None, None):
        raise InputError("--min-count, --max-ids and --max-age limit a paceline.nn.Embedding, and the model has none.")
    epoch_steps = -(-kept_rows(len(datasets["train"]), settings.fraction) // settings.batch)
    if job.schedule and settings.epochs > 1 and counts_epochs(built.make_optimiser(0)[1], settings.epochs, epoch_steps):
        warnings.append(
            "Warning: the schedule seems to count epochs, but it is stepped after every step. An epoch has "
            f"{epoch_steps:,} steps, so give its periods in steps."
        )
    for line in [*warnings, *startup_warnings(built, settings, features)]:
        notify(line)
    return features


def of_training(
    built: BuiltModel, settings: ModuleSettings, features: Features, datasets: Datasets, depth: int
) -> Features:
    """Check the batches and the validation, and return what the trainer needs to know of them."""
    job, train, has_valid = built.job, datasets["train"], "valid" in datasets
    if job.drop_last and (rows := kept_rows(len(train), settings.fraction)) < settings.batch:
        raise no_whole_batch(rows, settings.batch)
    if isinstance(train, IndexedDataset) and train.bookmark and settings.shuffle:
        raise InputError("An iterable data set is read in its own order. Leave --shuffle out, and shuffle inside it.")
    for needing in ["--best-by"] * bool(settings.best_by) + ["ReduceLROnPlateau"] * bool(features.get("plateau")):
        if not has_valid:
            raise InputError(f"{needing} needs a metric of validation rows. Give a valid set, or add --holdout 0.1.")
    best_by, names = direction_of(job, settings.best_by or "loss"), ["loss"]
    # Try the metrics now, so that a mistake in them shows before an epoch has passed.
    if job.metrics and (held_out := datasets.get("valid", datasets.get("test"))) is not None:
        example = _example(job, settings, features, held_out)
        names = in_fork_or_here(lambda: _figure_names(built, example, features))
    direction, _, name = best_by.partition(":")
    if name not in names and not any(name.startswith(f"{each}_") for each in names):
        raise InputError(f"--best-by names {name}, but the job's metrics are {', '.join(names)}.")
    if features.get("plateau_mode") not in (None, direction):
        raise InputError(
            f"The schedule has mode={features['plateau_mode']!r}, but follows the validation {name}, which is best at "
            f"its {direction}. Change the mode, or name another metric with --best-by."
        )
    return {"best_by": best_by} | ({"read_ahead": depth} if depth else {})


def _figure_names(built: BuiltModel, example: Rows, features: Features) -> list[str]:
    found = Evaluation([score(built, example, "valid", features)])
    # A user's own metric may fail on so few rows, as one of two classes does where only one occurs.
    own = {name: each for name, each in whole_set_metrics(built.job).items() if not isinstance(each, str)}
    built_in = {name: each for name, each in whole_set_metrics(built.job).items() if name not in own}
    measured = measure(replace(built.job, metrics=built_in), found.outputs) if built_in else {}
    return [name for name in (*found.figures, *measured, *own) if name != "rows"]


def _example(job: Job, settings: ModuleSettings, features: Features, dataset: IndexedDataset | RowDataset) -> Rows:
    with closing(feed_of(job, settings, features, dataset)) as feed:
        reader, items = feed.sampler(_EXAMPLE_ROWS)
        count = min(_EXAMPLE_ROWS, items, max(2, settings.micro_batch or items))
        return Rows(Slice(0, 0, count, count), reader.read(np.arange(count), 0), count)
