"""A table larger than any one process may hold, from training to serving, on synthetic rows whose ids never return.

Every process runs under RLIMIT_DATA, which counts all private memory that it has mapped, touched or not.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
from endless_ids import write_stream
from harness import PACELINE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=160_000)
parser.add_argument("--limit", type=int, default=1200, metavar="MB")
parser.add_argument("--servers", type=int, default=6)
given = parser.parse_args()
LIMITED = {
    "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (given.limit * 10**6,) * 2),
    "env": {name: value for name, value in os.environ.items() if name != "PACELINE_TOKEN"},
    "text": True,
}


def limited(*arguments, may_fail=False):
    began = time.perf_counter()
    done = subprocess.run([*PACELINE, *map(str, arguments)], capture_output=True, timeout=3600, **LIMITED)
    if done.returncode and not may_fail:
        raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    outcome = f"failed: {done.stderr.splitlines()[-1]}" if done.returncode else "done"
    print(f"{arguments[0]}, after {time.perf_counter() - began:.0f} s: {outcome}", flush=True)
    return done.stdout


def served(exports, rows):
    command = [*PACELINE, "serve", str(exports), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **LIMITED) as server:
        try:
            address = json.loads(server.stdout.readline())["address"]
            request = urllib.request.Request(f"{address}/predict", rows.read_bytes(), {"Content-Type": "text/plain"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as answer:
                return json.load(answer)["predictions"]
        finally:
            server.kill()


with tempfile.TemporaryDirectory() as name:
    data, few, run, exports = (Path(name, each) for each in ("rows.tsv", "few.tsv", "run", "exports"))
    write_stream(data, given.rows)
    write_stream(few, 20)
    job = ["train", "ctr", data, "--embedding-dim", 128, "--hidden", 16, "--optimizer", "sgd", "--batch", 1000]
    print(f"Each process may hold {given.limit:,} MB. First one process alone, then {given.servers} servers.")
    limited(*job, "--out", Path(name, "alone"), may_fail=True)
    limited(*job, "--workers", 2, "--servers", given.servers, "--steps", given.rows // 1100, "--out", run)
    limited("export", run, exports / "first")
    summary = json.loads(
        limited(*job, "--workers", 2, "--servers", given.servers + 1, "--resume", "--json", "--out", run)
    )
    print(f"The table has {sum(each['bytes'] for each in summary['servers']) / 1e6:,.0f} MB.")
    limited("export", run, exports / "second", "--since", exports / "first")
    predicted, answered = limited("predict", run, few).split(), served(exports, few)
    if not np.array_equal(np.float32(predicted), np.float32(answered)):
        raise SystemExit(f"serve answered {answered}, and predict wrote {predicted}.")
    print("serve, from the delta: the same scores as predict")
