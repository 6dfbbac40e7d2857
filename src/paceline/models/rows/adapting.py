"""A checkpoint for a model that has gained or lost features or labels, which keeps all else that was learned."""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from paceline.arrays import Floats
from paceline.models.rows.axes import Axes, carried
from paceline.models.rows.model import RowModel
from paceline.ps.layout import Part
from paceline.ps.saved import complete, read_manifest, read_part, write_part
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.progress import TrainingStats


def adapted(origin: Checkpoint, earlier: RowModel, later: RowModel, folder: Path) -> Path:
    """Write the checkpoint into a new folder. Parts of the table that need no change are only linked."""
    deque(origin.fetch(), 0)
    folder.mkdir()
    before, after, ranges = earlier.axes(), later.axes(), dict[tuple[str, int], Floats]()
    later.check_adaptation(earlier)
    is_same_table = all(before.get(name) == after.get(name) for name in later.spec.tables)
    linked = {name: each for name, each in origin.checksums.items() if is_same_table and name in origin.table_shards}
    for name in linked:
        (folder / name).symlink_to((origin.path / name).absolute())

    def parts() -> Iterator[Part]:
        for file in (file for file in origin.checksums if file not in linked):
            part = read_part(origin.path, file, origin.checksums[file])
            ranges.update(part.dense)
            for name, (ids, rows) in () if is_same_table else part.tables.items():
                first = np.zeros((*rows.shape[:2], later.spec.tables[name].dim), np.float32)
                part.tables[name] = ids, carried(rows, first, before[name], after[name])
            yield Part({}, part.tables, {}, part.last_steps, part.counters)
        yield Part({(name, 0): each for name, each in _dense(ranges, earlier, later, before, after)}, {})
        yield from later.initial_rows(earlier.features)

    written = [
        write_part(folder, number, part) for number, part in enumerate(filter(None, parts()), len(origin.checksums))
    ]
    manifest = read_manifest(origin.path)
    kept = {name: manifest[name] for name in ("settings", "features", "fingerprints", "progress")}
    fit = origin.progress.fit if earlier.targets == later.targets else TrainingStats()
    kept |= {"fit": asdict(fit), "table_portions": {name: origin.table_shards[name] for name in linked}}
    complete(folder, kept, linked | {each.name: each.sha256 for each in written})
    return folder


def _dense(
    ranges: dict[tuple[str, int], Floats],
    earlier: RowModel,
    later: RowModel,
    before: dict[str, Axes],
    after: dict[str, Axes],
) -> Iterator[tuple[str, Floats]]:
    """Yield each tensor's [values, optimiser state and average]."""
    depth = len(next(iter(ranges.values())))
    for name, first in later.initial_values().items():
        block = np.zeros((depth, *first.shape), np.float32)
        block[0] = block[-1 if later.spec.average else 0] = first
        if name in earlier.spec.dense:
            learned = np.concatenate([ranges[key] for key in sorted(ranges) if key[0] == name], axis=1)
            learned = learned.reshape(depth, *earlier.spec.dense[name])
            block = carried(learned, block, before.get(name, ()), after.get(name, ()))
        yield name, block.reshape(depth, -1)
