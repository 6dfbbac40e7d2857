"""The columns and labels that a model gains or loses when it goes on under --from. All others keep their ids."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from paceline.data import reading
from paceline.data.column_choice import positives_of
from paceline.data.columns import Columns
from paceline.data.dialect import column_key, in_natural_order
from paceline.data.headers import all_named, listed, resolved_name, resolved_names
from paceline.data.labels import label_key
from paceline.data.lines import Lines
from paceline.data.options import KIND_OPTIONS, ReadOptions
from paceline.data.records import Records
from paceline.data.targets import BINARY, SOFT, Target, tasks_for
from paceline.errors import InputError

Features = dict[str, Any]

_KINDS_OF = {"numbers": ("number", "vector"), "categories": ("category",), "times": ("time",)}


def merged_settings(stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
    """Options that name columns add to the earlier run's, and a column that is named anew leaves its old option."""
    options = ("ignore", *KIND_OPTIONS, "sequence")
    if "columns" not in features:
        return {"task": given["task"]} if "task" in given else {}
    earlier = reading.every_target(features)
    is_relabelled = given.get("label", stored.get("label")) != stored.get("label")
    labels = [each.strip() for each in given["label"].split(",")] if is_relabelled else []
    named = [
        *labels,
        *given.get("add", ()),
        *(each.partition(":")[0] for name in options for each in given.get(name, ())),
    ]
    taken = {*map(column_key, named)}
    merged: dict[str, Any] = {name: given[name] for name in ("label", "task") if name in given}
    for option in options if taken else ():
        own = given.get(option, ())
        kept = [
            each for each in stored.get(option, ()) if each in own or column_key(each.partition(":")[0]) not in taken
        ]
        merged[option] = (*dict.fromkeys([*kept, *own]),)
    if is_relabelled:
        tasks = {column_key(each.label): each.task for each in earlier}
        merged["task"] = given.get("task", ",".join(tasks.get(column_key(each), BINARY) for each in labels))
        merged |= {name: given.get(name) for name in ("positive", "label_weights")}
    return merged | ({"columns": given["columns"]} if taken and "columns" in given else {})


def changed(
    settings: ReadOptions,
    features: Features,
    records: Records,
    sample: Callable[[], Lines],
    warn: Callable[[str], None],
) -> Features:
    """Return the features with the columns and labels that the settings now ask for."""
    earlier = reading.every_target(features)
    if (columns := reading.columns_of(features)) is None:
        if _is_same_task(earlier[0], settings.tasks()):
            return features
        (target,) = reading.every_target(reading.describe(settings, records, sample(), warn))
        return reading.with_targets(features, [replace(target, key=earlier[0].key + 1)])
    file = next(each for each in records.files if each.layout.dialect)
    present = [*file.layout.dialect.names] if file.layout.dialect else []
    names = [*dict.fromkeys([*columns.features, *(each.label for each in earlier), *present])]
    labels = [resolved_name(each, names) for each in settings.label_names(names)]
    tasks = dict(zip(labels, tasks_for(settings.tasks(), labels) if labels else (), strict=True))
    kept = {each.label: each for each in earlier if each.label in tasks and _is_same_task(each, tasks[each.label])}
    dropped = {*columns.features} & {*resolved_names(settings.ignore, names), *labels}
    added = [
        each for each in dict.fromkeys(resolved_names(settings.named_features(), names)) if each not in columns.features
    ]
    _refuse_other_kinds(settings, columns, names, dropped)
    positives = dict(zip(tasks, positives_of(settings.positive, [*tasks.values()]), strict=True))
    _refuse_other_positives(kept.values(), positives)
    if not (added or dropped) and labels == [each.label for each in earlier] == [*kept]:
        return features
    for name in (name for name in added if name not in present):
        raise InputError(f"{file.name} has no column {name!r} to add. Its columns are {listed(present, 40)}.")
    if not added and dropped == {*columns.features}:
        raise InputError("That would leave the model no feature. Drop fewer.")
    new_labels = {label: task for label, task in tasks.items() if label not in kept}
    only_new = _for_only(settings, added, new_labels, present)
    only_new = replace(only_new, positive=",".join(filter(None, map(positives.get, new_labels))) or None)
    described = reading.describe(only_new, records, sample(), warn, some=True)
    fresh = Columns.from_stored(described["columns"]).only(added)
    first_key = features.get("next_key", len(columns.hashed) + columns.width + len(columns.times) + len(earlier))
    joined, key = _joined(columns.only({*columns.features} - dropped), fresh, first_key)
    new_targets = {each.label: replace(each, key=key + at) for at, each in enumerate(reading.every_target(described))}
    gone = [*dropped, *(each.label for each in earlier)]
    joined = replace(joined, ignored=in_natural_order({*columns.ignored, *gone} - {*joined.features, *labels}))
    later = [each for each in (*features.get("added", ()), *added) if each in joined.features]
    found = features | {"columns": joined.stored(), "dialect": described["dialect"], "added": later}
    found |= {"next_key": key + len(new_targets)}
    if new_labels or labels != [each.label for each in earlier]:
        found = reading.with_targets(found, [(kept | new_targets)[label] for label in labels])
    for what, which in (
        ("gains", [*added, *new_labels]),
        ("loses", [*sorted(dropped), *({each.label for each in earlier} - {*labels})]),
    ):
        if which:
            warn(f"The model {what} {listed(which)}.")
    return found


