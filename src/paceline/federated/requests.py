"""What the coordinator asks of some clients at one time, and the interface that carries it to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from paceline.arrays import Array
from paceline.federated.stopping import StopCheck
from paceline.transport.message import BadMessage, Message


class Request:
    """One message to each of `clients`, and their replies. The task's `attempt` is unique, even over restarts."""

    task: Message
    clients: list[int]
    answered: set[int]
    personal: Mapping[int, Array] = {}  # An array for each client alone, beside the task's.

    @property
    def is_optional(self) -> bool:
        """Whether the run goes on even if nobody answers, so that absent sites are not worth waiting for."""
        return self.task.fields.get("topic") == "figures"

    def task_for(self, client: int) -> Message:
        return with_personal(self.task, self.personal.get(client))

    def add_reply(self, client: int, reply: Message) -> None:
        raise NotImplementedError

    def has_enough(self) -> bool:
        """Whether it can do without the sites that are known to be absent."""
        raise NotImplementedError


@dataclass
class Poll(Request):
    """A request whose replies, all of one kind, go to `accept`. That raises `BadMessage` to turn one down."""

    task: Message
    clients: list[int]
    reply_kind: str
    accept: Callable[[int, Message], None]
    least: int = 1
    answered: set[int] = field(default_factory=set)
    accepted: set[int] = field(default_factory=set)
    rejected: list[tuple[int, str]] = field(default_factory=list)

    def add_reply(self, client: int, reply: Message) -> None:
        answers = reply.fields.get("answers") == self.task.kind if reply.kind == "withheld" else False
        is_current = reply.fields.get("attempt") == self.task.fields["attempt"]
        if not (is_current and (answers or reply.kind == self.reply_kind)):
            return
        if client not in self.clients or client in self.answered:
            return
        self.answered.add(client)
        try:
            if reply.kind == "withheld":
                raise BadMessage(withheld_text(reply))
            self.accept(client, reply)
            self.accepted.add(client)
        except BadMessage as fault:
            self.rejected.append((client, str(fault) if reply.kind == "withheld" else "malformed"))

    def has_enough(self) -> bool:
        return len(self.accepted) >= self.least

    def faults(self) -> list[tuple[int, str]]:
        return self.rejected + [(each, "missing") for each in self.clients if each not in self.answered]


class ClientPool(Protocol):
    def collect(self, request: Request, check: StopCheck) -> None:
        """Send the request to its clients, and add the replies that arrive in time."""


def with_personal(task: Message, personal: Array | None) -> Message:
    return task if personal is None else Message(task.kind, task.fields, {**task.arrays, "personal": personal})


def withheld(task: Message, reason: str) -> Message:
    return Message("withheld", {"attempt": task.get("attempt", int), "answers": task.kind, "reason": reason})


def withheld_text(reply: Message) -> str:
    return f"withheld ({reply.fields.get('reason')!s:.200})"
