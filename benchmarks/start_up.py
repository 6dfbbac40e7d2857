"""Seconds for whole commands that do little: --help, and warm and first runs on a small synthetic file."""

import os
import tempfile
from pathlib import Path

from harness import CORES, PACELINE, generate, seconds, spread

ROWS, ROUNDS, COLD_ROUNDS = 10_000, 7, 2


def timed(*arguments):
    return seconds(*PACELINE, *arguments, cores=CORES, timeout=600)


with tempfile.TemporaryDirectory() as scratch:
    data = generate("linear", Path(scratch, "rows"), ROWS)
    runs = [timed("train", "linear", data, "--out", Path(scratch, str(number))) for number in range(ROUNDS + 1)]
    print(f"--help: {spread([timed('--help') for _ in range(ROUNDS)])} s, aim 0.3")
    print(f"linear on {ROWS:,} synthetic rows: {spread(runs[1:])} s, aim 2")  # The first may compile.
    for job in ("linear", "ctr"):
        data, firsts = generate(job, Path(scratch, job), ROWS), []
        for number in range(COLD_ROUNDS):
            os.environ["NUMBA_CACHE_DIR"] = str(Path(scratch, f"cache-{job}-{number}"))
            firsts.append(timed("train", job, data, "--test", data, "--out", Path(scratch, f"{job}-{number}")))
        print(f"The first {job} run, which compiles: {spread(firsts)} s")
