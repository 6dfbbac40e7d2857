"""Answers the messages for one copy of a shard. It uses no socket, so tests can deliver them in any order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.arrays import Array
from paceline.embedding.rules import SGD
from paceline.ps import shared_step
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import Optimiser
from paceline.ps.placement import ReplicaStatus
from paceline.ps.shard import Contribution, Shard
from paceline.ps.step_blocks import StepBlockQueue, TakeStepBlock
from paceline.transport.codecs import HALF, Codec, codec_named, decoded
from paceline.transport.mailbox import Mailboxes
from paceline.transport.message import DONE, BadMessage, Message, answering
from paceline.transport.sockets import refusal

Reply = tuple[bytes, Message]

_KEPT_TERMS = 1024


@dataclass
class _PendingSlice:
    """A slice's gradients, which may come in several numbered messages."""

    contribution: Contribution = field(default_factory=Contribution)
    numbers: set[int] = field(default_factory=set)
    last: int | None = None


class Server:
    """Serves the workers' pulls and pushes, and the coordinator's orders.

    Every message names a generation and a step. The generation rises whenever the members change, and messages from an
    older one are rejected. A request for a future step waits until that step is reached; a pull is answered as soon as
    the staleness bound allows. A worker also has a `Server`, for the tensors that it holds itself.
    """

    def __init__(
        self,
        layout: Layout,
        index: int,
        optimiser: Callable[[int], Optimiser] | None = None,
        mailboxes: Mailboxes | None = None,
        take_step_block: TakeStepBlock | None = None,
    ) -> None:
        """`optimiser(step)` returns an empty optimiser whose schedule is at that step."""
        self._layout, self._index, self._optimiser = layout, index, optimiser
        self._mailboxes, self._take_step_block = mailboxes, take_step_block
        self._reset(generation=0, step=0, age=0)

    def _reset(self, generation: int, step: int, age: int) -> None:
        self.shard = Shard(self._layout, self._index, step, age, self._optimiser(step) if self._optimiser else None)
        # A worker's own tensors step last, so their past is never asked for.
        is_served = self._layout.servers > 1 or bool(self._layout.spec.tables)
        self.shard.keeps_past = is_served and self._layout.is_spread and self._layout.slack == 0
        self.is_whole = False  # Until it is told that all of its state has been loaded.
        self._terms: dict[int, Message] = {}  # Of the latest steps that were released.
        self.halt(generation)

    def halt(self, generation: int) -> ReplicaStatus | None:
        """Start a new generation and drop unfinished work. Return this copy's progress, if it is fully loaded."""
        shard, self._generation = self.shard, generation
        shard.halt()
        self._unclaimed, self._owed = 0, list[int]()
        self._halved_dense: tuple[object, dict[str, Array]] = None, {}
        self._waiting: dict[bytes, Message] = {}  # A peer asks one question at a time.
        self._incomplete: dict[Slice, _PendingSlice] = {}
        self._read_at: dict[Slice, int] = {}
        self._dumping: Iterator[Part] = iter(())
        self._ranks: dict[int, bytes] = {}  # The workers that post their slices in shared memory.
        self._step_blocks = StepBlockQueue(shard, self._take_step_block) if self._take_step_block else None
        if self._mailboxes is not None:  # After a rollback, the same steps are posted again.
            self._mailboxes.clear()
        status = ReplicaStatus(shard.ledger.beyond, shard.ledger.gaps(), shard.rows, shard.age, shard.earliest_step())
        return status if self.is_whole else None

    def warm_up(self) -> None:
        """Compile a step on throwaway state, so that the first real one meets no deadline late."""
        spec = self._layout.spec
        shard = Shard(Layout(replace(spec, rule=spec.rule or SGD(0), dense={"": (1,)}), 1), 0)
        if self._mailboxes is not None and spec.rule is not None:
            self._mailboxes.warm_up(spec.gradient_dtype)
        ids = dict.fromkeys(shard.tables, np.zeros(1, np.uint64))
        like = shard.optimiser.values() | shard.table_rows(ids)
        sums: dict[str, Array] = {name: np.zeros(array.shape, spec.gradient_dtype) for name, array in like.items()}
        sightings = dict.fromkeys(shard.tables, np.ones(1, np.uint32))
        for start in range(2 if spec.rule or spec.tables else 0):
            shard.push(Slice(0, start, start + 1, 2), Contribution(1, sums, ids, sightings=sightings))

    def handle(self, peer: bytes, message: Message) -> Iterator[Reply]:
        shard, ledger = self.shard, self.shard.ledger
        step, held = ledger.step, len(shard.held)
        if message.kind in ("posted", "step_block", "claim step block"):
            yield from self._step_together(peer, message)
        else:
            yield from self._answer(peer, message)
        if message.kind == "push" and "pull" in message.fields:
            yield from self._answer(peer, _pull_within(message))
        if (ledger.step, len(shard.held)) != (step, held):
            self._incomplete = {key: each for key, each in self._incomplete.items() if not ledger.is_applied(key.step)}
            self._read_at = {key: each for key, each in self._read_at.items() if not ledger.is_applied(key.step)}
            waiting, self._waiting = self._waiting, {}
            for asker, question in waiting.items():
                yield from self._answer(asker, question)

    def _step_together(self, peer: bytes, message: Message) -> Iterator[Reply]:
        """Handle the messages whose replies may go to other workers than their sender."""
        try:
            if message.get("generation", int) != self._generation:
                yield peer, Message("fenced")
            elif not self.is_whole:
                return  # The message was sent before the state was reloaded.
            elif message.kind != "posted" and self._step_blocks is not None:
                yield from self._step_blocks.handle(peer, message)
            elif message.kind != "posted" or self._mailboxes is None:
                raise BadMessage(f"This server cannot take the message {message.kind!r}.")
            elif shared_step.answer(self.shard, self._index, self._mailboxes, message):
                notice = Message("answered", {"answered": message.get("step", int)})
                yield from ((worker, notice) for worker in self._ranks.values())
        except BadMessage as error:
            yield peer, refusal(error)

    def _answer(self, peer: bytes, message: Message) -> Iterator[Reply]:
        try:
            reply = self._reply(peer, message)
        except BadMessage as error:
            reply = refusal(error)
        if reply is not None:
            yield peer, answering(message, reply)

    def _reply(self, peer: bytes, message: Message) -> Message | None:
        generation, step = message.get("generation", int), message.get("step", int)
        if generation < self._generation or (generation > self._generation and message.kind != "reset"):
            return Message("fenced")
        if message.kind == "reset":
            self._reset(generation, step, message.get("age", int))
            self.shard.rows, self.shard.keeps_last = message.get("rows", int), message.fields.get("checking") is True
            return DONE
        if message.kind == "push":
            self._push(message)
        elif message.kind == "release":
            self._release(step, message.get("clipped", float))
        elif not self._is_early(message, step):
            return self._question(peer, message)
        elif peer not in self._waiting or _ticket(self._waiting[peer]) <= _ticket(message):
            self._waiting[peer] = message
        return None

    def _release(self, step: int, clipped: float) -> None:
        if step in self.shard.held:
            self._terms[step] = Message("terms", arrays=self.shard.held[step].terms)
            if len(self._terms) > (_KEPT_TERMS if self._layout.slack is None else self._layout.slack + 1):
                del self._terms[next(iter(self._terms))]
            self.shard.release(step, clipped)

    def _is_early(self, message: Message, step: int) -> bool:
        ledger = self.shard.ledger
        if message.kind == "norm":
            return not ledger.is_applied(step)
        if message.kind in ("look up", "claim", "validated"):
            return False
        if message.kind == "pull" and len(Slice.named_in(message)):  # Scoring asks with an empty slice.
            return bool(self.shard.held) or not ledger.may_compute(step)
        # A step that awaits its clipping factor may need this very worker, so only earlier ones count.
        return step > ledger.step or any(held < step or self._layout.slack is None for held in self.shard.held)

    def _question(self, peer: bytes, message: Message) -> Message:
        shard, step = self.shard, message.get("step", int)
        if message.kind in ("pull", "look up"):
            return self._pull(peer, message)
        if message.kind == "norm":
            held = shard.held.get(step)
            return Message("terms", arrays=held.terms) if held else self._terms.get(step, DONE)
        if message.kind == "claim":
            claimed = self._owed.pop(0) if self._owed else max(self._unclaimed, shard.ledger.beyond)
            self._unclaimed = max(self._unclaimed, claimed + (claimed < message.get("stop", int)))
            return Message("claimed", {"step": claimed})
        if message.kind == "usage":
            return Message("usage", shard.usage() | {"rows": shard.rows})
        if message.kind == "sketch":
            return Message("sketch", arrays=shard.optimiser.sketch())
        if message.kind == "dump":
            if message.get("number", int) == 0:
                self._dumping = iter([shard.gradient()]) if message.fields.get("gradient") else shard.parts()
            part = next(self._dumping, None)
            return DONE if part is None else Message("part", arrays=part.arrays())
        if message.kind == "load":
            shard.load(Part.from_arrays(dict(message.arrays)))
        elif message.kind == "seal":
            self.is_whole = True
        elif message.kind == "owe":  # Under async: batches to hand out again, and then none before `beyond`.
            self._owed, self._unclaimed = message.get("steps", list), message.get("beyond", int)
        elif message.kind == "validated":
            shard.optimiser.validated(step, message.get("figure", float))
        elif message.kind == "reach":
            return Message("done", self._figures())
        else:
            raise BadMessage(f"A server does not know the message {message.kind!r:.60}.")
        return DONE

    def _figures(self) -> dict[str, object]:
        return {"figures": found} if (found := self.shard.figures()) else {}

    def _pull(self, peer: bytes, message: Message) -> Message:
        piece, shard = Slice.named_in(message), self.shard
        step, half = piece.step if len(piece) else None, "half" in message.fields
        if "rank" in message.fields:
            self._ranks[message.get("rank", int)] = peer
        if message.kind == "pull" and len(piece):
            self._read_at[piece] = shard.ledger.step
        if "to_replica" in message.fields:  # A replica only has to keep in step, and returns no values.
            return Message("values")
        asked = {name: message.array(name, np.uint64, None) for name in shard.tables if name in message.arrays}
        rows, dense = shard.table_rows(asked, step), shard.published(step) if message.kind == "pull" else {}
        if dense and not piece.size:
            dense = dense | {name: flat.copy() for name, flat in shard.optimiser.averages().items()}
        if half and dense and self._halved_dense[0] is not dense:
            self._halved_dense = dense, self._halved(dense)
        if half:
            rows, dense = self._halved(rows), dense and self._halved_dense[1]
        return Message("values", self._figures(), dense | rows)

    def _halved(self, values: dict[str, Array]) -> dict[str, Array]:
        buffers = self.shard.spec.buffers
        whole = {name: each for name, each in values.items() if each.dtype != np.float32 or name in buffers}
        return whole | {f"{name}/half": HALF.encode(values[name].reshape(-1)) for name in values if name not in whole}

    def _push(self, message: Message) -> None:
        piece, shard = Slice.named_in(message), self.shard
        if not shard.ledger.wants(piece):
            return
        arriving = self._incomplete.setdefault(piece, _PendingSlice())
        contribution = arriving.contribution
        codec = codec_named(message.get("compress", str)) if "compress" in message.fields else None

        def gradient(name: str, codec: Codec | None, *shape: int) -> Array:
            if codec is None or name in shard.spec.buffers:
                return message.array(name, shard.spec.gradient_dtype, *shape)
            values = decoded(message, name, codec, math.prod(shape))
            return values.astype(shard.spec.gradient_dtype, copy=False).reshape(shape)

        for name, span in shard.ranges.items():
            if name in message.arrays:
                contribution.sums[name] = gradient(name, codec, span.stop - span.start)
        for name, table in shard.tables.items():
            if name in message.arrays:
                ids = message.array(f"{name}/ids", np.uint64, None)
                contribution.sums[name] = gradient(name, codec and HALF, len(ids), table.spec.dim)
                contribution.ids[name] = ids
                if shard.spec.counts_sightings:
                    contribution.sightings[name] = message.array(f"{name}/sightings", np.uint32, len(ids))
        arriving.numbers.add(number := message.get("number", int))
        if "rows" in message.fields:
            contribution.rows, arriving.last = message.get("rows", int), number
            contribution.count = message.get("count", float) if "count" in message.fields else None
        if len(arriving.numbers) - 1 == arriving.last:
            missing = {*shard.ranges, *shard.tables}.difference(contribution.sums)
            if not 0 <= contribution.rows <= len(piece) or (contribution.rows and missing and shard.spec.rule):
                raise BadMessage(f"{piece} ended with {contribution.rows} rows and without {sorted(missing)}.")
            contribution.read_at = self._read_at.get(piece)
            shard.push(piece, self._incomplete.pop(piece).contribution)


def _pull_within(push: Message) -> Message:
    """Return the pull for a worker's next slice, which came with its gradients."""
    ids = {name.removesuffix("/pull"): array for name, array in push.arrays.items() if name.endswith("/pull")}
    return Message("pull", {**push.fields, **push.get("pull", dict)}, ids)


def _ticket(message: Message) -> int:
    return message.get("ticket", int) if "ticket" in message.fields else 0
