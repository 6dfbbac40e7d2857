"""Checks that the workers' copies of a user's model still agree, since only the first worker's is saved."""

from collections.abc import Mapping, Sequence

import numpy as np

from paceline.arrays import Array
from paceline.errors import InputError

_ROUNDING = 1e-4  # Different processors round the same steps differently.


def check_alike(sketches: Sequence[Mapping[str, Array]], step: int) -> None:
    for name, first in sorted(sketches[0].items()):
        if any((np.abs(each[name] - first) > _ROUNDING * first[1]).any() for each in sketches[1:]):
            raise InputError(
                f"After step {step} the workers hold different values of {name}, so something writes to it that did "
                "not on a trial batch. Write to it in every pass, or in a hook on the optimiser's step."
            )
