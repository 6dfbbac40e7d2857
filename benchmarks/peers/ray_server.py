"""A parameter server as a Ray actor: `ray_server.py IDS DIM STORED CALLS`, in a network namespace of its own.

The table is a plain array that the ids index, so Ray pays nothing for hashing them. Prints ids a second.
"""

import fcntl
import json
import os
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SET_INTERFACE_FLAGS, UP = 0x8914, 1


class Server:
    def __init__(self, stored, dim):
        self.rows, self.step = np.ones((stored, 3, dim), np.float32), 0

    def pull(self, ids):
        return self.rows[ids, 0]

    def push(self, ids, gradients):
        self.step += 1
        rows = self.rows.take(ids, axis=0)
        rows[:, 1] += 0.1 * (gradients - rows[:, 1])
        rows[:, 2] += 0.001 * (gradients * gradients - rows[:, 2])
        rate = 1e-3 * (1 - 0.999**self.step) ** 0.5 / (1 - 0.9**self.step)
        rows[:, 0] -= rate * rows[:, 1] / (np.sqrt(rows[:, 2]) + 1e-8)
        self.rows[ids] = rows


def main(count, dim, stored, calls):
    import ray

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    server, rng = ray.remote(Server).remote(stored, dim), np.random.default_rng(0)
    batches, gradients = [rng.choice(stored, count, replace=False) for _ in range(100)], np.ones((count, dim), "f4")
    found = {}
    for name, call in (("pull", server.pull.remote), ("push", lambda ids: server.push.remote(ids, gradients))):
        for ids in batches:
            ray.get(call(ids))
        start = time.perf_counter()
        for number in range(calls):
            ray.get(call(batches[number % len(batches)]))
        found[name] = calls * count / (time.perf_counter() - start)
    ray.shutdown()
    print(json.dumps(found))


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise SystemExit("Run this under `unshare --net`, so that Ray can reach no other host.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray probes cloud metadata addresses.
        os.environ.update(
            HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        main(*map(int, sys.argv[1:]))
