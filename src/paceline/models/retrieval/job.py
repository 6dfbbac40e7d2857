"""The retrieval job: from rows of a query and the item that was chosen, learn to find the best items among all."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.arrays import Array
from paceline.data.headers import all_named, listed, resolved_names
from paceline.data.labels import Labels, label_key, named_like_label
from paceline.data.samples import sample_columns
from paceline.errors import InputError
from paceline.models.retrieval.batch import ITEM, QUERY
from paceline.models.retrieval.catalogue import Catalogue, scanned
from paceline.models.retrieval.learner import RetrievalTraining
from paceline.models.retrieval.model import TwoTowers
from paceline.models.retrieval.settings import RetrievalSettings
from paceline.models.rows.embedding_job import FieldJob
from paceline.models.rows.row_files import GLANCE_BLOCKS
from paceline.storage import replacing
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.job_type import Features, Notify, Outline
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.models.retrieval.scorer import RetrievalScorer
    from paceline.serving.predictor import Predictor
    from paceline.serving.stored import StoredModel

_DIM, _ROWS_TO_LEARN, _MOST_EPOCHS = 64, 1_000_000, 4


class RetrievalJob(FieldJob[RetrievalSettings]):
    settings = RetrievalSettings
    default_layout = "shards"
    goal_metric, metrics = "loss", ("loss", "recall_at_10", "ndcg_at_10", "recall_at_50", "ndcg_at_50")

    def model(self, settings: RetrievalSettings, features: Features, device: str = "cpu") -> TwoTowers:
        return TwoTowers(settings, features, device)

    def open_datasets(self, settings: RetrievalSettings, spool: Path, notify: Notify) -> dict[str, RowDataset]:
        if not (settings.query and settings.item):
            raise InputError(
                "retrieval needs the columns of both towers, as in --query user_id --item movie_id,genres."
            )
        return super().open_datasets(settings, spool, notify)

    def new_features(self, settings: RetrievalSettings, train: RowDataset, notify: Notify) -> Features:
        towers, narrowed = _towers(settings, train, ())
        _warn_of_negatives(narrowed, train, notify)
        features = super().new_features(narrowed, train, notify)
        is_whole = train.records.files[0].is_typed and towers[ITEM][0] not in features["columns"]["verbatim"]
        return features | towers | {"whole_items": is_whole}

    def changed_features(
        self, settings: RetrievalSettings, train: RowDataset, stored: Features, notify: Notify
    ) -> Features:
        towers, narrowed = _towers(settings, train, [*stored[QUERY], *stored[ITEM]])
        if towers[ITEM][0] != stored[ITEM][0]:
            raise InputError(
                f"--from cannot change the column that identifies an item, {stored[ITEM][0]}. Put it first."
            )
        features = super().changed_features(narrowed, train, stored, notify)
        is_same = all(sorted(towers[tower]) == sorted(stored[tower]) for tower in towers)
        return features if is_same else features | towers | {"lineage": self.lineage(stored)}

    def continued(self, stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
        """--query and --item say which columns the model has."""
        towers = {tower: given[tower] for tower in (QUERY, ITEM) if tower in given}
        kept = {name for tower in (QUERY, ITEM) for name in (stored | given)[tower]}
        merged = super().continued(stored, given, features) | towers
        sequences = merged.get("sequence", stored.get("sequence", ()))
        return (
            merged | {"sequence": (*(each for each in sequences if each.partition(":")[0] in kept),)}
            if towers
            else merged
        )

    def defaults(self, settings: RetrievalSettings, train: RowDataset, rows: int, features: Features) -> dict[str, Any]:
        found = {"embedding_dim": _DIM} | super().defaults(settings, train, rows, features)
        batch = 256 if rows < 20_000 else 512 if rows < 1_000_000 else 2048
        rate = {"lr": 3e-3} if settings.optimizer == "adam" else {}
        return found | rate | {"batch": batch, "epochs": min(_MOST_EPOCHS, -(-_ROWS_TO_LEARN // rows))}

    def tuned(
        self, settings: RetrievalSettings, given: Collection[str], train: RowDataset, rows: int, features: Features
    ) -> dict[str, Any]:
        found = super().tuned(settings, given, train, rows, features)
        return {name: each for name, each in found.items() if name not in ("epochs", "batch")}

    def rate_of_all_fields(self, settings: RetrievalSettings) -> float:
        return math.inf

    def check_rows(
        self, settings: RetrievalSettings, features: Features, datasets: dict[str, RowDataset], notify: Notify
    ) -> None:
        if settings.batch < 2:
            raise InputError("A row's negatives are the other items of its batch, so --batch must be at least 2.")
        super().check_rows(settings, features, datasets, notify)

    def attachments(
        self,
        settings: RetrievalSettings,
        features: Features,
        train: RowDataset,
        origin: Checkpoint | None,
        resumed: bool,
    ) -> dict[str, Array]:
        """The catalogue has the items of these rows, and those of the runs that this one goes on from."""
        if origin and resumed:
            return origin.attachments()
        model = self.model(settings, features)
        catalogue = scanned(train, model.item_parser, settings.bad_rows == "skip")
        if origin:
            earlier = self.model(origin.settings.as_type(RetrievalSettings), origin.features)
            kept = Catalogue.from_arrays(origin.attachments())
            catalogue = catalogue.with_earlier(kept.for_columns(earlier.readers[ITEM], model.readers[ITEM]))
        if len(catalogue) < 2:
            raise InputError(
                f"All rows have the same {features[ITEM][0]}, so there is nothing to choose. Check --item."
            )
        return vars(catalogue)

    def row_seconds(self, setup: Setup) -> float:
        given = setup.settings.as_type(RetrievalSettings)
        return 8e-6 + 1e-10 * given.batch * given.vector_dim

    def outline(self, setup: Setup) -> Outline:
        found, features = super().outline(setup), setup.features
        towers = f"Query: {listed(features[QUERY], 40)}. Item: {listed(features[ITEM], 40)}."
        return found._replace(
            model=["two towers"], lines=[f"{towers} Items: {len(setup.attachments['keys']):,}", *found.lines]
        )

    def training(self, setup: Setup, device: str) -> RetrievalTraining:
        return RetrievalTraining(setup, self.model(setup.settings.as_type(RetrievalSettings), setup.features, device))

    def scorer(self, stored: "StoredModel") -> "RetrievalScorer":
        from paceline.models.retrieval.scorer import RetrievalScorer

        return RetrievalScorer(stored, self.model(stored.settings.as_type(RetrievalSettings), stored.features))

    def predictor(self, stored: "StoredModel") -> "Predictor":
        from paceline.models.retrieval.predictor import RetrievalPredictor

        return RetrievalPredictor(self.scorer(stored))

    def export_files(self, stored: "StoredModel", onnx: bool) -> Iterator[tuple[str, Iterable[bytes]]]:
        yield from self.scorer(stored).index_files()
        yield from super().export_files(stored, onnx)

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.models.retrieval.synthetic import choices_text

        if format is not None:
            raise InputError("retrieval's synthetic rows are CSV. Leave --format out.")
        paths = [out / f"part-{number:05d}.csv" for number in range(files or 1)]
        for number, path in enumerate(paths):
            with replacing(path) as file:
                file.writelines(
                    choices_text(seed, number, rows * (number + 1) // len(paths) - rows * number // len(paths))
                )
        return paths


def _warn_of_negatives(settings: RetrievalSettings, train: RowDataset, notify: Notify) -> None:
    """A log of impressions also holds the items that were passed over, which would be learned as chosen."""
    if settings.weight or not (label := named_like_label(settings.ignore)):
        return
    cells = sample_columns(train.records, train.sample(GLANCE_BLOCKS), [label])[label].cells
    if not {*map(label_key, cells)}.isdisjoint(Labels().negatives):
        notify(
            f"Warning: every row counts as a chosen item, but {label} is negative in some. Remove those rows or, if "
            f"it holds 1 and 0, add --weight {label}."
        )


def _towers(
    settings: RetrievalSettings, train: RowDataset, known: Sequence[str]
) -> tuple[dict[str, list[str]], RetrievalSettings]:
    """Return each tower's columns, and settings that ignore all others. `known` are those of an earlier model."""
    file = next(each for each in train.records.files if each.layout.dialect)
    names = [*dict.fromkeys([*all_named(file.layout.dialect.names if file.layout.dialect else ()), *known])]
    towers = {tower: [*dict.fromkeys(resolved_names(getattr(settings, tower), names))] for tower in (QUERY, ITEM)}
    ignored = {*resolved_names(settings.ignore, names)}
    for tower, name in ((key, each) for key, own in towers.items() for each in own):
        if name not in names:
            raise InputError(f"{file.name} has no column {name!r} for --{tower}. Its columns are {listed(names, 40)}.")
        if name in ignored:
            raise InputError(f"The column {name} is named by both --{tower} and --ignore. Leave one out.")
    if towers[ITEM][0] in towers[QUERY]:
        raise InputError(f"--query has {towers[ITEM][0]}, which is the very item to be found. Leave it out.")
    used = {*towers[QUERY], *towers[ITEM], *resolved_names([settings.weight] if settings.weight else [], names)}
    ignore = (*(name for name in names if name not in used),)
    return towers, replace(settings, ignore=ignore, categories=(*settings.categories, towers[ITEM][0]))
