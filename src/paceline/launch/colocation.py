"""Which command starts which server where every rank is a worker, and how far each port lies from a given one."""

from paceline.cluster.admission import Member, is_colocated, slots_of
from paceline.config.schema import Settings
from paceline.launch.environment import SlotInfo
from paceline.launch.rendezvous import Rendezvous


def server_offset(slot: SlotInfo) -> int:
    """Return a colocated server's port offset. It is past every worker's, however the ranks are spread."""
    return slot.workers + slot.local_rank


def leader_offsets(settings: Settings, site: Rendezvous) -> tuple[dict[Member, int], int]:
    """Return the members that the coordinator's launcher starts, with their port offsets, and the first spare one."""
    members, slot = slots_of(settings), site.slot
    if slot is None:
        return {member: 1 + number for number, member in enumerate(members)}, 1 + len(members)
    own, standbys = {(slot.role, slot.index): slot.local_rank}, [each for each in members if each[0] == "standby"]
    if not slot.servers and is_colocated(settings, site.typed):
        own["server", slot.index] = server_offset(slot)
        extra, first = standbys, 2 * slot.workers
    else:
        extra = [("server", index) for index in range(slot.servers, settings.servers)] + standbys
        first = slot.local_processes
    return own | {member: first + number for number, member in enumerate(extra)}, first + len(extra)
