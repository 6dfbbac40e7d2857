"""sent.jsonl: a line for every message that leaves a site, written before it leaves."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.storage import writing_to
from paceline.transport.message import Message

NAME = "sent.jsonl"

_SHOWN_VALUES = 256
_CONTENTS = {
    "hello": "This site's name, to ask for the study's settings.",
    "describe": "The names and types of the columns, the classes, and the counts of rows.",
    "next": "Only a request for the next task.",
    "farewell": "Only word that the final model has arrived.",
    "withheld": "Only word that this site does not answer, and why.",
    "update": "This site's change to the model, unmasked.",
    "keys": "New public keys for one secure sum.",
    "shares": "Shares of this site's secrets for that sum, each encrypted for one other site.",
    "masked": "This site's term of that sum, masked.",
    "confirm": "A signature under the list of the sites in that sum.",
    "reveal": "Shares that remove the masks from that sum, and from no single term.",
}
_TOPICS = {
    "sums": "counts and sums of the columns",
    "spreads": "sums of squares of the columns, and counts of hashed categories",
    "review": "which columns differ from the other sites'",
    "octaves": "a histogram of each column's magnitudes",
    "ranges": "clipped sums of the columns",
    "figures": "sums of the model's errors and scores on held-out rows",
}


class SentLog:
    def __init__(self, folder: Path, address: str) -> None:
        self._path, self._address = folder / NAME, address
        self._subject: dict[str, Any] = {}
        self.is_noised = False

    def note_request(self, request: Message) -> None:
        """Remember what is being answered, since a masked message does not show it."""
        if request.kind == "task":
            self._subject = {"about": "the model's update", "round": request.fields.get("round")}
        elif request.kind == "question":
            self._subject = {"about": _TOPICS.get(str(request.fields.get("topic")), "an unknown question")}

    def record(self, message: Message) -> None:
        contents = _CONTENTS.get(message.kind, "This site's answer to a question, unmasked.")
        line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "to": self._address, "message": message.kind}
        line |= {"contents": contents, **(self._subject if "attempt" in message.fields else {})}
        noised = {"noised": self.is_noised} if message.kind in ("update", "answer", "masked") else {}
        # The proof is the site's password.
        fields = {name: "(not shown)" if name == "proof" else each for name, each in message.fields.items()}
        arrays = {name: _summary(each, message.kind in ("update", "answer")) for name, each in message.arrays.items()}
        with writing_to(self._path), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(line | noised | {"fields": fields, "arrays": arrays}, ensure_ascii=False) + "\n")


def _summary(array: Array, is_plain: bool) -> dict[str, Any]:
    """Keys, shares and masked values are only ever shown by their digests."""
    found = {"type": str(array.dtype), "shape": array.shape, "bytes": array.nbytes}
    found["sha256"] = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    is_shown = is_plain and array.size <= _SHOWN_VALUES and np.isfinite(array).all()
    return found | ({"values": array.tolist()} if is_shown else {})
