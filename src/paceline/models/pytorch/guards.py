"""Checks at each step that stop a run if the user's code does something that the trials did not see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from paceline.config.schema import Settings
from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import having, steps_on_servers
from paceline.ps.layout import ModelSpec

USE_ALLREDUCE = (
    "Use all-reduce, in which the optimiser runs in each worker: give --workers without --servers or --sync."
)

# A write through `.data` shows only in the values, which are slow to compare. So only some steps are compared.
# The interval is a prime, so that it does not keep missing a write that the user makes every N steps.
_FIRST_COMPARED, _COMPARED_EVERY = 16, 61


class Guards:
    def __init__(
        self, built: BuiltModel, settings: Settings, features: dict[str, Any], spec: ModelSpec, alone: bool
    ) -> None:
        self._built, self._on_servers = built, steps_on_servers(settings)
        self._buffers = [name for name in built.buffer_names if name in spec.constants and not alone]
        can_unfreeze = () if self._on_servers else set(having(features, "thawable"))
        self._frozen = {name: built.tensor(name) for name in having(features, "frozen") if name not in can_unfreeze}
        # In other modes a write is kept, as in a plain loop, and each checkpoint compares the workers' copies.
        learned = having(features, "learned") if self._on_servers or settings.exact else []
        self._learned = [name for name in learned if name not in spec.carriers.values()]
        # cuDNN rewrites a recurrent layer's weights with the same values, so versions are used only on a CPU.
        self._versioned = self._buffers + self._learned * (built.device.type == "cpu")

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Watch one forward and backward pass."""
        built, is_due = self._built, is_compared(step)
        versions = built.versions(self._versioned)
        values = {name: built.tensor(name).detach().clone() for name in self._learned if is_due}
        yield
        written = [name for name, version in built.versions(self._versioned).items() if version != versions[name]]
        written += [name for name, was in values.items() if not torch.allclose(built.tensor(name), was, 0, 0, True)]
        if written and written[0] in self._buffers:
            raise InputError(
                f"The buffer {written[0]} stayed as it was on the first batch, but is written now, so the workers' "
                "copies would drift apart. Change it in every training step, or in none."
            )
        if written:
            raise InputError(
                f"The loss or the model writes to {written[0]} in step {step + 1}, but did not on a trial batch, so "
                f"the write would be {'lost' if self._on_servers else 'repeated for each grain'}. Write to it in every "
                "pass, or in a hook on the optimiser's step."
            )
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise unfrozen_error(name, self._on_servers)


def is_compared(step: int) -> bool:
    return step < _FIRST_COMPARED or step % _COMPARED_EVERY == 0


def unfrozen_error(name: str, on_servers: bool) -> InputError:
    if on_servers:
        return InputError(
            f"{name} was frozen at the start and is unfrozen now, but the servers do not hold it. {USE_ALLREDUCE}"
        )
    return InputError(
        f"{name} was frozen at the start and is unfrozen now, but it is a table or has another type than the learned "
        "parameters. Let it require a gradient when the model is made, and freeze it in the first steps."
    )
