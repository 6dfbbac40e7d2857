"""The coordinator's side of a save: servers with shared storage write their own parts, and the others stream them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.cluster.dispatcher import MemberChannel
from paceline.cluster.membership import Peer
from paceline.errors import PacelineError
from paceline.ps.layout import Part
from paceline.ps.saved import WrittenPart, write_part
from paceline.trainer.executor import MembershipChanged, StateLost
from paceline.transport.message import Message

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.002, 0.05


@dataclass
class _Source:
    """A server's snapshot of one shard, whose parts take the numbers from `first` on."""

    server: Peer
    shard: str
    first: int
    parts: int
    ask: Callable[[Message], Message]
    known: int = 0
    quiet_s: float = 0.0


class ClusterSnapshot:
    """The state after a step: the workers' parts, `held` here, and the count of parts in each frozen copy.

    `frozen` names the generation and the step. It is written on the saving thread, and again if a server is lost.
    """

    def __init__(
        self,
        channel: MemberChannel,
        timeout_s: float,
        frozen: dict[str, int],
        held: list[Part],
        sizes: dict[tuple[Peer, str], int],
    ) -> None:
        self._channel, self._timeout_s, self._frozen, self._held, self._sizes = channel, timeout_s, frozen, held, sizes

    def write(self, draft: Path) -> Iterator[WrittenPart | None]:
        with ExitStack() as lines:
            writing, streaming = self._start(draft, lines)
            for number, part in enumerate(self._held):
                yield write_part(draft, number, part)
            for source in streaming:
                for number in range(source.parts):
                    reply = source.ask(self._question("read snapshot", shard=source.shard, number=number))
                    yield write_part(draft, source.first + number, Part.from_arrays(dict(reply.arrays)), source.shard)
            yield from self._await(draft, writing)
        for server in dict.fromkeys(server for server, _ in self._sizes if not server.gone):
            with suppress(MembershipChanged), self._channel.line(server) as ask:
                ask(self._question("thaw"))

    def _start(self, draft: Path, lines: ExitStack) -> tuple[list[_Source], list[_Source]]:
        """Have each shard written by the first of its holders that can. Return those, and those to be streamed."""
        holders: dict[str, list[Peer]] = {}
        for server, name in self._sizes:
            holders.setdefault(name, []).extend([] if server.gone else [server])
        if not all(holders.values()):
            raise StateLost(f"The state after step {self._frozen['step']} was lost before it was saved.")
        writing, streaming, first = list[_Source](), list[_Source](), len(self._held)
        for name, servers in holders.items():
            declined = []
            for server in servers:
                ask = lines.enter_context(self._channel.line(server))
                source = _Source(server, name, first, self._sizes[server, name], ask)
                if self._poll(draft, source).kind != "no storage":
                    writing.append(source)
                    break
                declined.append(source)
            else:
                streaming.append(source := declined[0])
            first += source.parts
        return writing, streaming

    def _await(self, draft: Path, writing: list[_Source]) -> Iterator[WrittenPart | None]:
        """Each part has its own deadline, so a large save is not taken for a stuck one."""
        pause_s = _FIRST_POLL_SECONDS
        while True:
            for source in writing:
                written = [WrittenPart(*each) for each in self._poll(draft, source).get("parts", list)]
                source.known += len(written)
                source.quiet_s = 0.0 if written else source.quiet_s + pause_s
                yield from map(partial(_present, draft, source.server), written)
                if source.quiet_s >= self._timeout_s:
                    raise PacelineError(
                        f"{source.server.name} has written no part of the checkpoint in {draft} for "
                        f"{self._timeout_s:g} seconds. Check its storage, or allow more with --set timeout=SECONDS."
                    )
            if not (writing := [source for source in writing if source.known < source.parts]):
                return
            yield None
            self._channel.sleep(pause_s := min(1.5 * pause_s, _POLL_SECONDS))

    def _poll(self, draft: Path, source: _Source) -> Message:
        fields = {"shard": source.shard, "draft": draft.name, "first": source.first, "known": source.known}
        reply = source.ask(self._question("write snapshot", **fields))
        if reply.kind == "write failed":
            raise OSError(reply.get("errno", int), f"{reply.get('reason', str)} (on {source.server.name})")
        return reply

    def _question(self, kind: str, **fields: object) -> Message:
        return Message(kind, {**self._frozen, **fields})


def _present(draft: Path, server: Peer, part: WrittenPart) -> WrittenPart:
    """Check that a server's file is visible here. A folder that is only synced between machines may lag."""
    with suppress(FileNotFoundError):
        if (draft / part.name).stat().st_size == part.size:
            return part
    raise PacelineError(
        f"{server.name} wrote {part.name} to {draft}, but the coordinator does not find all of it there. Earlier "
        "checkpoints are whole. Put --out on a file system that is shared or else local, then add --resume."
    )
