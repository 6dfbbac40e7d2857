"""The server's sockets, on loopback: deadlines, limits, TLS, and several processes."""

import asyncio
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from support import COMMAND, DEADLINE_S, is_running, wait_until

import paceline
from paceline import InputError
from paceline.serving import connections, exporting, exports
from paceline.serving.access import Access, bound
from paceline.serving.connections import DEADLINES, Awaited
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.server import HttpServer
from paceline.serving.watching import Watcher

POST = b"POST /predict HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A certificate for 127.0.0.1, its key, and that key with a password."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    for words in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -out cert -keyout key "
        "-addext subjectAltName=IP:127.0.0.1",
        "pkey -in key -aes256 -passout pass:secret -out locked",
        "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out other",
    ):
        subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True, timeout=DEADLINE_S)
    return {each.name: str(each) for each in folder.iterdir()}


class Running:
    """A server on a thread of this process. Its deadlines pass only when a test says so."""

    def __init__(self, run, access, held):
        self.gauges, listener, self._held = ServerMetrics(), bound("127.0.0.1", 0, False), held
        self.port, self.watcher = listener.getsockname()[1], Watcher(run, None, (), self.gauges)
        self._server = HttpServer(listener, access, self.watcher, self.gauges)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._server.serve(),))
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join(DEADLINE_S)
        self._loop.close()

    def connect(self, sent=b""):
        client = self._held.enter_context(socket.create_connection(("127.0.0.1", self.port), DEADLINE_S))
        client.sendall(sent)
        return client

    def wait_for(self, *awaited):
        """Wait until the open connections are waiting for just these things."""

        def now():
            return sorted(each.awaited.value for each in self._server.acceptor._open)

        wait_until(lambda: self._call(now) == sorted(each.value for each in awaited), f"they await {awaited}")

    def pass_time(self, seconds):
        self._call(lambda: self._server.acceptor.sweep(time.monotonic() + seconds))

    def figure(self, name, **labels):
        return self.gauges.registry.get_sample_value(f"paceline_{name}", labels)

    def _call(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(DEADLINE_S)


@pytest.fixture
def start(trained, monkeypatch):
    # Far apart, and in the real order, so that a slow machine passes none of them.
    for rank, awaited in enumerate(sorted(DEADLINES, key=DEADLINES.get), 1):
        monkeypatch.setitem(DEADLINES, awaited, 10_000 * rank)
    with ExitStack() as servers, ExitStack() as clients:

        def start(*tls):
            servers.callback((server := Running(trained, Access(None, *tls), clients)).stop)
            return server

        yield start


def status_from(client):
    (response := http.client.HTTPResponse(client)).begin()
    response.read()
    return response.status


def is_closed(client):
    with suppress(ConnectionError):
        while client.recv(1 << 16):
            pass
    return True


def test_each_wait_of_a_connection_has_its_deadline(start, caplog):
    server = start()
    silent, slow, again, idle = (
        server.connect(sent) for sent in (b"", b"POST /predict HTTP/1.1\r\nA: ", HEALTH, HEALTH)
    )
    refused = server.connect(b"POST /elsewhere HTTP/1.1\r\nContent-Length: 9\r\n\r\n1")
    assert [*map(status_from, (again, idle, refused))] == [200, 200, 404]
    again.sendall(b"GET /hea")
    idle.sendall(b"\r\n")  # These two bytes put uvicorn's own deadlines off for good.
    refused.sendall(b"2")
    server.wait_for(*[Awaited.HEADERS] * 3, Awaited.BODY, Awaited.REQUEST)
    server.pass_time(DEADLINES[Awaited.HEADERS] + 1)
    assert all(map(is_closed, (silent, slow, again)))
    server.wait_for(Awaited.BODY, Awaited.REQUEST)
    server.pass_time(DEADLINES[Awaited.BODY] + 1)
    assert is_closed(refused)
    server.wait_for(Awaited.REQUEST)
    server.pass_time(DEADLINES[Awaited.REQUEST] + 1)
    assert is_closed(idle)
    assert [server.figure("dropped_connections_total", reason=each) for each in ("headers", "body", "idle")] == [
        3,
        1,
        1,
    ]
    assert server.figure("connections") == 0
    # The first is logged at once, and those that follow it together.
    counts = [each.rpartition(" ")[2] for each in caplog.messages if "headers did not arrive" in each]
    assert counts == ["1.", "2."]


def test_a_client_that_reads_no_answers_is_cut_off(start, caplog):
    server = start()
    client = server.connect()
    server.wait_for(Awaited.HEADERS)
    for each in server._server.acceptor._open:  # Small buffers fill sooner.
        wait_until(lambda each=each: each.transport, "it is connected")
        each.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n" * 500)
    wait_until(lambda: each.flow.write_paused, "the buffers are full")
    server.pass_time(DEADLINES[Awaited.ANSWER] + 1)
    assert "did not read their answers" in caplog.text
    wait_until(lambda: not server._server.server_state.tasks, "its request has ended")
    assert "ERROR" not in caplog.text


def test_endless_headers_and_endless_pipelining_are_cut_off(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_PIPELINED", 5)
    server = start()
    assert (
        status_from(server.connect(b"GET /health HTTP/1.1\r\nA: ".ljust(connections.MAX_HEADER_BYTES + 1, b"a"))) == 431
    )
    assert is_closed(server.connect(HEALTH * 6))
    assert status_from(server.connect(POST % (100_002, b" " * 100_000 + b"{}"))) == 200
    assert server.figure("dropped_connections_total", reason="size") == 2


def test_at_the_limit_the_slowest_connection_makes_room_and_a_busy_one_does_not(start, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", DEADLINE_S)
    server, released = start(), threading.Event()
    real = (answerer := server.watcher.served.answerer).answer
    monkeypatch.setattr(answerer, "answer", lambda requests: released.wait(DEADLINE_S) and real(requests))
    busy = server.connect(POST % (2, b"{}"))
    server.wait_for(Awaited.ANSWER)
    older, newer, last = server.connect(b"GET"), server.connect(b"GET"), server.connect(HEALTH)
    wait_until(lambda: "new connections must wait" in caplog.text, "it is full")
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0)
    assert (status_from(last), is_closed(older)) == (200, True)
    wait_until(lambda: "limit of 3 connections" in caplog.text, "it is logged")
    released.set()
    newer.sendall(HEALTH[3:])
    assert (status_from(busy), status_from(newer)) == (200, 200)


@pytest.mark.parametrize("pipelined", [1, 2])
def test_a_client_that_hangs_up_ends_its_request(start, monkeypatch, pipelined):
    server, released = start(), threading.Event()
    monkeypatch.setattr(server.watcher.served.answerer, "answer", lambda _: [released.wait(DEADLINE_S)])
    client = server.connect(POST % (2, b"{}") * pipelined)
    wait_until(lambda: server.figure("batch_requests_count"), "it is being scored")
    client.close()
    wait_until(lambda: server.figure("requests_total", status="499"), "it has ended")
    released.set()


def test_tls_is_spoken_and_its_handshake_has_a_deadline(start, keys, caplog):
    server = start(keys["cert"], keys["key"])
    trusting = ssl.create_default_context(cafile=keys["cert"])
    with trusting.wrap_socket(server.connect(), server_hostname="127.0.0.1") as client:
        client.sendall(POST % (2, b"{}"))
        assert status_from(client) == 200
        stalled = server.connect(b"\x16\x03\x01")
        assert is_closed(server.connect(HEALTH))
        wait_until(lambda: "TLS handshake failed" in caplog.text, "plain HTTP is logged")
        server.wait_for(Awaited.HEADERS, Awaited.REQUEST)
        server.pass_time(DEADLINES[Awaited.HEADERS] + 1)
        assert is_closed(stalled)
        client.sendall(HEALTH)
        assert status_from(client) == 200


def test_a_certificate_that_cannot_be_used_is_refused_with_the_reason(keys):
    for certificate, key, reason in (
        (None, keys["key"], "Add --tls-cert"),
        (keys["cert"], keys["key"] + "s", "Cannot read --tls-key"),
        (keys["cert"], None, "missing or is not PEM"),
        (keys["cert"], keys["other"], "key values mismatch"),
        (keys["cert"], keys["locked"], "has a password"),
    ):
        with pytest.raises(InputError, match=reason):
            Access(None, certificate, key).tls()


@contextmanager
def command_serving(*arguments):
    command = [*COMMAND, "serve", *map(str, arguments), "--port", "0", "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "PACELINE_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
        try:
            yield server, json.loads(server.stdout.readline())["address"]
        finally:
            server.terminate()


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    assert response.status == 200
    return response.read().decode()


def mapped_scratch_files(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {tuple(line.split()[3:5]) for line in lines if " r--s " in line and line.endswith("(deleted)")}


def test_workers_share_one_table_and_their_metrics_and_swap_together(trained, unseen_rows, keys, tmp_path):
    exporting.export(exports.read(trained, "step:5"), tmp_path / "0")
    body, trusting = unseen_rows.read_text(), ssl.create_default_context(cafile=keys["cert"])
    options = "--workers", 2, "--tls-cert", keys["cert"], "--tls-key", keys["key"]
    with command_serving(tmp_path, *options) as (server, address), ExitStack() as held:
        workers, place = psutil.Process(server.pid).children(), address.removeprefix("https://")
        clients = []
        for stopped in workers:  # So that each has one of the connections.
            stopped.suspend()
            held.callback((client := http.client.HTTPSConnection(place, timeout=DEADLINE_S, context=trusting)).close)
            try:
                ask(client, "/health")
            finally:
                stopped.resume()
            clients.append(client)

        def assert_served(folder):
            model = exports.newest(folder).model
            wait_until(lambda: all(model in ask(each, "/health") for each in clients), "all have the model")
            for client in clients:
                found = np.array(json.loads(ask(client, "/predict", body))["predictions"], np.float32)
                np.testing.assert_array_equal(found, paceline.load(folder).predict(unseen_rows))
            wait_until(lambda: all(len(mapped_scratch_files(each)) == 1 for each in workers), "the old table is freed")
            assert mapped_scratch_files(workers[0]) == mapped_scratch_files(workers[1])

        assert_served(tmp_path / "0")
        exporting.export(exports.read(trained), tmp_path / "1", tmp_path / "0")
        assert_served(tmp_path / "1")
        families = text_string_to_metric_families(ask(clients[0], "/metrics"))
        found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
        assert (found["paceline_requests_total", "200"], found["paceline_connections",]) == (4, 2)
        assert found["paceline_swaps_total", "done"] == 1
        held.close()
        server.terminate()
        assert server.wait(DEADLINE_S) == 130
        assert not any(is_running(each.pid) for each in workers)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_without_the_export_and_none_outlives_its_supervisor(trained, tmp_path):
    exporting.export(exports.read(trained), tmp_path / "export")
    with command_serving(tmp_path / "export", "--workers", 2) as (server, address):
        shutil.rmtree(tmp_path / "export")
        for worker in (killed := psutil.Process(server.pid).children()):
            worker.kill()
        wait_until(lambda: not any(is_running(each.pid) for each in killed), "they have died")
        with closing(http.client.HTTPConnection(address.removeprefix("http://"), timeout=DEADLINE_S)) as client:
            assert "predictions" in ask(client, "/predict", "{}")
        workers = psutil.Process(server.pid).children()
        server.kill()
        wait_until(lambda: not any(is_running(each.pid) for each in workers), "they have stopped")


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGTERM), (1, signal.SIGHUP), (2, signal.SIGTERM)])
def test_a_stop_signal_lets_a_large_request_finish_or_refuses_it(trained, workers, stop):
    with command_serving(trained, "--workers", workers) as (server, address), ExitStack() as held:
        place, body = address.removeprefix("http://"), json.dumps([{}] * 100_000)
        *clients, watcher = (http.client.HTTPConnection(place, timeout=DEADLINE_S) for _ in range(13))
        for client in clients:
            held.callback(client.close)
            client.request("POST", "/predict", body)
        with closing(watcher):
            wait_until(lambda: "paceline_waiting_requests 12" in ask(watcher, "/metrics"), "all have arrived")
        server.send_signal(stop)
        for response in (client.getresponse() for client in clients):
            answer = json.load(response)
            assert len(answer["predictions"]) == 100_000 if response.status == 200 else "stopping" in answer["error"]
        assert server.wait(DEADLINE_S) == 130
