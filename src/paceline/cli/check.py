"""`paceline check`."""

from pathlib import Path
from typing import Any

import click

from paceline.cli.options import TrainCommand, echo, job_options, print_json, requested
from paceline.temporary import scratch_folder


@click.command(cls=TrainCommand, short_help="Explain why a cluster's run differs from one process's.")
@job_options
@click.option("--out", hidden=True)  # Not needed, and left alone, so that a train command can be checked as it is.
def check(config: Path | None, assignments: list[str], as_json: bool, out: str | None, **flags: Any) -> int:
    """Run a job in one process and on the cluster, and compare them step by step. Takes what train takes.

    Your own model is also run in a plain PyTorch loop. By default it takes 10 steps, on 2 workers and 2 servers.
    With no job, it checks this machine.
    """
    if config is None and not assignments and all(value in (None, ()) for value in flags.values()):
        return _check_machine(as_json)
    given = requested(flags, assignments, config)
    from paceline.cli.display import Display
    from paceline.runs import train

    with Display() as display, scratch_folder() as scratch:
        found = train.check(given, scratch / "run", observe=display.observe)
    if as_json:
        print_json(found)
    else:
        largest = "not finite" if found["max_difference"] is None else f"{found['max_difference']:.2g}"
        verdict = f"The cluster agrees with one process over {found['steps']} steps."
        if not found["same"] and found["first_step"] is None:
            verdict = "The runs are within the limits of rounding so far, but will drift apart."
        elif not found["same"]:
            verdict = f"The runs first differ at step {found['first_step']}, most of all in {found['parameter']}."
        echo("\n".join([f"{verdict} The largest difference is {largest}.", *(f"- {each}" for each in found["causes"])]))
    return 0 if found["same"] else 1


def _check_machine(as_json: bool) -> int:
    from paceline.runs.machine_inspection import inspect_machine

    found = inspect_machine()
    if as_json:
        print_json(found)
    else:
        lines = {
            "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
            "Cores": found["cores"],
            "Memory": f"{found['memory_bytes'] / 2**30:.1f} GiB",
            "GPUs": ", ".join(found["gpus"]) or "none",
            "All-reduce": ", ".join([*found["all_reduce"], "ring"]),
            "Ports": ", ".join(f"{kind} {'open' if works else 'closed'}" for kind, works in found["ports"].items()),
            "Extras": ", ".join(f"{name} {version or 'not installed'}" for name, version in found["extras"].items()),
        }
        echo("\n".join(f"{name}: {text}" for name, text in lines.items()))
        for label, texts in (("Note", found["notes"]), ("Problem", found["problems"])):
            for text in texts:
                echo(f"{label}: {text}")
    return 1 if found["problems"] else 0
