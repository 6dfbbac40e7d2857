"""Seconds for whole commands that do little: --help, and a warm linear run on a small synthetic file."""

import tempfile
from pathlib import Path

from harness import CORES, PACELINE, generate, seconds, spread

ROWS, ROUNDS = 10_000, 7


def timed(*arguments):
    return seconds(*PACELINE, *arguments, cores=CORES, timeout=600)


with tempfile.TemporaryDirectory() as scratch:
    data = generate("linear", Path(scratch, "rows"), ROWS)
    runs = [timed("train", "linear", data, "--out", Path(scratch, str(number))) for number in range(ROUNDS + 1)]
    print(f"--help: {spread([timed('--help') for _ in range(ROUNDS)])} s, aim 0.3")
    print(f"linear on {ROWS:,} synthetic rows: {spread(runs[1:])} s, aim 2")  # The first may compile.
