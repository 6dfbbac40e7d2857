"""Seconds for whole commands that do little: --help, and a warm linear run on a small synthetic file."""

import subprocess
import tempfile
import time
from pathlib import Path

from harness import PACELINE, generate, spread

ROWS, ROUNDS = 10_000, 7


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([*PACELINE, *arguments], check=True, capture_output=True, timeout=600)
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as scratch:
    data = generate("linear", Path(scratch, "rows"), ROWS)
    runs = [seconds("train", "linear", data, "--out", Path(scratch, str(number))) for number in range(ROUNDS + 1)]
    print(f"--help: {spread([seconds('--help') for _ in range(ROUNDS)])} s, aim 0.3")
    print(f"linear on {ROWS:,} synthetic rows: {spread(runs[1:])} s, aim 2")  # The first may compile.