def with_columns(settings: reading.Reading, features: Features) -> reading.Reading:
    """Later files, which may have no header, have the new columns too. Those that the model passes over stay unread."""
    names, columns = all_named(features["dialect"]["names"]), Columns.from_stored(features["columns"])
    unread = [name for name in names if name not in (*settings.columns, *columns.features, *columns.label_names)]
    return replace(settings, columns=names, ignore=(*dict.fromkeys([*settings.ignore, *unread]),))


def _is_same_task(target: Target, task: str) -> bool:
    return task == target.task or (task, target.task) == (BINARY, SOFT)


def _refuse_other_positives(kept: Iterable[Target], positives: dict[str, str | None]) -> None:
    for target in kept:
        if (given := positives[target.label]) and target.labels and label_key(given) not in target.labels.positives:
            raise InputError(
                f"--from cannot change --positive: in the model, {target.label} has the positive value "
                f"{target.labels.positives[0]}, and not {given}. Give a value for each binary label, in order."
            )


def _refuse_other_kinds(settings: ReadOptions, columns: Columns, names: Sequence[str], dropped: set[str]) -> None:
    kinds = {name: kind for name, kind in columns.kinds().items() if name in columns.features}
    for option in KIND_OPTIONS:
        for name in resolved_names(getattr(settings, option), names):
            is_weighted_anew = option == "weighted" and name in kinds and name not in columns.weighted
            if name in kinds and (kinds[name] not in _KINDS_OF.get(option, ("list",)) or is_weighted_anew):
                raise InputError(_start_anew(option, f"{name} is a {kinds[name]}"))
    for typed in settings.sequences():
        history, item = (resolved_name(each, names) for each in typed.split(":", 1))
        if history in kinds and columns.sequences.get(history) != item:
            raise InputError(_start_anew("sequence", f"{history} does not share the embeddings of {item}"))
        if item in dropped:
            raise InputError(f"{history} shares the embeddings of {item}. Drop both, or neither.")


def _start_anew(option: str, why: str) -> str:
    return f"--from cannot change --{option}: in the model, {why}. Drop it in one run, and add it in the next."


def _for_only(settings: ReadOptions, added: Sequence[str], tasks: dict[str, str], names: Sequence[str]) -> ReadOptions:
    """Return the options with which a new model would read only these columns and labels."""
    sequences = [each for each in settings.sequences() if resolved_name(each.partition(":")[0], names) in added]
    items = [resolved_name(each.partition(":")[2], names) for each in sequences]
    kinds: dict[str, Any] = {
        option: (*(each for each in resolved_names(getattr(settings, option), names) if each in added),)
        for option in KIND_OPTIONS
    }
    wanted = {*added, *items, *tasks, settings.weight and resolved_name(settings.weight, names)}
    ignore = (*(each for each in names if each and each not in wanted),)
    kinds |= {"label": ",".join(tasks) or None, "task": ",".join(tasks.values()) or BINARY}
    kinds |= {"sequence": (*sequences,)} if settings.sequences() else {}
    return replace(settings, ignore=ignore, group=None, **kinds)


def _joined(kept: Columns, fresh: Columns, key: int) -> tuple[Columns, int]:
    """Return both, the fresh ones with keys from `key` on, and the next key that is free."""
    keys = dict(kept.keys)
    for name in (name for name in fresh.features if name not in fresh.sequences):
        keys[name], key = key, key + fresh.vectors.get(name, 1)
    keys |= {history: keys[item] for history, item in fresh.sequences.items()}
    merged: dict[str, Any] = {
        kind: in_natural_order([*getattr(kept, kind), *getattr(fresh, kind)]) for kind in ("numbers", "categories")
    }
    for kind in ("lists", "vectors", "times", "weighted", "sequences"):
        merged[kind] = getattr(kept, kind) | getattr(fresh, kind)
    verbatim = [*(each for each in kept.verbatim if each not in fresh.features), *fresh.verbatim]
    verbatim = [
        each
        for each in dict.fromkeys(verbatim)
        if each not in fresh.sequences and (each in kept.verbatim or each not in kept.features)
    ]
    verbatim += [history for history, item in fresh.sequences.items() if item in verbatim]
    joined, edges = (
        replace(kept, keys=keys, verbatim=verbatim, **merged),
        kept.edges_by_number() | fresh.edges_by_number(),
    )
    return replace(joined, edges=None if kept.edges is None else [edges[each] for each in joined.number_names()]), key
