"""Sends orders to members and collects their answers, while watching for losses. It uses no socket and no clock."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, Protocol

from paceline.arrays import Array
from paceline.cluster.membership import Membership, Peer
from paceline.errors import PacelineError
from paceline.trainer.executor import MembershipChanged, PlanChanged
from paceline.transport.message import Message
from paceline.transport.sockets import silence

Question = tuple[Peer, Message]
Hearer = Callable[[int, Message], None]  # It is given the sender's place among the peers.

_MOST_BREAKS = 3


class OrderChannel(Protocol):
    """The members, as a coordinator reaches them."""

    membership: Membership
    beat_s: float

    def send(self, peer: Peer, message: Message) -> None: ...

    def hear(self) -> tuple[Peer, Message] | None:
        """Return the next message, or None after at most `beat_s` seconds."""


class MemberChannel(OrderChannel, Protocol):
    """What a training job's coordinator needs besides."""

    def line(self, peer: Peer) -> AbstractContextManager[Callable[[Message], Message]]:
        """Open a separate link to a server, for another thread. Yield a function that sends a request and waits."""

    def sleep(self, seconds: float) -> None:
        """Pause a thread that asks over a `line`."""

    def release(self, peer: Peer) -> None:
        """Tell a member that has handed everything over to exit."""

    def notice(self, text: str) -> None: ...

    def report_partition(self, report: dict[str, Any]) -> None: ...


class Dispatcher:
    """After `timeout_s` without an answer the executor regroups, up to `retries` times without progress."""

    def __init__(self, channel: OrderChannel, timeout_s: float, generation: int = 0, retries: int = 1) -> None:
        self._channel, self._timeout_s, self._retries = channel, timeout_s, retries
        # A successor's tickets start above its predecessor's, whose answers may still be on their way.
        self.generation, self._tickets = generation, count(generation + 1)
        self._stalls = self._breaks = 0
        self._streaming: dict[int, int] = {}  # The latest stream's unfinished tickets, and their peers' places.
        self._turns: dict[int, int] = {}
        self._hear_late: Hearer | None = None

    def progressed(self) -> None:
        self._stalls = self._breaks = 0

    def order(self, kind: str, step: int = 0, arrays: Mapping[str, Array] | None = None, **fields: Any) -> Message:
        return Message(kind, {"generation": self.generation, "step": step, "order": True} | fields, arrays or {})

    def ask(self, questions: Sequence[Question]) -> list[Message]:
        """Send each question, and return the answers in the same order."""
        answers = dict(filter(None, self._answers(questions, streams=False)))
        return [answers[number] for number in range(len(questions))]

    def ask_all(self, peers: Sequence[Peer], message: Message) -> list[Message]:
        return self.ask([(peer, message) for peer in peers])

    def stream(
        self, peers: Sequence[Peer], message: Message, late: Hearer | None = None
    ) -> Iterator[tuple[int, Message] | None]:
        """Yield each answer with its sender's place among the peers, until all have finished; and None now and then.

        If the stream is given up, `late` hears its answers that come during later questions.
        """
        self._hear_late = late
        return self._answers([(peer, message) for peer in peers], streams=True)

    def hear(self) -> tuple[Peer, Message] | None:
        heard = None if self._channel.membership.broken else self._channel.hear()
        if self._channel.membership.broken:
            self._breaks = 0
            raise MembershipChanged("A member is lost.")
        return heard

    def _answers(self, questions: Sequence[Question], streams: bool) -> Iterator[tuple[int, Message] | None]:
        owed = {next(self._tickets): number for number in range(len(questions))}
        for ticket, (peer, message) in zip(owed, questions, strict=True):
            self._channel.send(peer, Message(message.kind, {**message.fields, "ticket": ticket}, message.arrays))
        quiet_s, turns = 0.0, dict.fromkeys(owed, 0)
        if streams:
            self._streaming, self._turns = owed, turns
        while owed:
            heard = self.hear()
            ticket = heard[1].fields.get("ticket", 0) if heard else 0
            if heard and not streams and ticket in self._streaming:
                self._pass_on_late(ticket, heard[1])
            if heard is None or ticket not in owed or heard[1].kind == "fenced":
                # Counted in polls and not by the clock, so that suspending the whole job causes no timeout.
                if (quiet_s := quiet_s + self._channel.beat_s * (heard is None)) >= self._timeout_s:
                    raise self._stalled([questions[number][0] for number in owed.values()])
                yield None
                continue
            (peer, answer), quiet_s = heard, 0.0
            self._check(peer, answer)
            if not streams:
                yield owed.pop(ticket), answer
            elif (turn := answer.get("turn", int)) > turns[ticket]:
                raise self._broke(f"Some of {peer.name}'s answers were lost on the way.")
            elif turn == turns[ticket] and answer.kind == "finished":
                del owed[ticket]
            elif turn == turns[ticket]:
                turns[ticket] += 1
                yield owed[ticket], answer

    def _pass_on_late(self, ticket: int, answer: Message) -> None:
        if self._hear_late and answer.fields.get("turn") == self._turns[ticket] and answer.kind != "finished":
            self._turns[ticket] += 1
            self._hear_late(self._streaming[ticket], answer)

    def _check(self, peer: Peer, answer: Message) -> None:
        if answer.kind == "refused":
            raise PacelineError(f"{peer.name} refused: {answer.get('reason', str)}")
        if answer.kind == "plan changed":
            raise PlanChanged(answer.get("rows", int) if "rows" in answer.fields else None)
        if answer.kind == "broken":
            raise self._broke(f"{peer.name}: {answer.get('reason', str)}")

    def _broke(self, reason: str) -> PacelineError:
        self._breaks += 1
        return (MembershipChanged if self._breaks <= max(_MOST_BREAKS, self._retries) else PacelineError)(reason)

    def _stalled(self, owing: list[Peer]) -> PacelineError:
        """Return the error for a timeout. The first only causes a regroup, which reveals the stuck member."""
        self._stalls += 1
        error = silence(list(dict.fromkeys(peer.name for peer in owing)), self._timeout_s)
        return MembershipChanged(str(error)) if self._stalls <= self._retries else error
