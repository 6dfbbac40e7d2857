"""The coordinator's side of a load: which server reads which part of a checkpoint, and which parts it streams."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.membership import Peer
from paceline.cluster.shard_copies import Copy
from paceline.ps.files import ORIGIN
from paceline.ps.layout import Layout, Part, even_owners
from paceline.ps.placement import Placement, parse_shard_name, shard_name
from paceline.ps.saved import read_outline, read_part
from paceline.trainer.checkpoints import Checkpoint

log = logging.getLogger(__name__)


class CheckpointLoader:
    """Reads every part, each verified by the process that reads it. Methods yield the fraction that is done.

    A server that finds no file with the right checksum may lack the storage, or the file may be damaged. Either way the
    coordinator then reads the rest of that server's parts, so only the coordinator reports damage.
    """

    def __init__(self, dispatcher: Dispatcher, run: Path, checkpoint: Checkpoint, placement: Placement[Peer]) -> None:
        self._dispatcher, self._checkpoint, self._placement = dispatcher, checkpoint, placement
        self._name = checkpoint.path.name if checkpoint.path.parent == run / "checkpoints" else ORIGIN
        # The shards for which each server is to read each file, and the copies for which the coordinator is.
        self._queues: dict[Peer, deque[tuple[str, list[str]]]] = {server: deque() for server, _ in placement.copies()}
        self._streamed: dict[str, list[Copy]] = {}

    def load(
        self, layout: Layout, for_workers: Callable[[Part], bool], send: Callable[[Part, list[Copy]], None]
    ) -> Iterator[float]:
        """`send` hands a part to the workers, if it has something `for_workers`, and to some copies."""
        holders = dict(zip(self._placement.names(), self._placement.holders, strict=True))
        for file in self._checkpoint.checksums:
            shards, is_workers = self._needed_by(file, layout, for_workers)
            wanted: dict[Peer, list[str]] = {}
            for name in shards:
                for server in holders[name]:
                    wanted.setdefault(server, []).append(name)
            for server, names in wanted.items():
                self._queues[server].append((file, names))
            if is_workers or not wanted:
                self._streamed[file] = []
        return self._read(send)

    def verify(self) -> Iterator[float]:
        queues = list(self._queues.values())
        for number, file in enumerate(self._checkpoint.checksums):
            if queues:
                queues[number % len(queues)].append((file, []))
            else:
                self._streamed[file] = []
        return self._read(lambda *_: None)

    def _needed_by(self, file: str, layout: Layout, for_workers: Callable[[Part], bool]) -> tuple[list[str], bool]:
        """Return the shards that have a share in a file, and whether the workers have."""
        if (writer := self._checkpoint.table_shards.get(file)) is not None:
            return _overlapping(writer, layout.servers), False
        if (outline := read_outline(self._checkpoint.path / file)) is None:
            return [], False
        tensors, has_rows = outline
        shares = zip(self._placement.names(), layout.split(tensors), strict=True)
        return [name for name, share in shares if share or has_rows], for_workers(tensors)

    def _read(self, send: Callable[[Part, list[Copy]], None]) -> Iterator[float]:
        """All servers read at once, one part for each order, so that each part has its own deadline."""
        checksums, done = self._checkpoint.checksums, 0
        while queues := {server: queue for server, queue in self._queues.items() if queue}:
            orders = []
            for server, queue in queues.items():
                file, shards = queue[0]
                fields = {"checkpoint": self._name, "file": file, "sha256": checksums[file], "shards": shards}
                orders.append((server, self._dispatcher.order("load file", 0, None, **fields)))
            for (server, queue), reply in zip(queues.items(), self._dispatcher.ask(orders), strict=True):
                if reply.kind == "done":
                    queue.popleft()
                    continue
                log.info("%s cannot read %s, so its parts pass through here.", server.name, queue[0][0])
                while queue:
                    file, shards = queue.popleft()
                    self._streamed.setdefault(file, []).extend((server, name) for name in shards)
            done += 1
            yield done / (done + max(map(len, queues.values())) + len(self._streamed))
        for number, file in enumerate(sorted(self._streamed), 1):
            send(read_part(self._checkpoint.path, file, checksums[file]), self._streamed[file])
            yield (done + number) / (done + len(self._streamed))


@cache
def _overlapping(writer: str, count: int) -> list[str]:
    """Return those of `count` shards that own any of the logical shards that the writer's shard had."""
    number, of = parse_shard_name(writer)
    return [shard_name(count, each) for each in sorted(set(even_owners(count)[number::of].tolist()))] if count else []
