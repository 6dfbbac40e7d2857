"""What a click model's shape does not say: how its fields and outputs belong together."""

from typing import Any, NamedTuple

from paceline.data.reading import columns_of, targets_of


class Wiring(NamedTuple):
    sequences: tuple[tuple[int, int, str], ...] = ()  # Each one's field, its item's field, and its layers' name.
    heads: tuple[tuple[int, int], ...] = ((0, 1),)  # Each label's key and its outputs.
    added_fields: tuple[int, ...] = ()  # Those that --from has added.
    has_targets: bool = False

    @classmethod
    def of(cls, features: dict[str, Any], embeds_numbers: bool) -> "Wiring":
        heads = tuple((each.key, each.outputs) for each in targets_of(features))
        wiring = cls(heads=heads, has_targets=True) if heads else cls()
        if (columns := columns_of(features)) is None:
            return wiring
        fields, pairs = columns.hashed, sorted(columns.sequences.items())
        names = enumerate(columns.field_names(embeds_numbers))
        return wiring._replace(
            sequences=tuple((fields.index(one), fields.index(item), one.encode().hex()) for one, item in pairs),
            added_fields=tuple(at for at, (name, _) in names if name in features.get("added", ())),
        )
