"""Servers that join a library's cluster with `paceline cluster join`, and then leave it or are lost."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from support import COMMAND, DEADLINE_S, ROOT, command, free_ports, needs_namespaces, wait_until

import paceline
from paceline import optim

IDS = np.arange(300)

# Answers each line with the values that it then reads. "push" adds 1 to every row, 20 times.
CLIENT = """
import sys, numpy as np, paceline
client = paceline.connect(sys.argv[1], keys=sys.argv[2])
table = client.table("count", dim=1, optimizer=paceline.optim.Add())
for line in sys.stdin:
    for _ in range(20 if line == "push\\n" else 0):
        table.push(range(300), np.ones(300))
    print(*{int(each) for each in table.pull(range(300)).flat}, "on", len(client.usage()), flush=True)
"""


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, arguments, log):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                list(map(str, arguments)), stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )

    def line_with(self, words):
        def lines():
            return [each for each in self._log.read_text().splitlines() if words in each]

        wait_until(lambda: lines() or self.popen.poll() is not None, f"it prints {words!r}")
        assert lines(), self._log.read_text()
        return lines()[0]

    def ask(self, line):
        before = self._log.read_text()
        os.write(self.popen.stdin.fileno(), f"{line}\n".encode())
        wait_until(lambda: self._log.read_text().count("\n") > before.count("\n"), "it answers")
        return self._log.read_text().removeprefix(before).strip()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.stdin.close()
        self.popen.wait(DEADLINE_S)


@pytest.fixture
def run(tmp_path):
    def start(*arguments):
        started.append(Process(arguments, tmp_path / f"{len(started)}.log"))
        held.callback(started[-1].kill)
        return started[-1]

    started = []
    with ExitStack() as held:
        yield start


def joining(address, *options):
    return [*COMMAND, "cluster", "join", address, "--role", "server", *options]


def test_a_guest_hands_its_rows_over_on_sigterm_and_its_loss_with_no_replica_is_raised(run):
    with paceline.start() as cluster, paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
        assert "Add --role server" in command("cluster", "join", cluster.address, status=2).stderr
        table = client.table("count", dim=1, optimizer=optim.Add())
        table.push(IDS, np.ones(len(IDS)))
        leaver, victim = run(*joining(cluster.address)), run(*joining(cluster.address))
        assert {each.line_with("Joined")[-5:-1] for each in (leaver, victim)} == {"1024", "1025"}
        table.push(IDS, np.ones(len(IDS)))
        assert [each["ids"] > 50 for each in client.usage()] == [True] * 3
        leaver.popen.terminate()
        assert leaver.popen.wait(DEADLINE_S) == 0
        assert (set(table.pull(IDS).flat), len(client.usage())) == ({2}, 2)
        victim.kill()
        with pytest.raises(paceline.PacelineError, match=r"server 102[45] is lost, and had no replica"):
            cluster.wait()


@pytest.mark.slow
def test_a_guest_that_cannot_be_reached_is_told_so_and_disturbs_nobody(run):
    with paceline.start(listen="127.0.0.1") as cluster, paceline.connect(cluster.address, timeout=5) as client:
        guest = run(*joining(cluster.address, "--advertise", f"127.0.0.1:{free_ports(1)[0]}"))
        table = client.table("count", dim=1, optimizer=optim.Add())
        wait_until(lambda: table.pull(IDS) is None or guest.popen.poll() is not None, "it gives up")
        assert guest.line_with("cannot reach this server")
        assert (guest.popen.returncode, len(client.usage())) == (1, 1)


@pytest.mark.slow
@needs_namespaces
def test_a_machine_that_vanishes_with_two_servers_loses_no_push(run, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    from namespaces import bridged

    def join():
        named = ["unshare", "--uts", "sh", "-c", 'hostname other && exec "$@"', "sh"]
        return run(*other.enter, *named, *joining(address, "--keys", other.keys, "--listen", other.host))

    with bridged(2) as (first, other):
        options = ["--replicas", 2, "--listen", first.host, "--keys", first.keys]
        cluster = run(*first.enter, *COMMAND, "cluster", "start", *options)
        address = cluster.line_with("tcp://")
        client, stranded = (
            run(*each.enter, sys.executable, "-c", CLIENT, address, each.keys) for each in (first, other)
        )
        assert client.ask("push") == "20 on 2"
        guests = [join(), join()]
        assert all(each.line_with("Joined") for each in guests)
        assert stranded.ask("push") == "40 on 4"

        first.run("ip link set port1 down")  # No connection is closed, as when a machine loses power.
        assert client.ask("push") == "60 on 2"
        first.run("ip link set port1 up")
        assert stranded.ask("pull") == "60 on 2"
        assert [each.popen.wait(DEADLINE_S) for each in guests] == [1, 1]

        guest = join()
        assert guest.line_with("Joined")
        assert client.ask("push") == "80 on 3"
        cluster.popen.send_signal(signal.SIGINT)
        assert guest.line_with("has stopped")
