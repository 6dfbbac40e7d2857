"""A training loop of the user's own."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

import torch
from greenlet import getcurrent, greenlet

from paceline.cli.display import Display
from paceline.cli.options import echo
from paceline.config.sources import Given, gather
from paceline.errors import InputError, PacelineError, Stopped, for_a_script
from paceline.generators import generators_kept
from paceline.jobs import USERS_LOOP
from paceline.machine import keep_freed_memory, usable_cores
from paceline.models.loop.learner import LoopLearner
from paceline.models.loop.live import LiveLoop
from paceline.models.loop.member import LoopResult, ScriptMember, launched_processes, link_to_command
from paceline.models.loop.objects import LoopObjects, as_module
from paceline.models.pytorch.in_step import keep_rank, rank
from paceline.models.pytorch.losses import Loss
from paceline.runs.train import train
from paceline.storage import location
from paceline.user_job import Job, check_dataset


class Loop:
    """Shares out each global batch, sums the gradients, steps, saves and resumes. See docs/loops.md.

        with paceline.Loop(model, optimizer, data, batch=64, epochs=2, out="run") as loop:
            for batch in loop:
                loop.step(loss_of(model, batch))

    The body may run more than once for a step. Whatever else changes with the steps goes in `schedule` and `state`,
    to be saved and rolled back. Other keywords are settings of `paceline train`, such as shuffle=False.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        data: Any,
        *,
        out: str | os.PathLike[str],
        schedule: Any = None,
        state: Sequence[Any] = (),
        clip_norm: float | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
        sample_weights: Any = None,
        lengths: Any = None,
        valid: Any = None,
        valid_loss: Callable[[Any, Any], Any] | None = None,
        metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        quiet: bool = False,
        **settings: Any,
    ) -> None:
        check_dataset(data, "The loop's data")
        if metrics is not None and (not callable(metrics) or hasattr(metrics, "compute")):
            raise InputError(
                "The loop's metrics must be a function (model, batch) -> {name: the mean over those rows}."
            )
        module = as_module(model)
        job = Job(
            model=lambda: module, data=data, loss=valid_loss or _unused, optimizer=_unused, clip_norm=clip_norm,
            valid=valid, metrics=metrics, collate=collate, num_workers=num_workers, drop_last=drop_last,
            sample_weights=sample_weights, lengths=lengths,
        )  # fmt: skip
        self._objects, self._body = LoopObjects(job, optimizer, schedule, state), _Body()
        self._live = LiveLoop(self._objects, self._body, valid_loss is not None)
        self._out, self._quiet, self._given = location(out), quiet, _settings(settings, self._objects.device)
        self._run: greenlet | None = None
        self._result: LoopResult | None = None
        self._is_fresh = False  # Whether the batch that is waiting has yet to be handed out.
        self._is_exhausted = False

    @property
    def steps(self) -> int:
        """The steps that have been taken, with the current one once `step` has returned True."""
        if self._result is not None:
            return int(self._result.summary["steps"])
        return self._body.learner.steps if self._body.learner else 0

    @property
    def epoch(self) -> int:
        """The current batch's epoch, counted from 1."""
        if self._result is not None:
            return len(self._result.summary["epochs"])
        return self._body.learner.epoch if self._body.learner else 0

    @property
    def ends_epoch(self) -> bool:
        """Whether the current batch is the last of its epoch."""
        return self._body.learner is not None and self._body.learner.ends_epoch

    @property
    def rank(self) -> int:
        """This worker's number. One worker always has rank 0, whichever others are lost."""
        return rank() if self._result is None else self._result.rank

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `paceline.train` would return, once the run has ended."""
        return None if self._result is None else self._result.summary

    def step(self, loss: Any, optimizer: Any = None) -> bool:
        """Run backward, sum the gradients over the workers, step the optimiser, and clear all gradients.

        `loss` is the mean over the batch's rows, or (sum, count). `optimizer` picks one of several, and by default all
        are stepped. Return False if no step was taken, because a worker was lost or more micro-batches are to come.
        """
        learner, every = self._body.learner, self._objects.optimisers
        if learner is None or self._is_fresh or self._result is not None:
            raise InputError("loop.step belongs in the body of `for batch in loop`.")
        chosen = every if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not chosen or not all(any(one is each for each in every) for one in chosen):
            raise InputError(
                "loop.step got an optimizer that the loop does not have. Give the loop a list of them all."
            )
        return learner.update(Loss.of(loss, "loop.step got"), chosen)

    def __enter__(self) -> "Loop":
        if self._run is not None:
            raise InputError("A loop runs once. Make another, with the same out, to go on with its run.")
        # The one step loop calls a model, and here the script must call it. So the run gets a stack of its own.
        self._run = greenlet(self._train)
        self._resume()
        return self

    def __iter__(self) -> "Loop":
        if self._run is None:
            raise InputError("Open the loop first: with paceline.Loop(...) as loop.")
        if self._is_exhausted:
            raise InputError("`for batch in loop` has gone through all the epochs already. Give the loop epochs=N.")
        return self

    def __next__(self) -> Any:
        if not self._is_fresh and self._result is None:
            self._resume()
        if self._result is not None:
            self._is_exhausted = True
            raise StopIteration
        batch, self._body.batch, self._is_fresh = self._body.batch, None, False
        return batch

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._run is None or self._run.dead:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._body.is_left = True
            self._resume()
            return
        # Python shows the traceback, so the run only has to record what happened and tell the other workers.
        told = (InputError if isinstance(error, InputError) else PacelineError)(
            str(error) if isinstance(error, PacelineError) else f"{type(error).__name__}: {error}"
        )
        with suppress(PacelineError, SystemExit):
            self._run.throw(told) if isinstance(error, Exception) else self._run.throw()

    def _resume(self) -> None:
        """Let the run go on, until it has the next batch or has ended."""
        assert self._run is not None
        self._body.script = self._run.parent = getcurrent()
        try:
            result = self._run.switch()
        except Stopped as stop:
            echo(str(for_a_script(stop)), err=True)
            raise SystemExit(stop.exit_status) from None
        except PacelineError as error:
            raise for_a_script(error).with_traceback(None) from None
        self._result, self._is_fresh = result, result is None

    def _train(self) -> LoopResult:
        keep_freed_memory()
        given, is_hosted = self._given, link_to_command() is not None
        with generators_kept(), Display(self._quiet, has_bar=False) as display:
            if is_hosted or given.get("on") == "env" or launched_processes(os.environ) > 1:
                result = ScriptMember(self._live, given, self._out, display.observe).train()
                keep_rank(result.rank)
                return result
            if given.get("workers", 0) > 1:
                raise InputError(
                    f"A loop cannot start its own workers. Write: paceline run SCRIPT.py --workers {given['workers']}"
                )
            given = {"threads": min(torch.get_num_threads(), usable_cores())} | given | {"workers": 0}
            return LoopResult(
                train(given, self._out, resume=False, auto_resume=True, observe=display.observe, job=self._live), 0
            )


class _Body:
    """A `Body`."""

    def __init__(self) -> None:
        self.script, self.is_left = getcurrent(), False
        self.learner: LoopLearner | None = None
        self.batch: Any = None

    def run(self, learner: LoopLearner, batch: Any) -> None:
        self.learner, self.batch = learner, batch
        self.script.switch(None)


def _settings(keywords: dict[str, Any], device: torch.device) -> Given:
    named = {name: value for name, value in keywords.items() if value is not None}
    for name in named.keys() & {"device", "allreduce"}:
        why = "The loop computes where the model is" if name == "device" else "A loop always uses all-reduce"
        raise InputError(f"{why}. Leave {name} out.")
    if named.get("on", "env") != "env":
        raise InputError("A loop runs under python, paceline run, torchrun or srun. Leave on out.")
    return gather(named | {"job": USERS_LOOP, "device": str(device)})


def _unused(*_: object) -> NoReturn:
    raise AssertionError("the loop's body does this")
