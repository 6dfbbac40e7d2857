"""Rows a second of the click DNN on synthetic rows, beside Paddle, TorchRec and plain PyTorch, on an idle machine."""

import argparse
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import CORES, HERE, PACELINE, Timed, generate, peer_python, print_ratio, run, take_turns

import paceline
from paceline.data.columns import CRITEO
from paceline.data.delimited import TableParser
from paceline.data.formats import FormatSniffer
from paceline.data.options import ReadOptions
from paceline.data.records import index_records
from paceline.data.scaling import Scaling
from paceline.models.layers.choice import has_bfloat16
from paceline.trainer.plan import RowDataset

ONE, TWO = CORES[:1], CORES[:2]
CLUSTER = ["--workers", 2, "--servers", 2]
JOB = ["--batch", 1000, "--epochs", 1, "--threads", 1, "--device", "cpu", "--json"]
# Asked for with their dependencies, these would bring the CUDA builds.
TORCHREC = ("torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0", "tensordict", "torchmetrics")
TORCHREC_NEEDS = ("importlib-metadata", "iopath", "lightning-utilities", "orjson", "pyre-extensions", "pyvers", "tqdm")


def write_arrays(data, scratch):
    """Give the peers the same rows, parsed and scaled, with ids folded into Paddle's table of 1,000,001."""
    records = index_records([str(data)], FormatSniffer(ReadOptions()), scratch)
    lines = records.load(RowDataset(records, 0, records.count).blocks)
    rows = TableParser(CRITEO, buckets=False, blanks=True)(records, lines, need_labels=True, skip_bad=False)
    numbers = Scaling.fit(rows.numbers).apply(rows.numbers)
    ids = (rows.ids.reshape(len(rows), -1) % 1_000_001).astype(np.int64)
    np.savez(scratch / "rows.npz", ids=ids, numbers=numbers, labels=rows.labels[:, None])
    run(*PACELINE, "train", "ctr", data, *JOB, "--steps", len(rows) // 2000, "--out", scratch / "halfway")
    values, later = paceline.load(scratch / "halfway").arrays(), rows.ids.reshape(len(rows), -1)[-4000:]
    places = values.pop("embedding.ids").searchsorted(later)
    embeddings = values.pop("embedding.rows").take(places, axis=0, mode="clip").reshape(len(later), -1)
    np.savez(scratch / "layers.npz", inputs=np.hstack([embeddings, numbers[-4000:]]), **values)
    return scratch / "rows.npz"


def contenders(data, rows, arrays, scratch):
    """Each starts its processes, and has a turn about as long as it is slow, so that all end together.

    Much shorter turns would overcharge a job for what it does by the clock, such as its metrics and its balancing.
    """
    numbers = itertools.count()

    def ours(options, cores):
        out = scratch / f"run-{next(numbers)}"
        return Timed([*PACELINE, "train", "ctr", data, *JOB, *options, "--out", out], cores, out)

    def alone(kernel):
        return Timed([sys.executable, HERE / "peers/dense_alone.py", scratch / "layers.npz", kernel, rows // 1000], ONE)

    def torchrec():
        python = peer_python("torchrec", *TORCHREC_NEEDS, bare=TORCHREC, same_torch=True)
        return Timed([python, HERE / "peers/torchrec_dnn.py", arrays], ONE)

    def paddle(mode):
        python = peer_python("paddle", "paddlepaddle==3.3.1", "setuptools")
        return Timed([python, HERE / "peers/paddle_dnn.py", arrays, mode], ONE)

    return {
        "paddle": lambda: (2.4, [paddle("dynamic")]),
        "paddle-static": lambda: (3.2, [paddle("static")]),
        "pytorch": lambda: (1.0, [Timed([sys.executable, HERE / "peers/torch_dnn.py", arrays], ONE)]),
        "torchrec": lambda: (1.0, [torchrec()]),
        "bf16": lambda: (0.6, [ours(["--precision", "bf16"], ONE)]),
        "exact": lambda: (0.7, [ours(["--exact"], ONE)]),
        "paceline": lambda: (0.6, [ours([], ONE)]),
        "layers-native": lambda: (0.5, [alone("native")]),
        "layers-blas": lambda: (0.8, [alone("blas")]),
        "2x2": lambda: (0.5, [ours(CLUSTER, TWO)]),
        "two-independent": lambda: (0.6, [ours([], ONE), ours([], TWO[1:])]),
        "2x2-sockets": lambda: (0.6, [ours([*CLUSTER, "--set", "shared_memory=false"], TWO)]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help="contenders, with commas between")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = generate("ctr", scratch / "rows", given.rows)
        every = contenders(data, given.rows, write_arrays(data, scratch), scratch)
        usual = [name for name in every if name != "bf16" or has_bfloat16()]
        results = {name: [] for name in (given.only.split(",") if given.only else usual)}
        for number, options in enumerate((["--exact"], CLUSTER)):  # Compile first.
            run(*PACELINE, "train", "ctr", data, "--steps", 2, *options, "--json", "--out", scratch / f"warm-{number}")
        for number in range(given.rounds):
            for name, speed in take_turns({name: every[name]() for name in results}).items():
                results[name].append(speed)
                print(f"round {number + 1}: {name}: {speed:,.0f}", flush=True)
    print(f"\nMedian rows a second, on {given.rows:,} synthetic rows")
    for name, speeds in results.items():
        print(f"{name}: {statistics.median(speeds):,.0f}")
    print("\nRatios: median (least to greatest round)")
    for peer in ("paddle", "paddle-static"):
        print_ratio(results, "paceline", peer, "floor 3, aim 5")
    print_ratio(results, "bf16", "paceline", "floor 1.4, aim 2")
    for peer in ("pytorch", "torchrec"):
        print_ratio(results, "paceline", peer, "target 1.2" * (peer == "pytorch"))
    for layers in ("layers-native", "layers-blas"):
        print_ratio(results, "paceline", layers, "floor 0.88, aim 0.95")
    print_ratio(results, "paceline", "exact", "aim at most 1.2")
    for cluster in ("2x2", "2x2-sockets"):
        print_ratio(results, cluster, "paceline")
        print_ratio(results, cluster, "two-independent", "aim 0.9")


if __name__ == "__main__":
    main()
