"""Running a job's roles as local processes."""

import os
from contextlib import closing, suppress
from typing import Any

from paceline.cluster.child import Place
from paceline.cluster.children import EXIT_SECONDS, Children, failure
from paceline.cluster.private import PrivateFolder
from paceline.errors import PacelineError
from paceline.settings.schema import Settings
from paceline.training.driver import Observer
from paceline.training.folder import RunFolder
from paceline.training.setup import Setup
from paceline.wire import arena


def launch(setup: Setup, private: PrivateFolder, claim: int, observe: Observer) -> dict[str, Any]:
    """Run a job on local processes, and return its summary. `claim` is the run folder's lock."""
    private.write_setup(setup.to_message())
    folder, settings = RunFolder(setup.folder), setup.settings
    counts = {"worker": settings.workers, "server": settings.servers, "coordinator": 1}
    shared = arena.create(sum(counts.values())) if settings.shared_memory else None
    try:
        with closing(Children()) as children:
            for role, count in counts.items():
                for index in range(count):
                    place = Place(
                        role, index, "paceline.cluster.roles", str(private.path), len(children.started), shared
                    )
                    children.start(place, folder.log_file(role, index), [claim] if shared is None else [claim, shared])
            return _watch(children, folder, observe, settings)
    finally:
        if shared is not None:
            os.close(shared)


def _watch(children: Children, folder: RunFolder, observe: Observer, settings: Settings) -> dict[str, Any]:
    # The coordinator watches the others, and speaks at least once within each of its own deadlines.
    patience = 2 * max(settings.timeout, settings.start_timeout) + EXIT_SECONDS
    while (heard := children.news(patience)) is not None:
        for child, kind, details in heard:
            if kind in ("error", "loss"):
                with suppress(OSError):  # A full disk may be the very error.
                    folder.record_event(kind, role=child.role, index=child.index, message=details["message"])
                advice = f"Its log is {child.log}. Add --resume to go on from the last checkpoint."
                raise failure(child, kind, details, advice)
            if kind == "done":
                return details
            if kind == "start":
                patience = 2 * settings.timeout + EXIT_SECONDS
            if kind != "alive":
                observe(kind, details)
    raise PacelineError(
        f"No word from coordinator 0 for {patience:g} seconds. See {folder.log_file('coordinator', 0)}. "
        "If it is slow and not stuck, allow more with --set timeout=SECONDS."
    )
