"""An epoch of GraphSAGE on a synthetic power-law graph, beside PyTorch Geometric; and what 4 workers hold."""

import argparse
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import CORES, HERE, PACELINE, Timed, generate, keep_splits, print_ratio, run, take_turns

# As the paceline command sets its own allocator. Without this the peer spends half its time in page faults.
ALLOCATOR = ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 30}", f"MALLOC_TRIM_THRESHOLD_={1 << 32}"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=1_000_000)
parser.add_argument("--fraction", type=float, default=0.1, help="Of the training nodes, which are 60 in 100.")
parser.add_argument("--rounds", type=int, default=2)
options = parser.parse_args()


def peer():
    """The compiled sampler, pyg-lib, comes from conda-forge."""
    home = HERE.parent / ".peers" / "pyg"
    if not (home / "bin/python").exists():
        if not shutil.which("micromamba"):
            raise SystemExit("PyTorch Geometric's sampler is installed with micromamba, which is not on the PATH.")
        packages = ["python=3.11", "pyg-lib=*=cpu*", "pytorch_geometric"]
        subprocess.run(["micromamba", "create", "-yq", "-p", home, "-c", "conda-forge", *packages], check=True)
    return home / "bin/python"


with tempfile.TemporaryDirectory() as scratch:
    graph, out, results = (
        generate("graph", Path(scratch, "graph"), options.nodes),
        Path(scratch, "run"),
        defaultdict(list),
    )
    keep_splits(graph, valid="", test="")
    job = [*PACELINE, "train", "graph", graph, "--hidden", 128, "--fanouts", "25,10", "--batch", 1024]
    job += ["--dropout", 0.2, "--epochs", 1, "--fraction", options.fraction, "--json"]
    report = run(*job, "--workers", 4, "--threads", 1, "--out", Path(scratch, "four"))["partition"]
    held = [(part["feature_bytes"] + part["cache_bytes"]) / report["feature_bytes"] for part in report["parts"]]
    print(
        f"4 workers hold {', '.join(f'{each:.1%}' for each in held)} of the features; {report['cut']:.1%} of edges cut"
    )
    for _ in range(options.rounds):
        for threads in sorted({1, min(2, len(CORES))}):
            cores, theirs = CORES[:threads], [peer(), HERE / "peers/pyg_sage.py", graph, options.fraction, threads]
            contenders = {
                f"paceline on {threads}": (0.5, [Timed([*job, "--threads", threads, "--out", out], cores, out)]),
                f"PyG on {threads}": (1, [Timed([*ALLOCATOR, *theirs], cores)]),
            }
            for name, speed in take_turns(contenders).items():
                results[name].append(speed)
                print(f"{name}: {speed:,.0f} nodes a second", flush=True)
    for threads in (1, 2):
        print_ratio(results, f"paceline on {threads}", f"PyG on {threads}", "aim 8")
