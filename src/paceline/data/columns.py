"""What each column of a table is to a model. It is decided once, from a sample, and stored."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from paceline.data import criteo
from paceline.data.headers import listed, resolved_names
from paceline.data.labels import Labels
from paceline.data.options import KIND_OPTIONS, ReadOptions
from paceline.data.targets import Target
from paceline.data.times import PARTS
from paceline.errors import InputError

_STORED_IF_USED = ("targets", "sequences", "keys")


@dataclass(frozen=True)
class Columns:
    """Each kind's names are sorted, so that the order of a file's columns changes nothing."""

    label: str | None
    labels: Labels
    numbers: list[str]
    categories: list[str]
    lists: dict[str, str]  # with what parts each one's items
    edges: list[list[float]] | None  # of each number's buckets, and then the vectors'. None: the fixed ones for Criteo.
    weight: str | None = None
    group: str | None = None
    ignored: Sequence[str] = ()
    # A model of the first release has none of the rest.
    reading_version: int = 1
    vectors: dict[str, int] = field(default_factory=dict)  # with each one's length
    times: dict[str, dict[str, Any]] = field(default_factory=dict)  # with what `times.fit_time` gives
    weighted: dict[str, float] = field(default_factory=dict)  # The lists whose items have weights, with their scale.
    verbatim: Sequence[str] = ()  # Those that were declared as strings, in which NA is a value and 1.0 is not 1.
    missing: Sequence[str] = ()  # What --missing gave.
    targets: Sequence[Target] = ()  # They take the place of `label`, unless that is one column with two values.
    sequences: dict[str, str] = field(default_factory=dict)  # The lists in order, each with the column of its items.
    keys: dict[str, int] = field(default_factory=dict)  # Those that `key_of` cannot tell from the columns' places.

    @property
    def features(self) -> list[str]:
        return [*self.numbers, *self.hashed, *sorted(self.vectors), *sorted(self.times)]

    @property
    def hashed(self) -> list[str]:
        return [*self.categories, *sorted(self.lists)]

    @property
    def width(self) -> int:
        """Count the numbers, with those in vectors."""
        return len(self.numbers) + sum(self.vectors.values())

    def fields(self, buckets: bool) -> int:
        """Count the fields: the categories, the lists, perhaps each number's bucket, and the parts of the times."""
        return len(self.hashed) + self.width * buckets + sum(len(each["parts"]) for each in self.times.values())

    @property
    def label_names(self) -> list[str]:
        return [each.label for each in self.targets] or ([self.label] if self.label else [])

    @cached_property
    def _places(self) -> dict[str, int]:
        """A vector has a place for each of its numbers."""
        vectors = sorted(self.vectors)
        starts = accumulate((self.vectors[name] for name in vectors), initial=len(self.numbers))
        plain = {name: at for kind in (self.hashed, self.numbers, sorted(self.times)) for at, name in enumerate(kind)}
        return plain | dict(zip(vectors, starts, strict=False))

    def key_of(self, name: str) -> int:
        """Return what a column's ids are made from, beside its values. It stays when other columns come or go."""
        name = name if name in self.keys else self.sequences.get(name, name)
        return self.keys[name] if name in self.keys else self._places[name]

    def number_names(self) -> list[tuple[str, int]]:
        """Return each number's column, and its place in that."""
        return [
            (name, at) for name in (*self.numbers, *sorted(self.vectors)) for at in range(self.vectors.get(name, 1))
        ]

    def field_names(self, buckets: bool) -> list[tuple[str, int | str]]:
        """Return each field's column, and its place or part in that."""
        parts = [(name, part) for name in sorted(self.times) for part in PARTS if part in self.times[name]["parts"]]
        return [*((name, 0) for name in self.hashed), *(self.number_names() if buckets else ()), *parts]

    def edges_by_number(self) -> dict[tuple[str, int], list[float]]:
        return dict(zip(self.number_names(), self.edges or (), strict=False))

    def only(self, names: Collection[str]) -> "Columns":
        """Return these features alone, with the ids that they have among all."""
        edges = [each for (name, _), each in self.edges_by_number().items() if name in names]

        def kept(kind: dict[str, Any]) -> dict[str, Any]:
            return {name: each for name, each in kind.items() if name in names}

        return replace(
            self,
            numbers=[name for name in self.numbers if name in names],
            categories=[name for name in self.categories if name in names],
            edges=None if self.edges is None else edges,
            keys={name: self.key_of(name) for name in self.features if name in names},
            **{kind: kept(getattr(self, kind)) for kind in ("lists", "vectors", "times", "weighted", "sequences")},  # type: ignore[arg-type]
        )

    def stored(self) -> dict[str, Any]:
        return {name: each for name, each in asdict(self).items() if each or name not in _STORED_IF_USED}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Columns":
        targets = [*map(Target.from_stored, stored.get("targets", ()))]
        return replace(cls(**stored), labels=Labels(**stored["labels"]), targets=targets or ())

    def kinds(self) -> dict[str, str]:
        groups = {"ignored": self.ignored, "label": self.label_names, "weight": [self.weight], "group": [self.group]}
        groups |= {"number": self.numbers, "category": self.categories, "list": list(self.lists)}
        groups |= {"vector": list(self.vectors), "time": list(self.times)}
        return {name: kind for kind, names in groups.items() for name in names if name}


CRITEO = Columns(
    "label", Labels(), [*criteo.COLUMNS[1 : criteo.NUMBERS + 1]], [*criteo.COLUMNS[criteo.NUMBERS + 1 :]], {}, None
)


def named_kinds(
    settings: ReadOptions, names: Sequence[str], source: str, optional: Sequence[str] = ()
) -> dict[str, str]:
    """Return the kind of each column that the settings name. Those of `optional` options may be absent.

    A group may be a feature too.
    """
    options: dict[str, Sequence[str | None]] = {"label": settings.label_names(names), "weight": [settings.weight]}
    options |= {option: getattr(settings, option) for option in ("ignore", *KIND_OPTIONS)}
    chosen: dict[str, str] = {}
    for option, typed in [*options.items(), ("group", [settings.group])]:
        for name in resolved_names([each for each in typed if each], names):
            if name not in names and option in optional:
                continue
            if name not in names:
                raise InputError(
                    f"{source} has no column {name!r} for --{option}. Its columns are {listed(names, 40)}."
                )
            if chosen.setdefault(name, option) != option and (option != "group" or chosen[name] == "label"):
                raise InputError(f"The column {name} is named by both --{chosen[name]} and --{option}. Leave one out.")
    return chosen
