"""Training from start to end: in this process, on a cluster that it launches, or as one member of another's."""

import logging
import os
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline import mirrors
from paceline.cluster import running_job
from paceline.config.schema import Settings
from paceline.config.sources import Given, build, read_config, write_config
from paceline.errors import InputError, PacelineError
from paceline.jobs import DEFAULT, USERS_LOOP, job_type
from paceline.launch.environment import read_slot, with_current_address
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.runs import resuming
from paceline.runs.outline import outline
from paceline.runs.prepare import prepare, with_collective
from paceline.runs.recording import Recording
from paceline.signals import asked_to_stop
from paceline.storage import Location
from paceline.trainer import checkpoints, health
from paceline.trainer.devices import taken
from paceline.trainer.executor import LocalExecutor
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.job_type import Notify, RoundJob, step_job
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer, trainer_type

if TYPE_CHECKING:
    from paceline.launch.launcher import Launcher, RemoteLauncher

_CHECK_STEPS = 10
_PREDECESSOR_SECONDS = 10.0  # A job that is started again may find the one before it still ending.
_LAUNCHERS_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PADDLE_TRAINERS", "PADDLE_TRAINERS_NUM")


def train(
    given: Given,
    out: Location,
    *,
    resume: bool,
    observe: Observer,
    job: object = None,
    checking: bool = False,
    auto_resume: bool = False,
    placer: "RemoteLauncher | None" = None,
) -> dict[str, Any]:
    """Return the run's summary. A new run's folder is made only once its settings and data have passed.

    `job` is a user's job that is an object, and not a file. `placer` starts the members, if the caller does that.
    """
    with mirrors.mirrored() as known:
        folder = known.of_run(out)
        try:
            summary = _train(given, folder, known, resume, observe, job, checking, auto_resume, placer)
        except Exception:
            with suppress(PacelineError):  # The bucket may be the very cause.
                if mirrors.is_claimed(folder):
                    mirrors.push(folder)
            raise
        if mirrors.is_claimed(folder):
            mirrors.push(folder)
        return summary


def _train(
    given: Given,
    out: Path,
    known: mirrors.Mirrors,
    resume: bool,
    observe: Observer,
    job: object,
    checking: bool,
    auto_resume: bool,
    placer: "RemoteLauncher | None",
) -> dict[str, Any]:
    def notify(text: str) -> None:
        observe("notice", {"text": text})

    folder, last = RunFolder(out.absolute()), None
    resume = folder.config.is_file() if auto_resume else resume
    stored = read_config(folder.config) if resume and "job" not in given and folder.config.is_file() else given
    if isinstance(kind := job_type(name := stored.get("job", DEFAULT)), RoundJob):
        if checking:
            raise InputError(f"check compares steps on one global batch, which a {name} job lacks. Use --compare.")
        return kind.run(given | {"job": name}, out, resume, observe)
    slot = read_slot(os.environ, given, notify) if given.get("on") == "env" else None
    if slot is not None:
        slot = with_current_address(slot, given, notify)
        given = given | {"workers": slot.workers} | ({"servers": slot.servers} if slot.servers else {})
    elif "on" not in given and any(os.environ.get(name, "1") != "1" for name in _LAUNCHERS_SIZES):
        notify(
            "Warning: a launcher has started several processes, and each will train alone. Add --on env to join them."
        )
    typed = given
    with ExitStack() as held:
        held.enter_context(running_job.running(job))
        held.enter_context(kind.compiling_ahead())
        private = held.enter_context(PrivateFolder.create())
        site = Rendezvous.of(typed, slot) if given.get("on") != "ray" else Rendezvous(typed)
        if slot is not None and not slot.hosts_coordinator:
            return _launcher(site, private, folder, observe, running_job.wrap(job) if job else b"").follow()
        starting = held.enter_context(ExitStack())
        if slot is not None and (others := slot.workers + slot.servers - 1):
            from paceline.launch.failed_start import failure_shared

            starting.enter_context(failure_shared(site.launch_config(COORDINATOR, 0, private, ""), others, notify))
        if resume:
            if not folder.config.is_file():
                raise InputError(f"{out} holds no run to resume. Check --out, or leave --resume out to start one.")
            claim = _claim_again(folder, given, held, notify) if auto_resume else held.enter_context(folder.claimed())
            given, last = resuming.resumed(given, folder, notify)
            if folder.incoming.is_dir():
                (private.path / folder.incoming.name).symlink_to(folder.incoming)
        else:
            folder.check_unused()
        origin = last
        if last is None and "from" in given:
            given, origin = resuming.continued(given, known)
        if job is not None:  # An object takes the place of the file that an earlier run named.
            given = {name: value for name, value in given.items() if name != "source"}
        setup = prepare(given, folder.path, private.path, origin, last is not None, notify)
        if slot is not None and "threads" not in typed:  # Only this machine's workers share its cores.
            from paceline.cluster.handshake import default_threads

            setup = _with_threads(setup, default_threads(setup.settings, slot.local_processes, slot.cores))
        recording = Recording(setup.settings, folder, observe, step_job(setup.settings).observer(setup))
        if setup.settings.on == "ray":
            from paceline.launch.on_ray import ray_launcher

            placer = ray = held.enter_context(ray_launcher(private.path))
            site = Rendezvous.of(typed, host=ray.host)
            if "threads" not in typed:
                setup = _with_threads(setup, ray.default_threads(setup.settings, typed))
        setup = replace(with_collective(setup, site.is_open), checking=checking)
        serialised_job = running_job.wrap(job) if job and setup.settings.workers else b""
        if last is not None:
            resuming.check_resumable(setup, last)
            if auto_resume and not kind.restores_finished and (summary := resuming.finished_summary(setup, last)):
                notify("The run has finished already.")
                for text in health.of_model(checkpoints.pick(folder.path).progress, summary.get("test")).warnings:
                    notify(f"Warning: {text}")
                if slot is not None:  # The other ranks cannot know, and would wait.
                    starting.close()
                    _launcher(site, private, folder, observe, serialised_job).lead(replace(setup, finished=True), claim)
                return summary
            done = last.progress.step
            more = "the Loop's epochs" if setup.settings.job == USERS_LOOP else "--epochs or --steps"
            finished = f"The run has taken all its {done} steps already; raise {more} for more, or start a new run."
            notify(finished if done == setup.last_step() else f"Resuming after step {done}.")
        elif resume:
            notify("The run has no checkpoint yet, so it starts over.")
        else:
            claim = held.enter_context(folder.claimed())
            folder.check_unused()  # Another job may have come and gone while the data was read.
        if origin is not None and last is None:
            notify(f"Starting from {origin.path}.")
            if failure := health.of_model(origin.progress).failure:
                notify(f"Warning: that model has failed. {failure}")
        write_config(folder.config, setup.settings)
        folder.lay_out()
        if setup.stream:
            held.enter_context(setup.stream.receiving(folder.path))
        for line in outline(setup):
            notify(line)
        starting.close()
        if not setup.settings.workers:
            work = partial(_train_here, setup, recording.observe)
        else:
            work = partial(
                _launcher(site, private, folder, recording.observe, serialised_job).lead, setup, claim, placer
            )
        return work() if checking else recording.of(work)


