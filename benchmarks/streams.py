"""Time and peak memory of one pass over as many synthetic rows as the full Criteo set has. They take 12 GB of disk."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from harness import PACELINE, generate, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--linear", type=int, default=45, help="Millions of rows.")
parser.add_argument("--ctr", type=int, default=10, help="Millions of rows.")
options = parser.parse_args()


def one_pass(job, files, out):
    run(*PACELINE, "train", job, files[0], "--steps", 1, "--out", f"{out}-warm", "--json")
    command = [*PACELINE, "train", job, *map(str, files), "--epochs", "1", "--out", str(out)]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    if status:
        raise SystemExit(f"{job} failed.")
    seconds, summary = time.perf_counter() - began, json.loads((out / "summary.json").read_text())
    (table,) = summary["servers"]
    return (
        f"{job}: {summary['rows']:,} synthetic rows in {seconds:.0f} s, of which the steps {summary['seconds']:.0f}; "
        f"peak memory {usage.ru_maxrss * 1024 / 1e6:,.0f} MB, of which {table['ids']:,} ids {table['bytes'] / 1e6:,.0f}"
    )


with tempfile.TemporaryDirectory() as scratch:
    millions = max(options.linear, options.ctr)
    files = sorted(generate("ctr", Path(scratch, "rows"), millions * 10**6, "--files", millions).iterdir())
    print(*(one_pass(job, files[:count], Path(scratch, job)) for job, count in vars(options).items()), sep="\n")
