"""The steps of a coordinator between its clients' descriptions and the first round."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.sources import Given
from paceline.data.files import expand
from paceline.data.headers import listed
from paceline.data.labels import named_like_label
from paceline.errors import InputError
from paceline.federated import column_checks
from paceline.federated.column_statistics import LocalStatistics
from paceline.federated.column_types import kind_of
from paceline.federated.encoding import check_has_columns, is_regression, width_of
from paceline.federated.examples import Examples, LocalData
from paceline.federated.features import as_reference
from paceline.federated.models import FederatedModel
from paceline.federated.privacy import ledger, public_columns
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.rows import ClientRows, concat_rows, has_test_images, read_files
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup, needs_ranges, plan_privacy, plan_text
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.folder import RunFolder
from paceline.trainer.job_type import Notify

_KIND_NAMES = {
    "category": "categories",
    "list": "lists",
    "weighted": "weighted lists",
    "vector": "vectors",
    "time": "times",
}


def with_published_classes(given: Given, last: Checkpoint | None) -> Given:
    """Fill in --classes for a private run of the first release, which has published its classes already."""
    if last is None or "epsilon" not in given or "classes" in given or not last.features.get("columns"):
        return given
    classes = tuple(last.features["classes"])
    return given if public_columns.STANDARD_LABELS.issuperset(classes) else given | {"classes": classes}


def split_of(settings: FederatedSettings, given: Given) -> str:
    files = len(expand(settings.data)) if settings.data and not has_test_images(settings.data) else 1
    how = given.get("split", "files" if files > 1 and "clients" not in given else "iid")
    if how == "files" and given.get("clients", files) != files:
        raise InputError(
            f"--split files makes a client of each of the {files} files, but --clients is {settings.clients}. "
            "Leave it out."
        )
    return str(how)


def reference_table(
    settings: FederatedSettings, trained: Checkpoint | None, spool: Path
) -> tuple[str, dict[str, Any]] | None:
    """Return the table that real sites must match, with its name: a trained model's, or the coordinator's own rows."""
    if trained is not None:
        return ("the run", as_reference(trained.features)) if "columns" in trained.features else None
    if not (patterns := settings.valid or settings.test):
        return None
    unused = (*settings.ignore, settings.group or "", settings.weight or "")
    # These rows are never sent, and may lack the columns that only training needs.
    reading = replace(settings, group=None, weight=None, ignore=unused, epsilon=None)
    rows = concat_rows(read_files(patterns, reading, spool, test=True))
    columns = {name: each if each == "ignored" else "empty" for name, each in rows.columns.items()}
    return "the coordinator", {"columns": columns, "shape": rows.shape, "label": rows.label}


def resumed_setup(
    settings: FederatedSettings, descriptions: dict[str, Any], last: Checkpoint, notify: Notify
) -> FederatedSetup:
    if descriptions and [each["rows"] for each in descriptions.values()] != last.features["rows"]:
        raise InputError("The clients' rows are not those that the run was started with. Give the same files.")
    if settings.rounds < last.progress.step:
        raise InputError(
            f"The run is already at round {last.progress.step}, past the {settings.rounds} asked for. Raise --rounds."
        )
    done, features = last.progress.step, last.features
    finished = f"The run has taken all its {done} rounds already."
    notify(finished if done == settings.rounds else f"Resuming after round {done}.")
    if settings.has_own_model and "state_dict" not in features:  # It is from the first release.
        features = features | FederatedModel(settings, features).module.state_dict_features()
    return FederatedSetup(settings, features, None)


def held_out_rows(setup: FederatedSetup, spool: Path) -> dict[str, ClientRows]:
    settings, features, found = setup.settings, setup.features, {}
    test = settings.test or (settings.data if settings.data and has_test_images(settings.data) else ())
    for split, patterns in (("valid", settings.valid), ("test", test)):
        if patterns and "columns" not in features:
            raise InputError(f"--{split} needs DATA. With the job's own data, give the job a {split}.")
        if patterns:
            found[split] = concat_rows(read_files(patterns, settings, spool, test=True, known=features))
            check_has_columns(found[split], features)
    return found


def held_out(setup: FederatedSetup, rows: dict[str, ClientRows]) -> dict[str, Examples]:
    """Return the coordinator's own valid and test examples: these rows, or else those of the user's job."""
    found = {split: Examples.of(each, setup.features, setup.settings) for split, each in rows.items()}
    for split in () if "columns" in setup.features else ("valid", "test"):
        from paceline.models.pytorch.user_code import load_job

        if (items := getattr(load_job(setup.settings.model), split)) is not None:
            found[split] = Examples(None, None, source=split, indices=np.arange(len(items)))
    return {split: examples for split, examples in found.items() if len(examples)}


def check_splits(setup: FederatedSetup, own: dict[str, Examples]) -> None:
    settings, sharing = setup.settings, setup.features.get("sharing", {})
    if settings.compare and not own:
        raise InputError("--compare needs rows to compare on. Add --test DATA.")
    if settings.patience and "valid" not in own and ("valid" not in sharing or settings.epsilon is not None):
        shared = "" if settings.epsilon else ", or let sites give --valid and --share-figures"
        raise InputError(f"--patience needs validation rows in every round. Add --valid DATA{shared}.")


def open_ledger(setup: FederatedSetup, folder: RunFolder, has_released: bool, notify: Notify) -> PrivacyLedger | None:
    """Open or create the privacy ledger. A run that starts over keeps what it has already spent."""
    settings, features, exists = setup.settings, setup.features, (folder.path / ledger.NAME).exists()
    if settings.epsilon is None and not exists:
        return None
    if has_released or exists:
        account = PrivacyLedger.open(folder.path)
        if (account.plan.epsilon_budget, account.plan.unit) != (settings.epsilon, settings.privacy_unit):
            raise InputError(
                f"{folder.path} has spent from another budget. Give the same --epsilon and --privacy-unit."
            )
    else:
        units, asks = [each for each in features["units"] if each], not settings.from_ and needs_ranges(features)
        plan = plan_privacy(settings, sum(units) / len(units), notify, asks, bool(features["sharing"]))
        (account := PrivacyLedger(folder.path, plan)).write()
    notify(plan_text(account.plan))
    inherited = "this budget does not cover the --from run's model. If that saw the same people, count its own too."
    for text in chain(*account.leaks(), [inherited] * bool(settings.from_)):
        notify(f"Warning: {text}")
    return account


def column_warnings(setup: FederatedSetup, clients: dict[str, LocalData], own: dict[str, ClientRows]) -> Iterator[str]:
    """Yield what real sites would each say of their rows, and what has changed in the coordinator's own."""
    features, settings = setup.features, setup.settings
    tables = {name: each.train for name, each in clients.items() if isinstance(each.train, ClientRows)}
    if not features.get("columns"):
        return
    if tables and (settings.category_inputs or settings.from_):
        pooled = concat_rows([*tables.values()], may_lack=True)
        yield from column_checks.collisions(pooled, features, settings)
        yield from column_checks.changes(pooled, features, settings) if settings.from_ else ()
    for name, rows in tables.items() if (setup.plan or settings.from_) and settings.split == "files" else ():
        found = column_checks.far_from_scaling(LocalStatistics(rows, features, settings), features)
        yield from (f"at {name}, {text}" for text in found)
    for rows in own.values():
        yield from column_checks.changes(rows, features, settings)


