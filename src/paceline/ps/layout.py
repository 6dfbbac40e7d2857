"""What a model's parameters are, and which server holds each.

Ids are mixed into a fixed number of logical shards, and dense tensors are cut into chunks of a fixed
size. Only the map from those to servers depends on the cluster.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding.limited import Limits
from paceline.embedding.rules import Rule
from paceline.embedding.shards import LOGICAL_SHARDS, shard_of
from paceline.embedding.table import PAGE_BYTES, Page, TableSpec
from paceline.kernels.jit import compiled

_CHUNK_VALUES = 4096

VALUE, CONSTANT, NUMBER = "value", "constant", "number"
AVERAGE = "average"  # The slot of a tensor's average over the steps. Where there is one, the model is scored with it.
ATTACHED = "attached."  # It starts the names of the constants that are `Setup.attachments`.
OPTIMISER = ""  # In a tensor's place, it names the state of a user's optimiser that belongs to no one tensor.


@dataclass(frozen=True)
class ModelSpec:
    dense: dict[str, tuple[int, ...]]  # in the order in which their gradients come
    tables: dict[str, TableSpec]
    rule: Rule | None  # None: the user's optimiser, which gets whole tensors, and may get no gradient for some.
    fixed_point_bits: int | None = None  # Under --exact, gradients are int64 with this many binary places.
    buffers: tuple[str, ...] = ()  # Among `dense`. What is pushed for one is its change, which is averaged.
    constants: tuple[str, ...] = ()  # Tensors that never change, and so stay with the workers.
    clip_norm: float | None = None
    double: bool = False
    decays: dict[str, float] = field(default_factory=dict)  # This times a dense tensor is added to its gradient.
    limits: Limits | None = None  # on each table's ids
    seldom: tuple[str, ...] = ()  # Among `dense`. Most steps push nothing for them, so no room is kept.
    # Among `buffers`. Each holds nothing, and is only a name under which to push what a pass wrote to that tensor.
    carriers: dict[str, str] = field(default_factory=dict)
    undivided: bool = False  # Whether the optimiser must have all dense tensors in one place.
    lockstep: bool = False  # Whether workers exchange values as they compute, so that even one with no rows must.
    follows_validation: bool = False  # Whether the optimiser must hear each validation's figure.
    table_rule: Rule | None = None  # The tables' own, which takes a step's summed gradient and not its mean.
    average: int = 0  # The most steps over which the dense tensors are averaged for scoring. 0: they are not.
    open_tables: bool = False  # Whether library clients create tables, which `tables` then does not list.

    @property
    def counts_sightings(self) -> bool:
        return self.limits is not None and self.limits.min_count > 1

    @property
    def gradient_dtype(self) -> type:
        return np.int64 if self.fixed_point_bits is not None else np.float64 if self.double else np.float32

    @property
    def takes_mean(self) -> bool:
        """Whether a step's sum is divided by its rows. A user's floats come as shares of the mean already."""
        return self.fixed_point_bits is not None if self.rule is None else self.rule.takes_mean

    def divided(self, allreduce: bool) -> tuple["ModelSpec", "ModelSpec"]:
        """Return what each worker holds, and what the servers hold."""
        no_dense = replace(self, dense={}, buffers=(), seldom=(), carriers={})
        return replace(self if allreduce else no_dense, tables={}), replace(
            no_dense if allreduce else self, constants=()
        )


@dataclass(frozen=True)
class Values:
    """The parameters that a slice needs: the dense tensors, and its ids' rows in the order requested."""

    dense: dict[str, Floats]
    rows: dict[str, Floats]


@dataclass(frozen=True)
class Part:
    """A bounded piece of a model's state, the unit of saving and restoring.

    A dense range is keyed by its tensor and offset, and is [1 + states, length]. If the model has an average, that
    is its last row. A table's is ids and
    rows of [n, 1 + states, dim]. A user's tensors are whole, keyed by name and by what they hold: the
    VALUE, a CONSTANT, or some optimiser state.

    Under limits, each of a table's ids has a last step, and those not yet admitted have counters: rows of
    (id, last step, sightings).
    """

    dense: dict[tuple[str, int], Floats]
    tables: dict[str, tuple[Ids, Floats]]
    whole: dict[tuple[str, str], Array] = field(default_factory=dict)
    last_steps: dict[str, Array] = field(default_factory=dict)
    counters: dict[str, Ids] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dense or self.tables or self.whole or self.counters)

    @classmethod
    def of_page(cls, name: str, page: Page) -> "Part":
        last_steps = {} if page.last_steps is None else {name: page.last_steps}
        return cls({}, {name: (page.ids, page.rows)}, last_steps=last_steps)

    @classmethod
    def bounded(cls, whole: dict[tuple[str, str], Array]) -> Iterator["Part"]:
        """Yield whole tensors in parts that end once they have a page's size."""
        part, size = cls({}, {}), 0
        for key, array in whole.items():
            part.whole[key], size = array, size + array.nbytes
            if size >= PAGE_BYTES:
                yield part
                part, size = cls({}, {}), 0
        if part:
            yield part

    def copy(self) -> "Part":
        return Part.from_arrays({key: array.copy() for key, array in self.arrays().items()})

    def arrays(self) -> dict[str, Array]:
        named: dict[str, Array] = {f"dense/{name}/{at}": block for (name, at), block in self.dense.items()}
        for name, (ids, rows) in self.tables.items():
            named |= {f"ids/{name}": ids, f"rows/{name}": rows}
        named |= {f"last/{name}": steps for name, steps in self.last_steps.items()}
        named |= {f"counters/{name}": counters for name, counters in self.counters.items()}
        return named | {f"whole/{slot}/{name}": array for (name, slot), array in self.whole.items()}

    @classmethod
    def from_arrays(cls, named: dict[str, Array]) -> "Part":
        part = cls({}, {})
        for key, array in named.items():
            kind, _, name = key.partition("/")
            if kind == "dense":
                name, _, offset = name.rpartition("/")
                part.dense[name, int(offset)] = array
            elif kind == "whole":
                slot, _, name = name.partition("/")
                part.whole[name, slot] = array
            elif kind == "ids":
                part.tables[name] = array, named[f"rows/{name}"]
            elif kind in ("last", "counters"):
                (part.last_steps if kind == "last" else part.counters)[name] = array
        return part


