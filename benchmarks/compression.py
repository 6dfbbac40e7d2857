"""What compression costs in accuracy and saves in bytes; or, with --link, in time between two network namespaces.

The link needs root, iproute2, and Debian's vde-switch and vde-wirefilter, which add the delay.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

from harness import PACELINE, generate, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--link", action="store_true")
parser.add_argument("--delay", type=int, default=10, help="Milliseconds each way.")
parser.add_argument("--rate", default="100mbit")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("job", nargs=argparse.REMAINDER, help="What train takes.  [default: synthetic data]")
options = parser.parse_args()

CODECS = ("none", "fp16", "int8", "topk:0.01")
CLUSTERS = {"pushes": ["--servers", 1], "ring": ["--set", "collective=ring"]}


@contextmanager
def slow_link(scratch):
    """Yield the commands that enter two namespaces, between which packets are delayed and throttled."""
    with ExitStack() as held:

        def started(*command):
            process = held.enter_context(
                subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            held.callback(process.kill)
            return process

        holders = [started("unshare", "--net", "sh", "-c", "echo ready; read never") for _ in range(2)]
        entries = [["nsenter", "--net", "--target", str(each.pid)] for each in holders if each.stdout.readline()]

        def inside(number, command):
            subprocess.run([*entries[number], *command.split()], check=True)

        for number in range(2):
            inside(0, f"ip tuntap add tap{number} mode tap")
        started(*entries[0], "vde_switch", "--hub", "--tap", "tap0", "--sock", scratch / "hub")
        time.sleep(1)
        started(*entries[0], "wirefilter", "-v", f"{scratch / 'hub'}:tap://tap1", "-d", options.delay)
        time.sleep(1)
        inside(0, f"ip link set tap1 netns {holders[1].pid}")
        for number in range(2):
            for command in (
                "link set lo up",
                f"addr add 10.9.0.{number + 1}/24 dev tap{number}",
                f"link set tap{number} up",
            ):
                inside(number, f"ip {command}")
            inside(number, f"tc qdisc add dev tap{number} root tbf rate {options.rate} burst 32k latency 400ms")
        yield entries


def across(entries, command):
    everyone = []
    for rank, entry in enumerate(entries):
        variables = f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR=10.9.0.1 MASTER_PORT=29500".split()
        arguments = list(map(str, [*entry, "env", *variables, *command, "--on", "env"]))
        everyone.append(subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    return [json.loads(each.communicate(timeout=1800)[0]) for each in everyone][0]  # noqa: RUF015


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    kind, rows = ("ctr", 40_000) if options.link else ("graph", 20_000)
    job = [
        *PACELINE,
        "train",
        *(options.job or [kind, generate(kind, scratch / "data", rows)]),
        "--threads",
        1,
        "--json",
    ]
    if options.link:
        run(*PACELINE, "keys", "new", scratch / "keys", "--json")
        with slow_link(scratch) as entries:
            for codec in CODECS:
                more = [] if options.job else ["--batch", 1000, "--epochs", 1]
                summary = across(
                    entries, [*job, *more, "--compress", codec, "--keys", scratch / "keys", "--out", scratch / codec]
                )
                print(
                    f"{codec}: {summary['seconds']:.1f} s, {summary['gradient_bytes']:,} gradient bytes.",
                    summary["limit"],
                    flush=True,
                )
    for shape, cluster in () if options.link else CLUSTERS.items():
        sent = {}
        for codec in CODECS:
            command = [*job, "--workers", 2, *cluster, "--compress", codec]
            runs = [run(*command, "--seed", n, "--out", scratch / f"{shape}{codec}{n}") for n in range(options.seeds)]
            sent[codec], figure = (
                fmean(each["dense_gradient_bytes"] for each in runs),
                "accuracy" if "accuracy" in runs[0]["test"] else "auc",
            )
            score = fmean(each["test"][figure] for each in runs)
            print(
                f"{shape}, {codec}: {figure} {score:.4f}, {sent['none'] / sent[codec]:.2f} times fewer bytes",
                flush=True,
            )
