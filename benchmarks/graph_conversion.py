"""The time and the peak memory of converting a synthetic CSV file of edges, at several sizes and as many nodes."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import PACELINE
from pyarrow import csv

PIECE = 1_000_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=1_000_000)
parser.add_argument("--edges", type=int, nargs="+", default=[10_000_000, 100_000_000])
options = parser.parse_args()


def append(path, **columns):
    with path.open("ab") as file:
        csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=not file.tell(), quoting_header="none"))


def measured(*command):
    """Return the seconds on the clock and on the processor, and the peak of resident memory in MB."""
    began, process = time.perf_counter(), subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as scratch:
    folder, random, written = Path(scratch), np.random.default_rng(0), 0
    labels, ages = random.integers(8, size=options.nodes), random.integers(18, 90, options.nodes)
    append(folder / "nodes.csv", node=np.arange(options.nodes), label=labels, age=ages)
    for edges in sorted(options.edges):
        while written < edges:
            written += PIECE
            sources, targets = (options.nodes * random.random((2, PIECE)) ** 2).astype(np.int64)
            append(folder / "edges.csv", source=sources, target=targets)
        seconds, busy, peak = measured(*PACELINE, "data", "inspect", folder)
        size = (folder / "edges.csv").stat().st_size / 2**20
        print(f"{written:,} edges ({size:,.0f} MB): {seconds:.0f} s, {busy:.0f} s of CPU, {peak:,.0f} MB at the peak")
