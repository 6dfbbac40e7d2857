"""The FedAvg paper's image setting, beside a plain PyTorch loop over clients and pfl. Run it on an idle machine."""

import argparse
import struct
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import CORES, HERE, PACELINE, Timed, peer_python, print_ratio, run, take_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="?", type=Path, help="A folder of 28 by 28 IDX images.  [default: synthetic]")
parser.add_argument("--length", type=int, default=20, help="Federated rounds in each run.")
parser.add_argument("--rounds", type=int, default=2)
options = parser.parse_args()


def training_images(folder):
    """Without a test set, so that no contender scores."""
    folder.mkdir()
    for path in options.images.glob("train-*") if options.images else ():
        (folder / path.name).symlink_to(path.resolve())
    for name, shape, top in () if options.images else [("images", (60_000, 28, 28), 256), ("labels", (60_000,), 10)]:
        head = bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)
        values = np.random.default_rng(0).integers(top, size=shape, dtype=np.uint8)
        (folder / f"train-{name}-idx{len(shape)}-ubyte").write_bytes(head + values.tobytes())
    return folder


with tempfile.TemporaryDirectory() as scratch:
    images, out, results = training_images(Path(scratch, "images")), Path(scratch, "run"), defaultdict(list)
    job = [*PACELINE, "train", "federated", images, "--clients", 100, "--per-round", 10, "--hidden", "200,200"]
    job += ["--batch", 10, "--lr", 0.05, "--rounds", options.length, "--device", "cpu", "--json", "--out", out]
    run(*job, "--rounds", 1, "--out", Path(scratch, "warm"))  # A first run compiles.
    pfl = peer_python("pfl", "pfl==0.6.0", same_torch=True)
    counts = sorted({1, min(2, len(CORES))})
    for _ in range(options.rounds):
        for threads in counts:
            contenders = {"paceline": (0.3, [Timed([*job, "--threads", threads], CORES[:threads], out)])}
            for name, python in {"plain": sys.executable, "pfl": pfl}.items():
                command = [python, HERE / "peers/fedavg.py", name, images, options.length, threads]
                contenders[name] = 0.5, [Timed(command, CORES[:threads])]
            for name, speed in take_turns(contenders).items():
                results[f"{name} on {threads}"].append(speed)
                print(f"{name} on {threads}: {speed:,.0f} rows a second", flush=True)
    for threads in counts:
        for peer in ("plain", "pfl"):
            print_ratio(results, f"paceline on {threads}", f"{peer} on {threads}", "target 2")
