"""Waiting for a stream's first rows, from which its columns are told."""

import glob
import os
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from paceline.data.formats import FormatSniffer
from paceline.data.reading import SAMPLE_BLOCKS
from paceline.data.records import BLOCK_ROWS
from paceline.errors import InputError
from paceline.object_storage import is_url
from paceline.streaming import pipe
from paceline.streaming.folder import FolderStream
from paceline.trainer.folder import INCOMING
from paceline.trainer.streams import StreamDataset

_SAMPLE_ROWS, _ENOUGH_ROWS = SAMPLE_BLOCKS * BLOCK_ROWS, 200
_EXPECTED_ROWS = 250_000  # Its defaults have small batches, which a stream can soon fill.
_LOOK_SECONDS, _GATHER_SECONDS, _LONGEST_GATHER_SECONDS, _NOTICE_SECONDS = 0.02, 1.0, 5.0, 2.0


def is_pipe(patterns: Sequence[str]) -> bool:
    return patterns[0] == "/dev/stdin" or (os.path.exists(patterns[0]) and stat.S_ISFIFO(os.stat(patterns[0]).st_mode))


def open_stream(sniff: FormatSniffer, spool: Path, notify: Callable[[str], None]) -> StreamDataset:
    """It waits as long as no row has come, since a stream may be idle."""
    patterns, piped = sniff.settings.data, None
    if len(patterns) == 1 and is_pipe(patterns):
        folder = spool / INCOMING  # Under --resume, it is a link to the rows that the run has yet to learn.
        piped, patterns = pipe.Pipe(patterns[0], sniff.settings, folder), (str(folder),)
    for pattern in (each for each in patterns if not (os.path.isdir(each) or is_url(each) or glob.has_magic(each))):
        problem = "is not a folder" if os.path.exists(pattern) else "does not exist"
        raise InputError(f"--stream learns from a folder, a glob, or - for standard input, but {pattern} {problem}.")
    source = FolderStream(patterns, sniff, spool, notify, pipe.NAME if piped else "")
    began, first_at, has_told = time.monotonic(), None, False
    while True:
        has_ended = piped is not None and pipe.has_ended(piped.folder)
        rows, now = source.waiting(_SAMPLE_ROWS, look_now=has_ended), time.monotonic()
        if has_ended and not rows:
            raise InputError(f"There are no rows in {pipe.NAME}.")
        first_at = first_at or (now if rows else None)
        patience_s = _GATHER_SECONDS if rows >= _ENOUGH_ROWS or sniff.format != "table" else _LONGEST_GATHER_SECONDS
        if has_ended or rows >= _SAMPLE_ROWS or (first_at and now - first_at >= patience_s):
            break
        if not rows and not has_told and now - began >= _NOTICE_SECONDS:
            has_told = True
            notify(f"Waiting for the first rows in {pipe.NAME if piped else ', '.join(patterns)}.")
        time.sleep(_LOOK_SECONDS)
    head = source.peek(min(rows, _SAMPLE_ROWS))
    source.seek({}, 0)
    expected = rows if has_ended and rows <= _SAMPLE_ROWS else _EXPECTED_ROWS
    return StreamDataset(head, 0, head.count, expected, piped.writing_to if piped else nullcontext)
