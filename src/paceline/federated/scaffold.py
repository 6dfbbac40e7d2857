"""A client's side of SCAFFOLD (Karimireddy et al., 2020, option II). Its own control variate lies in its state."""

import numpy as np

from paceline.federated.strategies import CONTROL, Tensors
from paceline.transport.message import Message

_PENDING = "pending/"  # Starts the name of a change that the coordinator has not yet confirmed.


def correction(task: Message, index: int, weight: float, state: Tensors) -> Tensors:
    """Return what to add to each gradient: the global variate less this client's, times the `weight`."""
    # The change from the client's last round counts only if the coordinator has applied that round's update.
    is_confirmed = task.get("last_applied", list)[index] == state.pop("pending_round", np.array(-1)).item()
    found = {}
    for name in (name for name in task.arrays if name.startswith(CONTROL)):
        own, change = state.get(name, np.zeros_like(task.arrays[name])), state.pop(_PENDING + name, None)
        state[name] = own = np.asarray(own + change) if is_confirmed else own
        found[name.removeprefix(CONTROL)] = np.asarray(weight * (task.arrays[name] - own))
    return found


def new_controls(task: Message, trained: Tensors, corrections: Tensors, distance: float, state: Tensors) -> Tensors:
    """Return the global variates plus the change of this client's. `distance` is the steps times the rate."""
    found = {}
    for tensor, added in corrections.items():
        name = CONTROL + tensor
        with np.errstate(invalid="ignore", over="ignore"):  # The coordinator rejects updates that are not finite.
            gradient = (task.arrays[tensor] - trained[tensor]) / distance - added  # The mean of the client's own.
            state[_PENDING + name] = change = np.asarray(gradient - state[name], np.float32)
            found[name] = np.asarray(task.arrays[name] + change)
    state["pending_round"] = np.array(task.get("round", int))
    return found