def outline(setup: FederatedSetup) -> str:
    given, features, rows, table = setup.settings, setup.features, setup.features["rows"], ""
    if "columns" in features:
        classes = f"classes of {features['label']!r}: {', '.join(features['classes'][:12])}"
        table = f"; {f'''predicts the number {features['label']!r}''' if is_regression(features) else classes}"
        if not (given.label or given.from_ or named_like_label([features["label"]])):
            table += f"\nThe last column, {features['label']!r}, is taken as the label. To name another, give --label."
        table += f"\nInputs: {width_of(features):,}"
        for kind, title in _KIND_NAMES.items():
            names = [name for name, each in features["columns"].items() if kind_of(each) == kind]
            table += f"; {title}: {listed(names)}" * bool(names)
        table += f"; ignored: {listed(features.get('ignored', []))}" * bool(features.get("ignored"))
    steps = f"lr {given.lr:g}" if given.optimizer == "sgd" else "the job's optimiser"
    secure = f"\nSecure aggregation: every sum is over at least {given.threshold} sites"
    secure += ", so one site of a pair could work out the other's update" * (given.clients == 2)
    secure *= given.secure_aggregation
    return (
        f"Clients: {given.clients:,}, with {min(rows):,} to {max(rows):,} rows; {given.per_round:,} a round{table}\n"
        f"Learning: {Path(given.model).name}, {given.strategy}, rounds {given.rounds}, "
        f"local epochs {given.local_epochs}, batch {given.batch}, {steps}, clip {given.clip}, seed {given.seed}{secure}"
    )
