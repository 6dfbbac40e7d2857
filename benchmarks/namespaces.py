"""Network namespaces that stand in for machines, and one job across them. It needs root and iproute2.

with veth_pair("10gbit") as machines:
    summary = train_across(machines, ["ctr", rows, "--threads", 1], out, cores=[0, 1])
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from paceline.transport import keys

_BITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_COMMAND_SECONDS = 60


class Machine(NamedTuple):
    """One namespace, which lasts as long as the process `pid`. All of a group share the key file."""

    rank: int
    size: int
    pid: int
    keys: Path

    @property
    def host(self):
        return f"10.9.0.{self.rank + 1}"

    @property
    def enter(self):
        """The words that run a command inside it."""
        return ["nsenter", "--net", "--target", str(self.pid)]

    def run(self, *commands):
        for command in commands:
            subprocess.run([*self.enter, *command.split()], check=True, timeout=_COMMAND_SECONDS)

    def bring_up(self, device, rate=None):
        """Give a device this machine's address, and limit what it sends to `rate`, such as "1gbit"."""
        self.run("ip link set lo up", f"ip addr add {self.host}/24 dev {device}", f"ip link set {device} up")
        if rate:
            self.run(f"tc qdisc add dev {device} root tbf {_token_bucket(rate)}")

    def train_command(self, job, out):
        """Return this rank's command. `job` is what `paceline train` takes."""
        variables = [f"RANK={self.rank}", f"WORLD_SIZE={self.size}", "MASTER_ADDR=10.9.0.1", "MASTER_PORT=29500"]
        train = [sys.executable, "-m", "paceline", "train", *job, "--on", "env", "--keys", self.keys, "--out", out]
        return list(map(str, [*self.enter, "env", *variables, *train]))


@contextmanager
def unconnected(count):
    """Yield machines that have no link yet."""
    with ExitStack() as held:
        key_file, machines = Path(held.enter_context(tempfile.TemporaryDirectory()), "keys"), []
        keys.create(key_file)
        for rank in range(count):
            command = ["unshare", "--net", "sh", "-c", "echo ready; read never"]
            holder = held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not holder.stdout.readline():
                raise SystemExit("Cannot make a network namespace. Run this as root.")
            machines.append(Machine(rank, count, holder.pid, key_file))
        yield machines


@contextmanager
def veth_pair(rate=None):
    """Yield two machines on one link, which carries at most `rate` each way."""
    with unconnected(2) as machines:
        machines[0].run(f"ip link add wire type veth peer name wire netns {machines[1].pid}")
        for machine in machines:
            machine.bring_up("wire", rate)
        yield machines


@contextmanager
def bridged(count):
    """Yield machines on the bridge `wire` of the first, where `portN` leads to rank N."""
    with unconnected(count) as machines:
        machines[0].run("ip link add wire type bridge")
        for other in machines[1:]:
            machines[0].run(
                f"ip link add port{other.rank} type veth peer name wire netns {other.pid}",
                f"ip link set port{other.rank} master wire up",
            )
        for machine in machines:
            machine.bring_up("wire")
        yield machines


def train_across(machines, job, out, cores=None, timeout_s=1800):
    """Run one command on each machine, pinned to its entry in `cores`, and return rank 0's summary.

    Rank 0 writes the run to `out`, and the others their logs to folders beside it.
    """
    with ExitStack() as held:
        ranks, deadline = [], time.monotonic() + timeout_s
        for machine, core in zip(machines, cores or [None] * len(machines), strict=True):
            pin = [] if core is None else ["taskset", "-c", str(core)]
            command = machine.train_command([*job, "--json"], f"{out}-rank{machine.rank}" if machine.rank else out)
            output = held.enter_context(tempfile.TemporaryFile("w+"))
            process = held.enter_context(subprocess.Popen([*pin, *command], stdout=output, stderr=subprocess.DEVNULL))
            held.callback(process.kill)
            ranks.append((process, output))
        while (statuses := [process.poll() for process, _ in ranks]) != [0] * len(ranks):
            for rank in (rank for rank, status in enumerate(statuses) if status):  # The others would wait for it.
                ranks[rank][1].seek(0)
                raise SystemExit(f"Rank {rank} exited with status {statuses[rank]}: {ranks[rank][1].read()}")
            if time.monotonic() > deadline:
                raise SystemExit(f"The job in {out} has not ended after {timeout_s} seconds. See its logs.")
            time.sleep(0.05)
        ranks[0][1].seek(0)
        return json.load(ranks[0][1])


def _token_bucket(rate):
    if not (parts := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmg]bit)", rate)):
        raise SystemExit(f"The rate is {rate!r}, but must be a number and kbit, mbit or gbit, such as 10gbit.")
    bytes_per_s = float(parts[1]) * _BITS[parts[2]] / 8
    # A burst passes faster than the rate, so it is kept small. It must still cover a late timer, and on a fast link
    # a whole offloaded packet of 64 KiB, which the kernel would otherwise cut up on the sender's core.
    burst = max(bytes_per_s * 0.00025, 96 << 10 if bytes_per_s >= 1e8 else 32 << 10)
    return f"rate {rate} burst {burst:.0f} latency 400ms"  # The queue is long, so that TCP loses no packet.
