"""`paceline serve`: its peak load under wrk, and the latency of single rows at half of that. Clients share its cores.

The latency is measured in an open loop. Requests are due at random moments, whatever the server does, and each is
timed from the moment it was due. wrk would send less while the server is slow, and so hide the slow moments.
"""

import argparse
import json
import re
import select
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import PACELINE, generate, print_ratio, run, spread

import paceline

BATCH, BODIES, OFFLINE_ROWS, CONNECTIONS = 1000, 100, 100_000, 64
PEAK, DEADLINE_S = "single rows, 32 connections", 60
BESIDE_RATE, LARGE_BODY = 200, json.dumps([{}] * 20_000).encode()

SCRIPT = """
local requests, turn = {}, 0
function init(arguments)
  for number = 1, #arguments do
    local file = io.open(arguments[number])
    requests[number] = wrk.format("POST", nil, {["Content-Type"] = "text/plain"}, file:read("*a"))
    file:close()  -- wrk has room for few descriptors.
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"per_second": %f, "errors": %d, "p50_ms": %f, "p99_ms": %f}',
    summary.requests / summary.duration * 1e6,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
"""


def write_bodies(folder, lines, rows):
    """Different rows in each, so that the table's are not all in the cache."""
    files = [folder / f"{rows}-{number}" for number in range(BODIES)]
    for number, file in enumerate(files):
        file.write_text("".join(lines[number * rows : (number + 1) * rows]))
    return files


def offline_rows_per_second(model, data, seconds):
    rows, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        rows += len(model.predict(data))
    return rows / (time.perf_counter() - began)


def open_loop(address, lines, rate, seconds):
    """Return the milliseconds that each single row took, at `rate` requests a second."""
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%b"
    gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds))
    requests = deque(head % (len(body := lines[number % len(lines)].encode()), body) for number in range(len(gaps)))
    port = int(address.rpartition(":")[2])
    free = deque(socket.create_connection(("127.0.0.1", port), DEADLINE_S) for _ in range(CONNECTIONS))
    for connection in free:
        connection.settimeout(None)  # Only a connection that select has named is read.
    due, busy, taken = deque((time.perf_counter() + 0.1 + gaps.cumsum()).tolist()), {}, []
    while due or busy:
        while due and free and due[0] <= time.perf_counter():
            (connection := free.popleft()).sendall(requests.popleft())
            busy[connection] = due.popleft(), bytearray()
        timeout = max(0, due[0] - time.perf_counter()) if due and free else DEADLINE_S
        if not (ready := select.select(busy, [], [], timeout)[0]) and timeout == DEADLINE_S:
            raise SystemExit("The server stopped answering.")
        for connection in ready:
            began, answer = busy[connection]
            answer += (piece := connection.recv(4096))
            if not piece or re.match(rb"HTTP/1.1 [^2]", answer):
                raise SystemExit(f"A request failed: {answer.decode()}")
            if answer.endswith(b"]}"):
                taken.append(1000 * (time.perf_counter() - began))
                free.append(connection)
                del busy[connection]
    for connection in free:
        connection.close()
    return taken


def beside_large_requests(address, lines, seconds):
    """The same, while another client sends one large request after another."""

    def send():
        while not done.is_set():
            opener.open(f"{address}/predict", LARGE_BODY, DEADLINE_S).read()

    opener, done = urllib.request.build_opener(urllib.request.ProxyHandler({})), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            return open_loop(address, lines, BESIDE_RATE, seconds)
        finally:
            done.set()
            sending.result()


def print_latency(name, rounds, target=""):
    p50, p99 = (spread([np.percentile(each, share) for each in rounds]) for share in (50, 99))
    print(f"{name}: median {p50} ms, 99% within {p99} ms {target}".rstrip())


def measure(scratch, address, test, given):
    lines, model = next(test.iterdir()).read_text().splitlines(keepends=True), paceline.load(scratch / "export")
    (script := scratch / "post.lua").write_text(SCRIPT)
    loads = {"single rows, 1 connection": (1, 1), PEAK: (1, 32), "batches": (BATCH, 4)}
    reports, speeds, at_half, beside = defaultdict(list), defaultdict(list), [], []
    model.predict(test)
    for _ in range(given.repeats):
        for name, (rows, connections) in loads.items():
            options = ["-t1", f"-c{connections}", f"-d{given.seconds}s", "--timeout", "10s", "-s", script]
            reports[name].append(run("wrk", *options, f"{address}/predict", "--", *write_bodies(scratch, lines, rows)))
            speeds[name].append(rows * reports[name][-1]["per_second"])
        at_half.append(open_loop(address, lines, speeds[PEAK][-1] / 2, 2 * given.seconds))
        if given.job == "ctr":  # The other's rows are sparse, and cannot be records.
            beside.append(beside_large_requests(address, lines, given.seconds))
        speeds["offline"].append(offline_rows_per_second(model, test, given.seconds))
    for name, each in reports.items():
        p50, p99 = (statistics.median(report[key] for report in each) for key in ("p50_ms", "p99_ms"))
        errors, speed = sum(report["errors"] for report in each), statistics.median(speeds[name])
        print(f"{name}: {speed:,.0f} rows/s, {errors} errors, median {p50:.1f} ms, 99% within {p99:.1f} ms")
    print_latency(f"single rows at half of the peak, {statistics.median(speeds[PEAK]) / 2:,.0f}/s", at_half, "target 5")
    if beside:
        print_latency(f"single rows at {BESIDE_RATE}/s, beside requests of 20,000 empty records", beside)
    print(f"offline: {statistics.median(speeds['offline']):,.0f} rows/s")
    print_ratio(speeds, "batches", "offline", "target 0.5")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=("ctr", "linear"), default="ctr")
    parser.add_argument("--rows", type=int, default=200_000, help="to train on")
    parser.add_argument("--seconds", type=int, default=3, help="of each measurement; twice that at half load")
    parser.add_argument("--workers", type=int, default=1, help="the server's processes")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("This needs wrk: apt-get install wrk")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        train = generate(given.job, scratch / "train", given.rows)
        test = generate(given.job, scratch / "test", OFFLINE_ROWS, "--seed", 1)
        run(*PACELINE, "train", given.job, train, "--epochs", 1, "--out", scratch / "run", "--json")
        run(*PACELINE, "export", scratch / "run", scratch / "export", "--json")
        command = [*PACELINE, "serve", scratch / "export", "--port", "0", "--workers", str(given.workers), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                measure(scratch, json.loads(server.stdout.readline())["address"], test, given)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
