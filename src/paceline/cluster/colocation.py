"""Which command starts which server where every rank is a worker, and how far each port lies from a given one."""

from collections.abc import Mapping
from typing import Any

from paceline.cluster.admission import seats_of
from paceline.cluster.environment import Seat
from paceline.cluster.sites import Member, Site
from paceline.settings.schema import Settings


def is_colocated(settings: Settings, typed: Mapping[str, Any]) -> bool:
    """Whether each rank starts the server of its own index. Otherwise rank 0 starts them all.

    Servers that were asked for by number stay with rank 0 unless they have replicas, so that the loss of another
    rank replays no step. A run's own config asks for them by number, and with replicas.
    """
    return settings.servers == settings.workers > 1 and (settings.replicas > 1 or not typed.get("servers"))


def server_offset(seat: Seat) -> int:
    """Return a colocated server's port offset. It is past every worker's, however the ranks are spread."""
    return seat.workers + seat.local_rank


def leader_offsets(settings: Settings, site: Site) -> tuple[dict[Member, int], int]:
    """Return the members that the coordinator's launcher starts, with their port offsets, and the first spare one."""
    members, seat = seats_of(settings), site.seat
    if seat is None:
        return {member: 1 + number for number, member in enumerate(members)}, 1 + len(members)
    own, standbys = {(seat.role, seat.index): seat.local_rank}, [each for each in members if each[0] == "standby"]
    if not seat.servers and is_colocated(settings, site.typed):
        own["server", seat.index] = server_offset(seat)
        extra, first = standbys, 2 * seat.workers
    else:
        extra = [("server", index) for index in range(seat.servers, settings.servers)] + standbys
        first = seat.local_processes
    return own | {member: first + number for number, member in enumerate(extra)}, first + len(extra)
