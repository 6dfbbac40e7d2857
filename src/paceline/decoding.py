"""From bytes in any usual encoding to one spelling in UTF-8, so that a word has one id however it was saved.

Beautiful Soup does the decoding. It is imported only for text that is not UTF-8, since that takes a tenth of a second.
"""

import re
import unicodedata
from functools import lru_cache

# Spaces and a minus that look like the plain ones, and marks that cannot be seen.
_LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u2212": "-", "\ufeff": "", "\u200b": ""}
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")


def wide_encoding(head: bytes) -> str | None:
    """Name the encoding of text that starts so, if it is UTF-16 or UTF-32."""
    if b"\0" not in head:
        return None
    from bs4.dammit import EncodingDetector

    name = next(iter(EncodingDetector(head).encodings))
    return name if re.match(r"utf.(16|32)", name) else None


def is_utf8(raw: bytes) -> bool:
    return raw.isascii() or raw.decode(errors="ignore").encode() == raw


def _recoded(raw: bytes, encoding: str) -> bytes:
    from bs4 import UnicodeDammit

    return (UnicodeDammit(raw, ["utf-8", encoding, "latin-1"]).unicode_markup or "").encode()


@lru_cache(1 << 16)
def _recoded_letters(raw: bytes) -> bytes:
    return _recoded(raw, "windows-1252")


def as_utf8(raw: bytes, encoding: str | None = None) -> bytes:
    """What is not UTF-8 is in `encoding`, or else in Windows-1252, with which joined files often mix it."""
    if is_utf8(raw):
        return raw
    return _recoded(raw, encoding) if encoding else _BEYOND_ASCII.sub(lambda found: _recoded_letters(found[0]), raw)


def cleaned(raw: bytes, encoding: str | None = None) -> bytes:
    if raw.isascii():
        return raw
    text = unicodedata.normalize("NFC", as_utf8(raw, encoding).decode())
    for lookalike, plain in _LOOKALIKES.items():
        text = text.replace(lookalike, plain)
    return text.encode()