class Layout:
    """Assigns a model's parameters to a number of servers.

    `slack` is the staleness bound: how many steps early a slice may be computed. With None, whole batches apply as they
    arrive. `partial` says that the workers hold some of the parameters themselves.
    """

    def __init__(self, spec: ModelSpec, servers: int, slack: int | None = 0, partial: bool = False) -> None:
        self.spec, self.servers, self.slack = spec, servers, slack
        self.is_spread = partial or servers > 1
        self.shares_norm = spec.clip_norm is not None and self.is_spread
        self._owners = even_owners(max(1, servers))
        # For each server, its one range of each flattened tensor.
        self.ranges: list[dict[str, slice]] = [{} for _ in range(servers)]
        if spec.rule is None:
            self._place_whole()
        else:
            self._place_in_chunks()

    def _place_whole(self) -> None:
        loads = [0] * self.servers
        for name, shape in sorted(self.spec.dense.items(), key=lambda item: -math.prod(item[1])):
            if name not in self.spec.carriers:
                lightest = 0 if self.spec.undivided else loads.index(min(loads))
                self.ranges[lightest][name] = slice(0, math.prod(shape))
                loads[lightest] += math.prod(shape)
        for carrier, name in self.spec.carriers.items():
            holder = next(ranges for ranges in self.ranges if name in ranges)
            holder[carrier] = slice(0, math.prod(self.spec.dense[carrier]))

    def _place_in_chunks(self) -> None:
        servers = self.servers
        for number, (name, shape) in enumerate(self.spec.dense.items()):
            size = math.prod(shape)
            chunks = -(-size // _CHUNK_VALUES)
            cuts = [min(size, chunks * turn // servers * _CHUNK_VALUES) for turn in range(servers + 1)]
            for turn in range(servers):
                if cuts[turn] < cuts[turn + 1]:
                    # Rotated, so that small tensors do not all fall to one server.
                    self.ranges[(turn + number) % servers][name] = slice(cuts[turn], cuts[turn + 1])

    def route(self, ids: Ids) -> list[Indices]:
        """Return, for each server, where its ids are among these."""
        return route(ids, self._owners, self.servers)

    def group(self, ids: Ids) -> tuple[Indices, Indices]:
        """Return the ids' positions sorted by server, and the offsets at which each server's group starts and ends."""
        return _group_by_owner(ids, self._owners, self.servers)

    def spans_of(self, name: str) -> Indices:
        """Return the start and stop of each server's range of a flattened tensor, which may be empty."""
        ranges = [own.get(name, slice(0, 0)) for own in self.ranges]
        return np.array([(each.start, each.stop) for each in ranges], np.int64)

    def split(self, part: Part) -> list[Part]:
        """Split a part, which any layout may have written, among the servers. What none of them owns is dropped."""
        shares = [Part({}, {}) for _ in range(self.servers)]
        for (name, offset), block in part.dense.items():
            for share, ranges in zip(shares, self.ranges, strict=True):
                owned = ranges.get(name, slice(0, 0))
                start, stop = max(offset, owned.start), min(offset + block.shape[1], owned.stop)
                if start < stop:
                    share.dense[name, start] = block[:, start - offset : stop - offset]
        for name in part.tables if self.spec.open_tables else part.tables.keys() & self.spec.tables.keys():
            ids, rows = part.tables[name]
            for share, places in zip(shares, self.route(ids), strict=True):
                share.tables[name] = ids[places], rows[places]
                if name in part.last_steps:
                    share.last_steps[name] = part.last_steps[name][places]
        for name in part.counters.keys() & self.spec.tables.keys():
            for share, places in zip(shares, self.route(part.counters[name][:, 0].copy()), strict=True):
                share.counters[name] = part.counters[name][places]
        for (name, slot), array in part.whole.items():
            for share, ranges in zip(shares, self.ranges, strict=True):
                is_constant = name in self.spec.constants and slot in (VALUE, CONSTANT)
                if name in ranges or is_constant or (name == OPTIMISER and (ranges or self.spec.tables)):
                    share.whole[name, slot] = array
        return shares


def attached_among(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(ATTACHED): each.copy() for name, each in arrays.items() if name.startswith(ATTACHED)}


def even_owners(servers: int) -> Indices:
    """Return the server of each logical shard."""
    return np.arange(LOGICAL_SHARDS) % servers


def route(ids: Ids, owners: Indices, servers: int) -> list[Indices]:
    order, cuts = _group_by_owner(ids, owners, servers)
    return [order[cuts[server] : cuts[server + 1]] for server in range(servers)]


@compiled
def _group_by_owner(ids: Ids, owners: Indices, servers: int) -> tuple[Indices, Indices]:
    owner = np.empty(len(ids), np.int64)
    cuts = np.zeros(servers + 1, np.int64)
    for at in range(len(ids)):
        owner[at] = owners[shard_of(ids[at])]
        cuts[owner[at] + 1] += 1
    for server in range(servers):
        cuts[server + 1] += cuts[server]
    order, filled = np.empty(len(ids), np.int64), cuts.copy()
    for at in range(len(ids)):
        order[filled[owner[at]]] = at
        filled[owner[at]] += 1
    return order, cuts
