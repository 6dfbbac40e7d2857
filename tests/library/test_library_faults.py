"""The client library when messages are lost, servers stall or change, and strangers knock."""

import json
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import zmq
from support import COMMAND, DEADLINE_S, ROOT, command, is_running, wait_until

import paceline
from paceline import optim
from paceline.embedding.table import TableSpec
from paceline.library.channel import MAX_REQUESTS, Channel, PendingRequest
from paceline.library.definition import Definition
from paceline.library.registry import Registry
from paceline.library.server import TableServer
from paceline.library.sockets import ClientSockets
from paceline.transport import keys
from paceline.transport.message import Message

TABLE = Definition("t", TableSpec(1), None, optim.Add()).describe()


@pytest.fixture
def cluster():
    with paceline.start(servers=2) as cluster:
        yield cluster


@contextmanager
def frozen(cluster, server):
    pid = next(each["pid"] for each in cluster.processes if (each["role"], each["index"]) == ("server", server))
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: open(f"/proc/{pid}/stat").read().split()[2] == "T", "it has stopped")  # noqa: SIM115
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def dropped(monkeypatch, tmp_path_factory):
    """Put a proxy that drops a tenth of the replies in front of everything that a client opens."""
    counts, stop, threads, context = Counter(), threading.Event(), [], zmq.Context()
    folder, really_open = tmp_path_factory.mktemp("proxy"), ClientSockets.open

    def forward(front, back, rng):
        while not stop.is_set():
            for ready in zmq.select([front, back], [], [], 0.05)[0]:
                frames = ready.recv_multipart()
                if ready is back and rng.random() < 0.1:
                    counts[threading.get_ident()] += 1
                else:
                    with suppress(zmq.Again):  # A reply to a client that has gone would block for ever.
                        (back if ready is front else front).send_multipart(frames, zmq.NOBLOCK)

    def open_through_proxy(sockets, address, name, **fields):
        front, back = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
        front.bind(own := f"ipc://{folder}/{id(front):x}")
        back.connect(address)
        threads.append(thread := threading.Thread(target=forward, args=(front, back, random.Random(len(threads)))))
        thread.start()
        return really_open(sockets, own, name, **fields)

    monkeypatch.setattr(ClientSockets, "open", open_through_proxy)
    yield counts
    stop.set()
    for thread in threads:
        thread.join(DEADLINE_S)
    context.destroy(linger=0)


