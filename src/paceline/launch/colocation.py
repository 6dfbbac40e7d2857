"""Assigning servers to ranks when every rank is a worker, and giving each process its own port offset."""

from paceline.cluster.admission import Member, is_colocated, slots_of
from paceline.config.schema import Settings
from paceline.launch.environment import SlotInfo
from paceline.launch.rendezvous import Rendezvous


def server_offset(slot: SlotInfo) -> int:
    """Return a colocated server's port offset. It is past every worker's, however the ranks are spread."""
    return slot.workers + slot.local_rank


def leader_offsets(settings: Settings, rendezvous: Rendezvous) -> tuple[dict[Member, int], int]:
    """Return the members that the coordinator's launcher starts, their port offsets, and the next free offset."""
    members, slot = slots_of(settings), rendezvous.slot
    if slot is None:
        return {member: 1 + number for number, member in enumerate(members)}, 1 + len(members)
    own, standbys = {(slot.role, slot.index): slot.local_rank}, [each for each in members if each[0] == "standby"]
    if not slot.servers and is_colocated(settings, rendezvous.typed):
        own["server", slot.index] = server_offset(slot)
        extra, first = standbys, 2 * slot.workers
    else:
        extra = [("server", index) for index in range(slot.servers, settings.servers)] + standbys
        first = slot.local_processes
    return own | {member: first + number for number, member in enumerate(extra)}, first + len(extra)
