"""A shard behind messages. It holds no socket, so tests can drive it with any order of messages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from paceline.arrays import Array
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard
from paceline.ps.stepping import Optimiser
from paceline.tables.rules import SGD
from paceline.wire.codecs import HALF, Codec, codec_named, decoded
from paceline.wire.message import BadMessage, Message
from paceline.wire.sockets import refusal

Reply = tuple[bytes, Message]


class Server:
    """Answers workers' claim, pull, look up, push, norm and release, and the coordinator's questions.

    Every message names a generation, which each reset raises, and a step. A question about a step that
    is not yet reached waits until it is, or for a slice's pull, until it is within the layout's slack.
    A worker has one too, for the tensors that it holds itself.
    """

    def __init__(self, layout: Layout, index: int, optimiser: Callable[[int], Optimiser] | None = None) -> None:
        """`optimiser` makes an empty one that stands after a step."""
        self._layout, self._index, self._optimiser = layout, index, optimiser
        self._reset(generation=0, step=0, age=0)

    def _reset(self, generation: int, step: int, age: int) -> None:
        self._generation = generation
        self.shard = Shard(self._layout, self._index, step, age, self._optimiser(step) if self._optimiser else None)
        self._unclaimed = step
        self._dense: dict[bool, dict[str, Array]] = {}  # As pulls get them, by whether in half precision.
        self._waiting: dict[bytes, Message] = {}  # A peer asks one question at a time.
        self._incomplete: dict[Slice, Contribution] = {}
        # Kept for one step past its own: a slice that reached only some servers is redone with the same values.
        self._served: dict[Slice, Message] = {}
        self._terms: dict[int, Message] = {}  # Of the step that was released last.
        self._dumping: Iterator[Part] = iter(())

    def warm_up(self) -> None:
        """Compile a step on throwaway state, so that the first real one meets no deadline late."""
        spec = self._layout.spec
        shard = Shard(Layout(replace(spec, rule=spec.rule or SGD(0), dense={"": (1,)}), 1), 0)
        ids = dict.fromkeys(shard.tables, np.zeros(1, np.uint64))
        like = shard.optimiser.values() | shard.table_rows(ids)
        sums: dict[str, Array] = {name: np.zeros(array.shape, spec.gradient_dtype) for name, array in like.items()}
        for start in range(2 if spec.rule or spec.tables else 0):
            shard.push(Slice(0, start, start + 1, 2), Contribution(1, sums, ids))

    def handle(self, peer: bytes, message: Message) -> Iterator[Reply]:
        shard, ledger = self.shard, self.shard.ledger
        step, held = ledger.step, len(shard.held)
        yield from self._answer(peer, message)
        if (ledger.step, len(shard.held)) != (step, held):
            self._dense = {}
            self._incomplete = {key: each for key, each in self._incomplete.items() if not ledger.is_applied(key.step)}
            self._served = {
                piece: reply
                for piece, reply in self._served.items()
                if piece.step >= min(step, ledger.step - 1) or not ledger.is_applied(piece.step)
            }
            waiting, self._waiting = self._waiting, {}
            for asker, question in waiting.items():
                yield from self._answer(asker, question)

    def _answer(self, peer: bytes, message: Message) -> Iterator[Reply]:
        try:
            generation, step = message.get("generation", int), message.get("step", int)
            if generation < self._generation or (generation > self._generation and message.kind != "reset"):
                raise BadMessage(f"The message is of generation {generation}, not {self._generation}.")
            if message.kind == "reset":
                self._reset(generation, step, message.get("age", int))
                self.shard.keeps_last = message.fields.get("checking") is True
                yield peer, Message("done")
            elif message.kind == "push":
                self._push(message)
            elif message.kind == "release":
                self._release(step, message.get("clipped", float))
            elif self._is_early(message, step):
                self._waiting[peer] = message
            else:
                yield peer, self._question(message)
        except BadMessage as error:
            yield peer, refusal(error)

    def _release(self, step: int, clipped: float) -> None:
        if step in self.shard.held:
            self._terms = {step: Message("terms", arrays=self.shard.held[step].terms)}
            self.shard.release(step, clipped)

    def _is_early(self, message: Message, step: int) -> bool:
        ledger = self.shard.ledger
        if message.kind == "norm":
            return not ledger.is_applied(step)
        if message.kind in ("look up", "claim", "waiting"):
            return False
        if message.kind == "pull" and len(Slice.named_in(message)):  # Scoring asks with an empty slice.
            return bool(self.shard.held) or not ledger.may_compute(step)
        return bool(self.shard.held) or step > ledger.step

    def _question(self, message: Message) -> Message:
        shard, step = self.shard, message.get("step", int)
        if message.kind == "pull":
            return self._pull(message)
        if message.kind == "look up":
            return Message("values", arrays=self._rows(message))
        if message.kind == "norm":
            held = shard.held.get(step)
            return Message("terms", arrays=held.terms) if held else self._terms.get(step, Message("done"))
        if message.kind == "claim":
            claimed = self._unclaimed
            self._unclaimed += claimed < message.get("stop", int)
            return Message("claimed", {"step": claimed})
        if message.kind == "usage":
            return Message("usage", shard.usage())
        if message.kind == "waiting":
            return Message("waiting", {"workers": [each.fields.get("worker") for each in self._waiting.values()]})
        if message.kind == "dump":
            if message.get("number", int) == 0:
                self._dumping = iter([shard.gradient()]) if message.fields.get("gradient") else shard.parts()
            part = next(self._dumping, None)
            return Message("done") if part is None else Message("part", arrays=part.arrays())
        if message.kind == "load":
            self._dense = {}
            shard.load(Part.from_arrays(dict(message.arrays)))
            return Message("done")
        raise BadMessage(f"A server does not know the message {message.kind!r:.60}.")

    def _pull(self, message: Message) -> Message:
        piece, ledger = Slice.named_in(message), self.shard.ledger
        if len(piece) and ledger.is_applied(piece.step):
            if piece not in self._served:
                raise BadMessage(f"The values for {piece} are gone.")
            return self._served[piece]
        if (half := "half" in message.fields) not in self._dense:
            # Copied once a step, because replies are sent from this memory while the next step is applied.
            values = self.shard.optimiser.values()
            self._dense[half] = {name: flat.copy() for name, flat in (self._halved(values) if half else values).items()}
        reply = Message("values", {"step": ledger.step}, self._dense[half] | self._rows(message))
        if len(piece):
            self._served[piece] = reply
        return reply

    def _rows(self, message: Message) -> dict[str, Array]:
        asked = [name for name in self.shard.tables if name in message.arrays]
        rows = self.shard.table_rows({name: message.array(name, np.uint64, None) for name in asked})
        return self._halved(rows) if "half" in message.fields else rows

    def _halved(self, values: dict[str, Array]) -> dict[str, Array]:
        buffers = self.shard.spec.buffers
        whole = {name: each for name, each in values.items() if each.dtype != np.float32 or name in buffers}
        return whole | {f"{name}/half": HALF.encode(values[name].reshape(-1)) for name in values if name not in whole}

    def _push(self, message: Message) -> None:
        piece, shard = Slice.named_in(message), self.shard
        if not shard.ledger.wants(piece):
            return
        contribution = self._incomplete.setdefault(piece, Contribution())
        codec = codec_named(message.get("compress", str)) if "compress" in message.fields else None

        def gradient(name: str, codec: Codec | None, *shape: int) -> Array:
            if codec is None or name in shard.spec.buffers:
                return message.array(name, shard.spec.gradient_dtype, *shape)
            values = decoded(message, name, codec, math.prod(shape))
            return values.astype(shard.spec.gradient_dtype, copy=False).reshape(shape)

        for name, stretch in shard.stretches.items():
            if name in message.arrays:
                contribution.sums[name] = gradient(name, codec, stretch.stop - stretch.start)
        for name, table in shard.tables.items():
            if name in message.arrays:
                ids = message.array(f"{name}/ids", np.uint64, None)
                contribution.sums[name] = gradient(name, codec and HALF, len(ids), table.spec.dim)
                contribution.ids[name] = ids
        if "rows" in message.fields:
            contribution.rows = message.get("rows", int)
            missing = {*shard.stretches, *shard.tables}.difference(contribution.sums)
            if not 0 <= contribution.rows <= len(piece) or (contribution.rows and missing and shard.spec.rule):
                raise BadMessage(f"{piece} ended with {contribution.rows} rows and without {sorted(missing)}.")
            contribution.read_at = self._served[piece].get("step", int) if piece in self._served else None
            shard.push(piece, self._incomplete.pop(piece))
