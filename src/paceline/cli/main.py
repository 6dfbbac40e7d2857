"""The command's entry point, and how each kind of failure is shown."""

import gc
import json
import os
import sys
import threading
import traceback
import warnings
from typing import NoReturn

import click

from paceline import __version__
from paceline.cli import (
    check,
    cluster,
    data,
    experiment,
    export,
    federate,
    keys,
    options,
    partition,
    report,
    run,
    score,
    serve,
    train,
    tune,
)
from paceline.cli.options import echo
from paceline.errors import PacelineError, Stopped, describe_os_error, printable
from paceline.machine import ONE_LIBRARY_THREAD, keep_freed_memory
from paceline.signals import Interrupt, ignore_signals, interrupt_on_signals

INTERRUPTED = 130

_EXIT_SECONDS = 5.0
_GOING_ON = {"train": "With --resume, the run goes on from its last checkpoint, or starts over if it has none."}
_GOING_ON |= dict.fromkeys(("experiment", "tune"), "The same command goes on, and keeps the runs that have finished.")
_MORE_MEMORY = "Free some, or run this on a machine that has more."
_LESS_MEMORY = dict.fromkeys(
    ("train", "check"), "Lower --batch or the model's size, or spread the tables over --servers."
)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="To try it on synthetic rows: paceline demo\n\nTo see the jobs that it can train: paceline train --help",
)
@click.version_option(__version__, prog_name="paceline")
def paceline() -> None:
    """Distributed training that gives the same model as one machine, sooner."""


for command in (
    train.train,
    run.run,
    train.demo,
    check.check,
    keys.keys,
    score.evaluate,
    score.predict,
    score.explain,
    report.report,
    export.export,
    serve.serve,
    data.data,
    partition.partition,
    cluster.cluster,
    federate.federate,
    federate.privacy,
    experiment.experiment,
    tune.tune,
):
    paceline.add_command(command)


def main() -> NoReturn:
    os.environ.update(ONE_LIBRARY_THREAD)
    keep_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: printable(f"Warning: {message}\n")
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    interrupt_on_signals()
    try:
        status = paceline.main(prog_name="paceline", standalone_mode=False)
        sys.stdout.flush()
    except Interrupt:
        _fail(INTERRUPTED, f"Interrupted. {_GOING_ON.get(''.join(sys.argv[1:2]), '')}".strip())
    except click.ClickException as error:
        error.show()
        _fail(error.exit_code, error.format_message(), shown=True)
    except Stopped as stop:
        _fail(stop.exit_status, str(stop))
    except PacelineError as error:
        _fail(error.exit_status, f"Error: {error}")
    except OSError as error:
        _fail(1, f"Error: {describe_os_error(error)}")
    except MemoryError:
        _fail(1, f"Error: out of memory. {_LESS_MEMORY.get(''.join(sys.argv[1:2]), _MORE_MEMORY)}")
    except Exception as error:
        if Interrupt.was_raised:  # Compiled code reports an interruption as some other error.
            _fail(INTERRUPTED, "Interrupted.")
        traceback.print_exc()
        _fail(1, f"This is a bug in paceline: {error!r}")
    gc.freeze()  # Spares the last collection over the compiler's objects.
    sys.exit(status or 0)


def _fail(status: int, message: str, shown: bool = False) -> NoReturn:
    ignore_signals()
    if not shown:
        echo(message, err=True)
    if "--json" in sys.argv and not options.json_printed:
        echo(json.dumps({"error" if status else "message": message.removeprefix("Error: ")}))
    # Python waits for its threads as it exits, and one may be stuck on a disk or in a user's code.
    (timer := threading.Timer(_EXIT_SECONDS, os._exit, [status])).daemon = True
    timer.start()
    sys.exit(status)
