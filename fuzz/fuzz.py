"""Fuzz a decoder or a parser with atheris: `python fuzz/fuzz.py TARGET -max_total_time=120`.

numba checks no bounds, and atheris cannot see into compiled code. So the parsers run here as plain
Python, where every index is checked and every branch guides the search, with their raw memory
operations replaced by checked ones. With `--compiled` they run compiled, with numba's bounds checks on.
"""

import ctypes
import os
import sys
import tempfile
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

COMPILED = "--compiled" in sys.argv
os.environ["NUMBA_BOUNDSCHECK" if COMPILED else "NUMBA_DISABLE_JIT"] = "1"

import atheris  # noqa: E402
import numpy as np  # noqa: E402

TEXT = None


def checked_bytes(address, length):
    if TEXT is None:
        return ctypes.string_at(int(address), int(length))
    within = (0 <= int(address) - text.ctypes.data <= len(text) - length for text in (TEXT, cells._TRUTHS))
    assert any(within), "a raw read left the text"
    return ctypes.string_at(int(address), int(length))


def checked_number(size, address):
    return np.uint64(int.from_bytes(checked_bytes(address, size), "little"))


from paceline.kernels import memory  # noqa: E402

if not COMPILED:
    warnings.simplefilter("ignore", RuntimeWarning)  # Hashes overflow on purpose.
    memory.load_byte, memory.load_half, memory.load_word = (partial(checked_number, size) for size in (1, 4, 8))
    memory.count_ones = lambda word: int(word).bit_count()
    memory.match_bytes = lambda address, wanted: np.uint64(
        sum((byte in wanted) << at for at, byte in enumerate(checked_bytes(address, 64)))
    )
    memory.find_byte = lambda address, byte, length: (checked_bytes(address, length) + bytes([byte])).index(byte)
    memory.trailing_zeros = lambda word: (int(word) & -int(word) or 1 << 64).bit_length() - 1
    memory.prefetch = lambda address: None

with nullcontext() if COMPILED else atheris.instrument_imports(include=["paceline"]):
    from paceline.data import cells
    from paceline.data.formats import FormatSniffer
    from paceline.data.options import ReadOptions
    from paceline.data.reading import describe, parser_for, with_found
    from paceline.data.requests import in_memory
    from paceline.decoding import cleaned
    from paceline.errors import InputError
    from paceline.library.registry import Registry
    from paceline.library.server import TableServer
    from paceline.transport.message import MAGIC, BadMessage, Message, decode, encode

TABLE = {
    "name": "t",
    "spec": {"dim": 1, "spread": 0.0, "key": 0, "centre": 0.0, "normal": False},
    "size": 9,
    "rule": {"name": "Adam", "lr": 0.1, "betas": [0.9, 0.99], "eps": 1e-8},
    "attempt": 1,
}
FIELDS = {"client": "c", "number": 0, "floor": 0, "generation": 0, "steps": 1, "page": 0, "state": True, "table": TABLE}
FIELDS |= {"name": "t", "request": "r", "lease": 1.0, "fills": False, "worker": 0, "workers": 2, "staleness": 0}
ARRAYS = {"ids": np.ones(2, np.uint64), "rows": np.ones((2, 1), np.float32)}
CUT = b"\0\xff\0"
SEEDS = {
    "libsvm": [b"# note\n+1 qid:3 0:1 18446744073709551615:-2.5e3 # end\n-1\t7:.5\n3:1"],
    "libffm": [b"1 0:7:0.5 1:99:1\n0 2:3:1e-2"],
    "vw": [b"1 2.5 0 'tag|space:2 a b:-1.5 :3 | c\n-1 tag|x y\n| z"],
    "criteo": [b"\t".join([b"1", b"-3", b"2.5e1", *[b""] * 11, b"68fd1e64", *[b"a"] * 25])],
    "table": [b'Title\nlabel;x;city;tags\nyes;1.234,5;"a;""b\nc";p|q\nno;NA;3.0;p\n;;;\nno;2;TRUE;\n'],
    "wire": [
        CUT.join(map(bytes, encode(Message(kind, FIELDS, ARRAYS), b"")))[len(MAGIC) :]
        for kind in ("push", "pull", "page", "fill", "open", "join")
    ],
}


def wire(data):
    with suppress(BadMessage):
        message = decode((MAGIC + data).split(CUT), b"")
        if COMPILED:  # The tables prefetch and map memory, which plain Python cannot follow.
            list(TableServer(None, 0, 1).handle(b"peer", replace(message, fields={"client": "c", **message.fields})))
        list(Registry().handle(b"peer", message, 0.0))


def rows(format, data):
    global TEXT
    head = cleaned(data).split(b"\n")
    if not b"".join(head).strip():
        return
    for chosen in ("auto", format):
        with suppress(InputError):
            layout = FormatSniffer(ReadOptions(format=chosen))("fuzz", head)
            text = b"\n".join(head[layout.dialect.skipped :] if layout.dialect else head)
            TEXT = None  # Finding the lines is checked with their parsing.
            given = in_memory(layout.dialect.tidying(True).whole(text) if layout.dialect else text, layout, True)
            TEXT, settings = given.lines.text, with_found(ReadOptions(), given.records)
            parse = parser_for(settings, describe(settings, given.records, given.lines, lambda _: None))
            for labelled in (False, True):
                check(partial(parse, given.records, given.lines, need_labels=labelled), len(given))


def check(parse, count):
    found = parse(skip_bad=True)
    assert np.isfinite(found.values).all()
    assert np.isfinite(found.weights).all()
    assert set(found.labels[~np.isnan(found.labels)].tolist()) <= {0, 1}
    assert (found.offsets[0], found.offsets[-1]) == (0, len(found.ids))
    with suppress(InputError):
        assert len(parse(skip_bad=False)) == count


if __name__ == "__main__":
    target, *options = [word for word in sys.argv[1:] if word != "--compiled"]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        one_input = wire if target == "wire" else lambda data: rows(target, data)
        atheris.Setup(
            [sys.argv[0], corpus, "-max_len=600", "-len_control=0", "-keep_seed=1", *options],
            atheris.instrument_func(one_input),
        )
        atheris.Fuzz()