def check(given: Given, scratch: Path, *, observe: Observer, job: object = None) -> dict[str, Any]:
    """Compare one process with the cluster that is given, or else with 2 workers and 2 servers."""
    settings = build(given)
    if given.get("stream"):
        raise InputError("check reads the same rows twice, which a stream cannot give. Leave --stream out.")
    if not (settings.workers or settings.servers or settings.on == "env"):
        given = given | {"workers": 2} | ({} if settings.allreduce else {"servers": 2})
    length = {} if "steps" in given else {"steps": _CHECK_STEPS}
    length |= {"max_restarts": 0, "tensorboard": False}
    return train(given | length, scratch, resume=False, observe=observe, job=job, checking=True)


def _launcher(site: Rendezvous, private: PrivateFolder, folder: RunFolder, observe: Observer, job: bytes) -> "Launcher":
    """One process starts a tenth of a second sooner without the cluster's code."""
    from paceline.launch.launcher import Launcher

    return Launcher(site, private, folder, observe, job)


def _claim_again(folder: RunFolder, given: Given, held: ExitStack, notify: Notify) -> int:
    """Claim the folder of a run that is started again. Shared storage keeps a lost machine's lock for minutes."""
    with suppress(InputError):
        return held.enter_context(folder.claimed())
    is_local = given.get("on", "local") == "local"
    patience_s = _PREDECESSOR_SECONDS if is_local else given.get("start_timeout", Settings.start_timeout)
    notify(f"Waiting for the job before this one to let go of {folder.path}, for at most {patience_s:g} seconds.")
    return held.enter_context(folder.claimed(patience_s))


def _with_threads(setup: Setup, threads: int) -> Setup:
    return replace(setup, settings=replace(setup.settings, threads=threads))


def _train_here(setup: Setup, observe: Observer) -> dict[str, Any]:
    folder = RunFolder(setup.folder)
    training = step_job(setup.settings).training(setup, taken(setup.settings.device, 0, setup.settings.exact))
    with folder.logging_as("worker", 0):
        folder.record_processes([this_process("worker", 0, None)])
        try:
            with (
                closing(LocalExecutor(setup, training)) as executor,
                asked_to_stop(setup.settings.stop_timeout) as stopping,
            ):
                return trainer_type(setup)(setup, training, executor, observe, stopping).run()
        except Exception as error:
            logging.getLogger("paceline").error("%s", error)
            raise
