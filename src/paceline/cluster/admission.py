"""Who may join a job. Pure bookkeeping, with no sockets and no clock."""

from collections.abc import Mapping
from typing import Any

from paceline import __version__
from paceline.config.catalogue import as_typed
from paceline.config.options import SettingInfo
from paceline.config.schema import Settings

Member = tuple[str, int]  # a role and an index

# Each process may have its own. The data is compared by content instead.
_PERSONAL = {"data", "valid", "test", "source", "from", "threads", "device", "kernel", "keys", "shared_memory"}
_PERSONAL |= {"listen", "advertise", "coordinator", "timeout", "start_timeout", "stop_timeout", "partition", "prefetch"}
_REMEMBERED = 8

DUPLICATE = "its rank is a duplicate: another process has joined with it. Give each its own"


class Admission:
    def __init__(self, settings: Settings, typed: Mapping[str, Any]) -> None:
        self._typed, self._declared = typed, settings.declared()
        self.expected = slots_of(settings)
        self.assigned: dict[bytes, Member] = {}
        self.turned_away: list[str] = []

    def admit(self, peer: bytes, hello: Mapping[str, Any]) -> str | None:
        """Give the peer its slot, or return why not."""
        member = next((each for each in self.expected if each == (hello.get("role"), hello.get("index"))), None)
        reason = self._difference(hello)
        if reason is None and member is None:
            reason = f"its rank is not among the job's: {', '.join(map(name_of, self.expected[:20]))}"
        if reason is None and member in self.assigned.values() and self.assigned.get(peer) != member:
            reason = DUPLICATE
        if member is not None and reason is None:
            self.assigned[peer] = member
            return None
        return self.noted(f"{hello.get('role')!s:.20} {hello.get('index')!s:.20}: {reason}.")

    def noted(self, reason: str) -> str:
        self.turned_away = [*self.turned_away, reason][-_REMEMBERED:]
        return reason

    def _difference(self, hello: Mapping[str, Any]) -> str | None:
        if hello.get("version") != __version__:
            return f"its version of paceline is {hello.get('version')!s:.40}, and the coordinator's {__version__}"
        if hello.get("guest"):  # It takes the job's settings as they are.
            return None
        theirs = hello["typed"] if isinstance(hello.get("typed"), dict) else {}
        for name, info in self._declared.items():
            their_value, ours = _value(theirs, name, info), _value(self._typed, name, info)
            if their_value != ours and name not in _PERSONAL:
                return f"its {as_typed(name)} is {their_value!s:.80}, and the coordinator's {ours}. Give all the same"
        return None


def slots_of(settings: Settings) -> list[Member]:
    counts = {"worker": settings.workers, "server": settings.servers, "standby": settings.standby}
    return [(role, index) for role, count in counts.items() for index in range(count)]


def name_of(member: Member) -> str:
    return f"{member[0]} {member[1]}"


def _value(typed: Mapping[str, Any], name: str, info: SettingInfo) -> Any:
    value = typed.get(name, "automatic" if info.automatic else info.default)
    return list(value) if isinstance(value, tuple) else value


def is_colocated(settings: Settings, typed: Mapping[str, Any]) -> bool:
    """Whether each rank starts the server of its own index. Otherwise rank 0 starts them all.

    Servers that were asked for by number stay with rank 0 unless they have replicas, so that the loss of another
    rank replays no step. A run's own config asks for them by number, and with replicas.
    """
    return settings.servers == settings.workers > 1 and (settings.replicas > 1 or not typed.get("servers"))
