"""What compression costs in accuracy and saves in bytes; or, with --link, in time between two network namespaces.

The link needs root and iproute2. Unless --delay is 0, it also needs Debian's vde-switch and vde-wirefilter.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

from harness import PACELINE, generate, run
from namespaces import train_across, unconnected, veth_pair

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--link", action="store_true")
parser.add_argument("--delay", type=int, default=10, help="Milliseconds each way.")
parser.add_argument("--rate", default="100mbit")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("job", nargs=argparse.REMAINDER, help="What train takes.  [default: synthetic data]")
options = parser.parse_args()
if options.link and options.delay and not (shutil.which("vde_switch") and shutil.which("wirefilter")):
    parser.error("The delay needs two tools: apt-get install vde-switch vde-wirefilter. Or give --delay 0.")

CODECS = ("none", "fp16", "int8", "topk:0.01")
CLUSTERS = {"pushes": ["--servers", 1], "ring": ["--set", "collective=ring"]}


@contextmanager
def slow_link(scratch):
    """Yield two machines, between which packets are delayed and throttled."""
    with unconnected(2) as machines, ExitStack() as held:

        def started(*command):
            process = held.enter_context(
                subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            held.callback(process.kill)
            return process

        first = machines[0]
        first.run("ip tuntap add tap0 mode tap", "ip tuntap add tap1 mode tap")
        started(*first.enter, "vde_switch", "--hub", "--tap", "tap0", "--sock", scratch / "hub")
        time.sleep(1)
        started(*first.enter, "wirefilter", "-v", f"{scratch / 'hub'}:tap://tap1", "-d", options.delay)
        time.sleep(1)
        first.run(f"ip link set tap1 netns {machines[1].pid}")
        for machine in machines:
            machine.bring_up(f"tap{machine.rank}", options.rate)
        yield machines


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    kind, rows = ("ctr", 40_000) if options.link else ("graph", 20_000)
    job = [*(options.job or [kind, generate(kind, scratch / "data", rows)]), "--threads", 1]
    if options.link:
        with slow_link(scratch) if options.delay else veth_pair(options.rate) as machines:
            for codec in CODECS:
                more = [] if options.job else ["--batch", 1000, "--epochs", 1]
                summary = train_across(machines, [*job, *more, "--compress", codec], scratch / codec)
                print(
                    f"{codec}: {summary['seconds']:.1f} s, {summary['gradient_bytes']:,} gradient bytes.",
                    summary["limit"],
                    flush=True,
                )
    for shape, cluster in () if options.link else CLUSTERS.items():
        sent = {}
        for codec in CODECS:
            command = [*PACELINE, "train", *job, "--workers", 2, *cluster, "--compress", codec, "--json"]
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
