"""What ssp:4 and async cost in test AUC against sync, on 2 workers and synthetic rows."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import PACELINE, generate, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    for job in ("linear", "ctr"):
        with tempfile.TemporaryDirectory() as name:
            data, test = (
                generate(job, Path(name, "rows"), given.rows),
                generate(job, Path(name, "test"), 50_000, "--seed", 1),
            )
            for mode in ("sync", "ssp:4", "async"):
                command = [
                    *PACELINE,
                    "train",
                    job,
                    data,
                    "--test",
                    test,
                    "--workers",
                    2,
                    "--servers",
                    1,
                    "--sync",
                    mode,
                    "--json",
                ]
                runs = [
                    run(*command, "--seed", seed, "--out", Path(name, f"{mode}{seed}")) for seed in range(given.seeds)
                ]
                auc, speed, stale = (
                    statistics.mean(figures)
                    for figures in zip(
                        *((r["test"]["auc"], r["rows_per_second"], r["staleness"]["mean"]) for r in runs), strict=True
                    )
                )
                most = max(each["staleness"]["max"] for each in runs)
                print(f"{job} {mode}: AUC {auc:.4f}, {speed:,.0f} rows a second, staleness {stale:.2f}, at most {most}")


if __name__ == "__main__":
    main()
