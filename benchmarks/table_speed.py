"""Whole commands on the same synthetic rows as Criteo text and as CSV. Run it on an idle machine."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from harness import PACELINE, generate, print_ratio, run
from pyarrow import csv, parquet

# Not Criteo's names, so that every column's kind has to be detected.
NAMES = ["clicked", *(f"count_{n}" for n in range(13)), *(f"word_{n}" for n in range(26))]


def write_forms(folder, rows):
    (text,) = generate("ctr", folder, rows, "--files", 1).iterdir()
    (folder / "rows.csv").write_bytes(",".join(NAMES).encode() + b"\n" + text.read_bytes().replace(b"\t", b","))
    words = csv.ConvertOptions(column_types=dict.fromkeys(NAMES[14:], pa.string()))
    parquet.write_table(csv.read_csv(folder / "rows.csv", convert_options=words), folder / "rows.parquet")
    return {"criteo": text, "csv": folder / "rows.csv", "parquet": folder / "rows.parquet"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for job, rows, options in (("ctr", 600_000, ["--batch", 1000]), ("linear", 2_000_000, [])):
        with tempfile.TemporaryDirectory() as scratch:
            forms = write_forms(Path(scratch, "rows"), rows)
            del forms["parquet"]  # source_speed.py measures it.
            for form, file in forms.items():  # Compiles, and warms the caches.
                run(*PACELINE, "train", job, file, "--steps", 1, "--out", f"{scratch}/{form}", "--json")
            speeds = {f"{form}, {part}": [] for part in ("steps", "command") for form in forms}
            for number in range(given.rounds):
                for form, file in forms.items():
                    began = time.perf_counter()
                    summary = run(
                        *PACELINE, "train", job, file, *options, "--out", f"{scratch}/{form}{number}", "--json"
                    )
                    speeds[f"{form}, command"].append(rows / (time.perf_counter() - began))
                    speeds[f"{form}, steps"].append(summary["rows_per_second"])
        print(f"\n{job}, {rows:,} synthetic rows: median rows a second")
        for name, each in speeds.items():
            print(f"{name}: {statistics.median(each):,.0f}")
        for name in (name for name in speeds if "criteo" not in name):
            print_ratio(speeds, name, f"criteo, {name.partition(', ')[2]}", "target 0.9")


if __name__ == "__main__":
    main()