def test_four_clients_add_exactly_4000_while_replies_are_dropped(cluster, dropped):
    def add(number):
        with paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
            table = client.table("count", dim=1, optimizer=optim.Add())
            for _ in range(1000):
                (table.push if number % 2 else table.push_async)([7], [[1]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    with paceline.connect(cluster.address) as client:
        assert client.table("count").pull([7]).item() == 4000
    assert dropped.total() > 300


@pytest.mark.parametrize("seed", range(50))
def test_whatever_is_lost_pushes_apply_once_and_in_order(seed):
    rng, server, outbound, inbound, lost = random.Random(seed), TableServer(None, 0, 1), deque(), deque(), 0
    channel, reads = Channel("server", {"client": "c"}, outbound.append), {}
    fields, ids = {"table": TABLE, "generation": 0, "steps": 1}, {"ids": np.zeros(1, np.uint64)}
    for number in range(1, 16):
        channel.submit(PendingRequest(Message("push", fields, ids | {"rows": np.ones((1, 1), "f4")}), id), 0)
        channel.submit(
            PendingRequest(Message("pull", fields, ids), lambda r, n=number: reads.update({n: r.arrays["rows"]})), 0
        )
    for now in range(1, 100_000):
        if not channel.unanswered:
            break
        if not outbound and not inbound:
            channel.probe_if_due(now)
        queue = rng.choice([each for each in (outbound, inbound) if each])
        message = queue.popleft()
        if rng.random() < 0.2:
            lost += 1
        elif queue is outbound:
            inbound.extend(reply for _, reply in server.handle(b"peer", message))
        else:
            channel.receive(message, now)
    assert lost
    assert all(number <= reads[number].item() <= 15 for number in range(1, 16))
    assert reads[15].item() == 15


def test_a_slow_peer_is_sent_nothing_twice():
    sent = []
    channel = Channel("server", {"client": "c"}, sent.append)
    channel.submit(PendingRequest(Message("push"), id), 0)
    for now in range(1, 5):
        channel.probe_if_due(now)
    channel.receive(Message("done", {"number": 0}), 5)
    for probe in sent[1:]:
        channel.receive(probe, 5)
    assert [message.kind for message in sent] == ["push"] + ["probe"] * 4


def test_a_stalled_server_is_named_and_makes_pushers_wait(cluster):
    with paceline.connect(cluster.address) as client:
        table, accepted = client.table("w", dim=1, optimizer=optim.Add()), 0
        with frozen(cluster, 1):
            ticket = table.pull_async(range(100))
            for _ in range(MAX_REQUESTS - 1):
                table.push_async(range(100), np.ones(100))
                accepted += 1
            with pytest.raises(TimeoutError, match=r"server 1 .* queue is full"):
                table.push_async(range(100), np.ones(100), timeout=0.1)
            with pytest.raises(TimeoutError, match=r"No answer from .*server 1"):
                ticket.wait(0.1)
            assert not ticket.done()
        assert not ticket.wait().any()
        assert set(table.pull(range(100)).flat) == {accepted}


@pytest.mark.slow
def test_clients_follow_new_servers_and_lose_nothing(cluster, dropped):
    stop, ids = threading.Event(), np.arange(3000) * 4

    def add(_):
        with paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
            table, count = client.table("count", dim=1, optimizer=optim.Add()), 0
            while not stop.is_set() or count % 5:
                table.push_async(ids, np.ones(len(ids)))
                count += 1
                if count % 5 == 0:
                    assert table.pull(ids).min() >= count
        return count

    with paceline.connect(cluster.address) as client, ThreadPoolExecutor(2) as pool:
        table, adding = client.table("count", dim=1, optimizer=optim.Add()), pool.map(add, range(2))
        try:
            wait_until(lambda: table.pull(ids).min() > 10, "they are pushing")
            cluster.add_server()
            cluster.add_server()
        finally:
            stop.set()
        total, (found, rows) = sum(adding), table.pull_all()
        assert (found.tolist(), set(rows.flat)) == (ids.tolist(), {total})
        assert [650 < server["ids"] < 850 for server in client.usage()] == [True] * 4


@pytest.mark.slow
def test_with_replicas_clients_meet_no_error_and_lose_no_push_as_servers_die():
    stop, ids = threading.Event(), np.arange(300)

    def pid_of(role, index):
        return next((each["pid"] for each in cluster.processes if (each["role"], each["index"]) == (role, index)), None)

    def add(_):
        with paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
            table, count = client.table("count", dim=1, optimizer=optim.Add()), 0
            while not stop.is_set():
                (table.push if count % 3 else table.push_async)(ids, np.ones(len(ids)))
                assert table.pull(ids).min() >= (count := count + 1)  # noqa: RUF018
        return count

    with paceline.start(servers=2, replicas=2) as cluster, ThreadPoolExecutor(2) as pool:
        client, adding = paceline.connect(cluster.address, timeout=DEADLINE_S), pool.map(add, range(2))
        table = client.table("count", dim=1, optimizer=optim.Add())
        try:
            for victim in (("server", 0), ("server", 1), ("server", 0), ("replica", 0), ("server", 1)):
                reached = table.pull(ids).max()
                wait_until(lambda: table.pull(ids).min() > reached + 5, "they are pushing")  # noqa: B023
                os.kill(pid := pid_of(*victim), signal.SIGKILL)
                wait_until(lambda: pid_of(*victim) not in (None, pid), "it is replaced")  # noqa: B023
                wait_until(lambda: not cluster._monitor.missing(), "each shard has a whole replica")
        finally:
            stop.set()
        assert {sum(adding)} == set(table.pull(ids).flat)


@pytest.mark.parametrize("servers", [1, 3])
def test_a_killed_server_loses_no_acknowledged_push_and_no_optimiser_state(servers):
    ids, gradients = np.arange(500), np.random.default_rng(0).standard_normal((6, 500, 2))
    with (
        paceline.start(servers, replicas=2) as cluster,
        paceline.connect(cluster.address, timeout=DEADLINE_S) as client,
    ):
        undisturbed, table = (client.table(name, dim=2, optimizer=optim.Adam(0.1)) for name in ("undisturbed", "table"))
        for each in gradients:
            undisturbed.push(ids, each)
        expected = undisturbed.pull(ids)
        for number, each in enumerate(gradients):
            table.push(ids, each)
            if number == 2:
                os.kill(cluster.processes[1]["pid"], signal.SIGKILL)
        np.testing.assert_array_equal(table.pull(ids), expected)
        np.testing.assert_array_equal(undisturbed.pull(ids), expected)


def test_processes_have_the_roles_of_the_first_release():
    def listed():
        return [f"{each['role']} {each['index']}" for each in cluster.processes]

    with paceline.start(servers=1, replicas=2) as cluster:
        assert listed() == ["coordinator 0", "server 0", "replica 0"]
        assert len({each["pid"] for each in cluster.processes}) == 3
        cluster.add_server()
        assert listed() == ["coordinator 0", "server 0", "server 1", "replica 0", "replica 1"]
        pids = [each["pid"] for each in cluster.processes]
        assert pids[3:] == [pids[2], pids[1]]


def test_a_frozen_server_is_replaced_and_the_loss_of_both_copies_is_raised(monkeypatch):
    monkeypatch.setattr("paceline.library.service.Settings.heartbeat_timeout", 0.2)
    with paceline.start(2, replicas=2) as cluster, paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
        table = client.table("w", dim=1, optimizer=optim.Add(), init=1.0)
        os.kill(pid := cluster.processes[1]["pid"], signal.SIGSTOP)
        table.push(range(50), np.ones(50))
        assert set(table.pull(range(50)).flat) == {2}
        wait_until(lambda: pid not in [each["pid"] for each in cluster.processes], "its death is known")
        wait_until(lambda: not cluster._monitor.missing(), "it is replaced")
        for server in [each for each in cluster.processes if each["role"] == "server"]:
            os.kill(server["pid"], signal.SIGKILL)
        with pytest.raises(paceline.PacelineError, match="Both servers that held a shard are lost"):
            cluster.wait()


def test_adam_goes_on_alike_after_a_server_is_added(cluster):
    gradients = np.random.default_rng(0).standard_normal((2, 3, 200, 1))
    with paceline.connect(cluster.address) as client:
        before, after = (client.table(name, dim=1, optimizer=optim.Adam(0.1)) for name in ("before", "after"))
        for table, half in ((before, 0), (before, 1), (after, 0), (None, 0), (after, 1)):
            for each in gradients[half] if table else cluster.add_server() or ():
                table.push(range(200), each)
        np.testing.assert_array_equal(after.pull_all()[1], before.pull_all()[1])


def test_a_filler_that_goes_silent_loses_its_turn_and_a_laggard_is_named():
    registry = Registry()

    def ask(who, kind, now, **fields):
        fields |= {"number": 0, "name": "t", "request": who, "lease": 10.0, "table": TABLE, "fills": True}
        return [(peer, reply) for peer, reply in registry.handle(who, Message(kind, fields), now)]

    assert ask("a", "open", 0)[0][1].fields["created"]
    ask("a", "filling", 5, rows=1)
    assert ask("b", "open", 14)[0][1].kind == "pending"
    assert ask("b", "open", 16)[0][1].fields["created"]
    assert ask("a", "filled", 17)[0][1].kind == "refused"
    assert ask("c", "open", 18)[0][1].kind == "pending"
    assert [(peer, reply.kind) for peer, reply in ask("b", "filled", 19)] == [("b", "done"), ("c", "table")]
    ask("a", "join", 20, worker=0, workers=2, staleness=0)
    assert ask("a", "tick", 20, worker=0, step=1)[0][1].fields["reason"] == "worker 1 of the clock 't' has not joined"


def test_strangers_and_garbage_are_turned_away_and_the_cluster_goes_on(cluster):
    endpoint = cluster.address.partition("#")[0]
    with pytest.raises(TimeoutError, match="No answer from the coordinator"):
        paceline.connect(f"{endpoint}#{'0' * 32}", timeout=0.3)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
    oversized = greeting + b"\x04" + bytes([len(ready)]) + ready + b"\x02" + struct.pack(">Q", 1 << 60)
    for member in ("coordinator0", "server0"):
        for content in (random.Random(0).randbytes(5000), oversized):
            with socket.socket(socket.AF_UNIX) as stranger:
                stranger.connect(endpoint.removeprefix("ipc://").replace("coordinator0", member))
                stranger.sendall(content)
                stranger.settimeout(DEADLINE_S)
                while content is oversized and stranger.recv(4096):
                    pass  # Until it hangs up.
    with paceline.connect(cluster.address) as client:
        assert client.table("w", dim=1, optimizer=optim.Add(), init=2.0).pull(range(9)).sum() == 18


@pytest.mark.parametrize("seed", range(20))
def test_a_malformed_request_is_refused_and_never_raises(seed):
    rng, server, registry = random.Random(seed), TableServer(None, 0, 1), Registry()
    junk = [None, -1, 2**70, 1.5, float("nan"), "", "x", [], {}, True, 10**400]
    kinds = ["push", "pull", "page", "fill", "clear", "shed", "open", "join", "tick", "finish", "filling"]
    answers = Counter()
    for number in range(200):
        table = json.loads(json.dumps(TABLE)) | {"attempt": number}
        fields = {
            "client": str(number),
            "number": 0,
            "floor": 0,
            "generation": 0,
            "steps": 1,
            "page": 0,
            "table": table,
        }
        fields |= {"state": True, "name": "t", "request": "r", "lease": 1.0, "fills": False, "rows": 1, "step": 1}
        fields |= {"worker": 0, "workers": 2, "staleness": 0}
        part = rng.choice([fields, fields, table, table["spec"], table["rule"]])
        part[rng.choice(list(part))] = rng.choice(junk)
        rows = np.ones(rng.choice([(2, 1), (2, 1, 1), (2, 0, 1), (2, 5, 1), (3, 1)]), np.float32)
        message = Message(rng.choice(kinds), fields, {"ids": np.ones(2, np.uint64), "rows": rows})
        replies = [*server.handle(b"peer", message), *registry.handle(b"peer", message, 0.0)]
        answers.update(reply.kind == "refused" for _, reply in replies)
    assert answers[True] > answers[False] > 0


def test_a_stopped_cluster_is_named_at_the_deadline(cluster):
    pids = [each["pid"] for each in cluster.processes]
    client = paceline.connect(cluster.address)
    table = client.table("w", dim=1, optimizer=optim.Add())
    cluster.stop()
    assert not any(map(is_running, pids))
    with pytest.raises(TimeoutError, match="No answer from server 0, server 1"), client:
        table.pull(range(50), timeout=0.1)


def test_over_the_network_a_client_needs_the_key_file(tmp_path):
    for name in ("ours", "other"):
        keys.create(tmp_path / name)
    with paceline.start(listen="127.0.0.2", keys=tmp_path / "ours") as cluster:
        assert cluster.address.startswith("tcp://127.0.0.2:")
        with pytest.raises(TimeoutError, match="key file"):
            paceline.connect(cluster.address, keys=tmp_path / "other", timeout=0.3)
        with paceline.connect(cluster.address, keys=tmp_path / "ours") as client:
            client.table("w", dim=1, optimizer=optim.Add()).push(range(9), np.ones(9))
            cluster.add_server()
            assert client.table("w").pull(range(9)).sum() == 9


def test_a_script_needs_no_main_guard_no_pytorch_and_no_clean_up(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, paceline
cluster = paceline.start(servers=1)
table = paceline.connect(cluster.address).table("w", dim=1, optimizer=paceline.optim.SGD(lr=1.0))
table.push([1], [[2]])
assert table.pull([1]).item() == -2 and "torch" not in sys.modules
print(*(each["pid"] for each in cluster.processes))
""")
    pids = subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=DEADLINE_S).split()
    assert [is_running(int(pid)) for pid in pids] == [False, False]


def example(*arguments):
    script = [sys.executable, ROOT / "examples" / "logistic_regression.py", *map(str, arguments)]
    return subprocess.Popen(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module")
def separable(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "rows"
    pairs = np.random.default_rng(0).integers(20, size=(3000, 2))
    path.write_text("".join(f"{int(a > b)} {a}:1 {b + 20}:1\n" for a, b in pairs))
    return path


@pytest.mark.parametrize(
    "options", [["--optimizer", "ftrl", "--rate", 0.5], ["--optimizer", "sgd", "--rate", 2]], ids=str
)
@pytest.mark.slow
def test_the_example_learns(separable, options):
    output = example(separable, "--test", separable, "--keys", 4096, "--epochs", 4, *options).communicate(
        timeout=DEADLINE_S
    )[0]
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9, output
    assert [output.count(words) for words in ("initialised", "attached", "mean update time", "total time")] == [
        1,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("ending", [signal.SIGINT, None], ids=["interrupted", "server killed"])
@pytest.mark.slow
def test_the_command_serves_clients_that_start_separately(separable, ending):
    arguments = [*COMMAND, "cluster", "start", "--servers", "2", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            started = json.loads(launcher.stdout.readline())
            workers = [
                example(separable, "--address", started["address"], "--worker", n, "--keys", 99) for n in range(2)
            ]
            assert all("total time" in worker.communicate(timeout=DEADLINE_S)[0] for worker in workers)
            os.kill(*((launcher.pid, ending) if ending else (started["processes"][2]["pid"], signal.SIGKILL)))
            rest, errors = launcher.communicate(timeout=DEADLINE_S)
        finally:
            launcher.kill()
    assert (launcher.returncode, rest) == (130 if ending else 1, "")
    assert ending or "server 1 (process" in errors
    assert not any(is_running(each["pid"]) for each in started["processes"])
    assert "Error" in command("cluster", "start", "--servers", 0, status=2).stderr
