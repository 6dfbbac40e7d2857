"""Parquet against CSV, a bucket against a disk, memory, and a stream's delay. All rows are synthetic.

The bucket is SeaweedFS on loopback, so `weed` must be on the PATH. Run it on an idle machine.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
from harness import PACELINE, print_ratio, processor, run
from pyarrow import fs, parquet
from table_speed import write_forms

# A small parent, since a child's peak starts from that of the process that forks it.
MEASURED = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], capture_output=True, check=True); "
MEASURED += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss * 1024)"


def speeds_of(job, sources, rows, rounds, scratch):
    speeds = {name: [] for name in sources}
    for number in range(rounds + 1):  # The first round compiles, and warms the caches.
        for name, data in sources.items():
            began = time.perf_counter()
            run(*PACELINE, "train", job, data, "--out", scratch / "run", "--json")
            speeds[name] += [rows / (time.perf_counter() - began)] * bool(number)
            shutil.rmtree(scratch / "run")
    print(
        f"\n{job}, {rows:,} rows, the whole command:",
        {name: round(statistics.median(each)) for name, each in speeds.items()},
    )
    return speeds


def peak_megabytes(*command):
    return int(subprocess.check_output([sys.executable, "-c", MEASURED, *map(str, (*PACELINE, *command))])) / 1e6


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def started(*command, **options):
    with subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Still waiting until {what}.")
        time.sleep(0.01)


@contextmanager
def bucket(scratch):
    identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (config := scratch / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{name}.port{kind}": free_port() for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [
        "-ip=127.0.0.1",
        f"-dir={scratch}",
        "-master.telemetry=false",
        "-s3",
        f"-s3.config={config}",
        "-s3.port.iceberg=0",
    ]
    os.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ENDPOINT_URL=(endpoint := f"http://127.0.0.1:{ports['s3.port']}"), AWS_REGION="us-east-1")
    with started(
        "weed", "server", *options, *(f"-{name}={port}" for name, port in ports.items()), stdout=subprocess.DEVNULL
    ):
        store = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)

        def is_made():
            try:
                store.create_dir("rows")
            except OSError:
                return False
            return True

        until(is_made, "SeaweedFS has started")
        yield store


def parquet_against_csv(scratch, rounds):
    forms = write_forms(scratch / "rows", 2_000_000)
    speeds = speeds_of("linear", {name: forms[name] for name in ("csv", "parquet")}, 2_000_000, rounds, scratch)
    print_ratio(speeds, "parquet", "csv", "floor 1.0, aim 1.5")


def bucket_against_disk(scratch, rounds):
    file = write_forms(scratch / "rows", 1_000_000)["parquet"]
    with bucket(scratch) as store:
        fs.copy_files(str(file), "rows/rows.parquet", destination_filesystem=store)
        speeds = speeds_of("ctr", {"disk": file, "bucket": "s3://rows/rows.parquet"}, 1_000_000, rounds, scratch)
    print_ratio(speeds, "bucket", "disk", "floor 0.85, aim 0.95")


def memory(scratch, _):
    rows = {
        "label": [0, 1] * 5000,
        "shop": [*"abcde"] * 2000,
        "page": [secrets.token_hex(50_000) for _ in range(10_000)],
    }
    parquet.write_table(pa.table(rows), scratch / "wide.parquet")
    with (scratch / "wide.csv").open("w") as file:
        file.writelines(",".join(map(str, row)) + "\n" for row in (rows, *zip(*rows.values(), strict=True)))
    print("\nPeak MB with an ignored column of 100 kB in 10,000 rows (at most 400)")
    for name in ("wide.parquet", "wide.csv"):
        commands = {"train": ["train", "linear", "--out", scratch / f"{name}-run"], "inspect": ["data", "inspect"]}
        print(
            name,
            {word: round(peak_megabytes(*each, scratch / name, "--ignore", "page")) for word, each in commands.items()},
        )
    print("Peak MB on the same Parquet file once and ten times, and inspect's estimate (true within half)")
    file = write_forms(scratch / "rows", 300_000)["parquet"]
    for job in ("linear", "ctr"):
        estimate = run(*PACELINE, "data", "inspect", file, "--json")["memory_bytes"][job] / 1e6
        peaks = [
            peak_megabytes("train", job, *[file] * times, "--batch", 1000, "--out", scratch / f"{job}{times}")
            for times in (1, 10)
        ]
        print(job, f"{peaks[0]:.0f}, {peaks[1]:.0f}; estimate {estimate:.0f}")


def stream_delay(scratch, rounds):
    """From writing one row with a new category, until the server scores that category differently."""
    (folder := scratch / "in").mkdir()
    shutil.copy(write_forms(scratch / "rows", 200_000)["criteo"], folder)
    opener, port = urllib.request.build_opener(urllib.request.ProxyHandler({})), free_port()

    def score(word):
        with opener.open(f"http://127.0.0.1:{port}/predict", ("\t" * 13 + word + "\t" * 25).encode(), 10) as answer:
            return answer.read()

    for job in ("linear", "ctr"):
        out, delays = scratch / job, []
        with ExitStack() as running:
            running.enter_context(started(*PACELINE, "train", job, folder, "--stream", "--out", out))
            metrics = out / "metrics.jsonl"
            until(
                lambda metrics=metrics: metrics.exists() and '"rows": 2000' in metrics.read_text()[-400:],
                "it has caught up",
            )
            running.enter_context(
                started(*PACELINE, "serve", out, "--port", port, stdout=subprocess.PIPE)
            ).stdout.readline()
            time.sleep(5)
            for _ in range(2 * rounds + 1):
                before, began = score(word := secrets.token_hex(4)), time.monotonic()
                (folder / f"z{word}").write_text("1" + "\t" * 14 + word + "\t" * 25 + "\n")
                until(lambda word=word, before=before: score(word) != before, "the score has changed")
                delays.append(time.monotonic() - began)
                time.sleep(secrets.randbelow(1000) / 1000)
        print(
            f"\n{job}: a row changes a served score after {statistics.median(delays):.1f} s, "
            f"at most {max(delays):.1f} (floor 10, aim 2)"
        )


def main():
    parts = {each.__name__: each for each in (parquet_against_csv, bucket_against_disk, memory, stream_delay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(parts)}. By default all.")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(processor())
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), given.rounds)


if __name__ == "__main__":
    main()
