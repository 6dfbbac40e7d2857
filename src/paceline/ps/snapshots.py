"""A server's snapshots while a checkpoint is saved: it writes their parts itself, or hands them over one by one."""

from dataclasses import dataclass, field

from paceline.ps.files import CheckpointFiles, PartWriter
from paceline.ps.shard import Shard, Snapshot
from paceline.transport.message import DONE, BadMessage, Message

_MOST_REPORTED = 1024  # parts in one answer, which keeps its header small


@dataclass
class _FrozenShard:
    moment: tuple[int, int]
    snapshot: Snapshot
    writers: dict[str, PartWriter] = field(default_factory=dict)  # by draft: a save starts again for each lost server


class Snapshots:
    """Each shard's latest snapshot. Requests about them may be repeated, and are answered in any generation."""

    QUESTIONS = ("write snapshot", "read snapshot", "thaw")

    def __init__(self, files: CheckpointFiles) -> None:
        self._files, self._frozen = files, dict[str, _FrozenShard]()

    def freeze(self, order: Message, shard: Shard) -> Message:
        self._drop(name := order.get("shard", str))
        self._frozen[name] = _FrozenShard(_moment(order), snapshot := Snapshot(shard))
        return Message("frozen", {"parts": len(snapshot)})

    def answer(self, question: Message) -> Message:
        moment = _moment(question)
        if question.kind == "thaw":
            for shard in [name for name, each in self._frozen.items() if each.moment <= moment]:
                self._drop(shard)
            return DONE
        frozen = self._frozen.get(question.get("shard", str))
        if frozen is None or frozen.moment != moment:
            raise BadMessage(f"There is no snapshot of the state after step {moment[1]}.")
        if question.kind == "write snapshot":
            return self._write(question, frozen)
        if not 0 <= (number := question.get("number", int)) < len(frozen.snapshot):
            raise BadMessage(f"There is no such part of the state after step {moment[1]}.")
        return Message("part", arrays=frozen.snapshot[number].arrays())

    def _write(self, question: Message, frozen: _FrozenShard) -> Message:
        """Start writing, unless that has begun. Report the parts written since the `known` ones."""
        draft, known = question.get("draft", str), question.get("known", int)
        if (writer := frozen.writers.get(draft)) is None:
            writer = self._files.write(frozen.snapshot, draft, question.get("first", int), question.get("shard", str))
            if writer is None:
                return Message("no storage")
            frozen.writers[draft] = writer
        if isinstance(error := writer.error, OSError):
            return Message("write failed", {"errno": error.errno or 0, "reason": error.strerror or str(error)})
        if error is not None:
            raise BadMessage(f"It could not write its parts of the checkpoint: {error!r}")
        return Message("written", {"parts": writer.written[known : known + _MOST_REPORTED]})

    def _drop(self, shard: str) -> None:
        """Cancel the snapshot's writers and forget it. Only a shard's latest snapshot is safe to read."""
        if shard in self._frozen:
            for writer in self._frozen.pop(shard).writers.values():
                writer.cancel()


def _moment(message: Message) -> tuple[int, int]:
    """Identify a snapshot. The step is not enough, since a rollback repeats it in a later generation."""
    return message.get("generation", int), message.get("step", int)
