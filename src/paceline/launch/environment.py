"""Reading this process's role and rank from the variables of torchrun, Slurm, Kubernetes or Paddle."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paceline.config.schema import Settings
from paceline.errors import InputError
from paceline.launch.names import await_any_address, await_listener, await_own_address
from paceline.transport.addresses import LOOPBACK, Address, facing, is_loopback, is_number

# The external launcher uses its own port, and often the next few, so the coordinator's is this far from it.
_PORT_OFFSET = 1009
_SLURM_PORTS = range(20000, 30000)
_FIRST_EPHEMERAL_PORT, _QUIET_PORTS = 32768, range(12000, 19000)
_KUBERNETES_PORT = 29500  # Each pod has an address of its own, so jobs cannot collide.


@dataclass(frozen=True)
class SlotInfo:
    role: str
    index: int
    workers: int
    servers: int  # Only those that the external launcher has started.
    coordinator: Address
    hosts_coordinator: bool
    own: Address = Address("")  # noqa: RUF009
    local_rank: int = 0
    local_processes: int = 1
    cores: int = 0  # Those that the launcher has set aside for this process alone, if it says.
    neighbour: str = ""  # Another machine of the job than the coordinator's, if the launcher names one.
    fixed_ranks: bool = False  # The launcher starts each rank once, so one that fails to join will never come.
    shares_output: bool = False  # An earlier rank writes to the same standard output.
    success_is_final: bool = False  # After status 0, the launcher never starts this rank again.


def read_slot(
    environment: Mapping[str, str], given: Mapping[str, Any], notify: Callable[[str], None] = lambda _: None
) -> SlotInfo:
    """Return this process's slot, once the names in it resolve."""
    slot = parse_slot(environment, given)
    host, port = slot.coordinator
    if not slot.fixed_ranks:  # Otherwise the machines were all there before the job.
        for name in filter(None, (host, slot.own.host)):
            await_any_address(name, given.get("start_timeout", Settings.start_timeout), notify)
    if _means_loopback(host) or not is_loopback(host):
        return slot
    # Listening there would shut the other machines out.
    if slot.hosts_coordinator and (advertise := Address.parse(given.get("advertise")).host):
        return replace(slot, coordinator=Address(advertise, port))
    if slot.neighbour and not is_loopback(slot.neighbour):  # Debian resolves a machine's own name to loopback.
        return replace(slot, coordinator=Address(facing(slot.neighbour), port))
    raise InputError(
        f"{slot.role} {slot.index}: the coordinator's host {host} resolves to loopback here, where other "
        "machines cannot reach it. Give its address with --set coordinator=HOST."
    )


def with_current_address(slot: SlotInfo, given: Mapping[str, Any], notify: Callable[[str], None]) -> SlotInfo:
    """Replace the coordinator's name by its address, once that is not the address of a predecessor that is gone."""
    host, port = slot.coordinator
    if slot.fixed_ranks or is_number(host) or _means_loopback(host):
        return slot
    timeout_s = given.get("start_timeout", Settings.start_timeout)
    if not slot.hosts_coordinator:
        host = await_listener(slot.coordinator, timeout_s, notify)
    elif not Address.parse(given.get("listen")).host:  # Otherwise the name may be that of a NAT's outside.
        host = await_own_address(host, timeout_s, notify)
    return replace(slot, coordinator=Address(host, port))


def parse_slot(environment: Mapping[str, str], given: Mapping[str, Any]) -> SlotInfo:
    """Return the slot as the variables give it. No name is looked up."""
    variables = _Variables(environment)
    if variables.text("PADDLE_TRAINING_ROLE", "TRAINING_ROLE", "PADDLE_TRAINER_ID"):
        slot = _from_paddle(variables, given)
    elif variables.text("RANK"):
        slot = _from_torchrun(variables, given)
    elif variables.text("SLURM_PROCID"):
        slot = _from_slurm(variables, given)
    elif variables.text("JOB_COMPLETION_INDEX"):
        slot = _from_kubernetes(variables, given)
    else:
        raise InputError(
            "--on env takes this process's role from RANK (torchrun), SLURM_PROCID (srun), JOB_COMPLETION_INDEX (a "
            "Kubernetes Indexed Job) or PADDLE_TRAINING_ROLE, and none is set. Start it through one of those "
            "launchers, or leave --on out."
        )
    if given.get("workers", slot.workers) != slot.workers:
        raise InputError(f"--workers is {given['workers']}, but the launcher has started {slot.workers}. Leave it out.")
    slot = replace(slot, coordinator=Address.parse(given.get("coordinator")).over(slot.coordinator))
    if not slot.coordinator.host or not slot.coordinator.port:
        raise InputError("The launcher's variables do not say where to meet. Give --set coordinator=HOST:PORT.")
    return slot


class _Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def text(self, *names: str) -> str:
        return next(filter(None, (self._environment.get(name, "").strip() for name in names)), "")

    def items(self, *names: str) -> list[str]:
        return self.text(*names).replace(",", " ").split()

    def number(self, *names: str, default: int | None = None) -> int:
        name = next((name for name in names if self.text(name)), None)
        if name is None and default is not None:
            return default
        if name is None:
            raise InputError(f"--on env needs the variable {' or '.join(names)}, which is not set.")
        if not re.fullmatch(r"[0-9]{1,18}", self.text(name)):
            raise InputError(f"The variable {name} is {self.text(name)!r}, but must be a whole number.")
        return int(self.text(name))


def _from_paddle(variables: _Variables, given: Mapping[str, Any]) -> SlotInfo:
    role = variables.text("PADDLE_TRAINING_ROLE", "TRAINING_ROLE").upper() or "TRAINER"
    if role not in ("TRAINER", "PSERVER"):
        raise InputError(f"The training role is {role!r}, but must be TRAINER or PSERVER.")
    servers, trainers = _paddle_servers(variables), [*map(Address.parse, variables.items("PADDLE_TRAINER_ENDPOINTS"))]
    listed = variables.text("PADDLE_TRAINERS")  # A count, or in some scripts a list of hosts.
    if listed.isdecimal() or not listed or variables.text("PADDLE_TRAINERS_NUM"):
        workers = variables.number(*["PADDLE_TRAINERS"] * (listed.isdecimal() or not listed), "PADDLE_TRAINERS_NUM")
    else:
        workers = len(variables.items("PADDLE_TRAINERS"))
    if servers and given.get("servers", len(servers)) != len(servers):
        raise InputError(f"--servers is {given['servers']}, but the variables list {len(servers)}. Leave it out.")
    first, pod = next(iter(servers or trainers), Address("")), variables.text("POD_IP", "PADDLE_CURRENT_IP")
    on_loopback = bool(first.host) and all(_means_loopback(each.host) for each in servers + trainers)
    if on_loopback and not _means_loopback(pod):  # Paddle's launcher gives the node's address all the same.
        pod = ""
    if role == "PSERVER":
        index = _paddle_server_index(variables, servers, pod)
        own = servers[index]
    else:
        index = variables.number("PADDLE_TRAINER_ID")
        _check_rank("PADDLE_TRAINER_ID", index, workers)
        own = Address(pod)
    coordinator, local_rank, local = _offset_port(first), variables.number("PADDLE_LOCAL_RANK", default=0), 1
    if len(trainers) == workers or on_loopback:
        # Paddle gives no local rank beside servers. A machine's trainers come first, since their rank picks a GPU.
        hosts = [each.host for each in trainers + servers] if not on_loopback else [""] * (workers + len(servers))
        place = workers + index if role == "PSERVER" else index
        local_rank = hosts[:place].count(hosts[place])
        local = (hosts if role == "PSERVER" else hosts[:workers]).count(hosts[place])
        if len(set(hosts)) == 1 and not on_loopback and not {"listen", "advertise", "coordinator"} & given.keys():
            coordinator, own = Address(LOOPBACK, coordinator.port), Address("", own.port)  # All are on this machine.
    member, leads = ("server" if role == "PSERVER" else "worker", index), role == "PSERVER" or not servers
    return SlotInfo(*member, workers, len(servers), coordinator, leads and index == 0, own, local_rank, local)


def _paddle_servers(variables: _Variables) -> list[Address]:
    if listed := variables.items("PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_PSERVER_ENDPOINTS"):
        servers = list(map(Address.parse, listed))
    else:
        hosts = variables.items("PADDLE_PSERVER_IP", "PADDLE_PSERVERS", "PADDLE_PSERVER_IPS")
        hosts = hosts or [LOOPBACK] * bool(variables.text("PADDLE_PSERVER_PORTS"))  # As in Paddle's local scripts.
        ports = variables.items("PADDLE_PSERVER_PORTS", "PADDLE_PSERVER_PORT", "PADDLE_PORT") or [""]
        servers = [Address.parse(f"{host}:{port}") for host in hosts for port in ports]
    if incomplete := [each for each in servers if not (each.host and each.port)]:
        raise InputError(
            f"The server {incomplete[0].host} has no host or port. Set PADDLE_PSERVER_PORTS or PADDLE_PORT."
        )
    return servers


def _paddle_server_index(variables: _Variables, servers: list[Address], own_host: str) -> int:
    if not servers:
        raise InputError("The role is PSERVER, but no variable lists the servers. Set PADDLE_PSERVERS_IP_PORT_LIST.")
    listed_hosts = variables.text(
        "PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_PSERVER_ENDPOINTS", "PADDLE_PSERVERS", "PADDLE_PSERVER_IPS"
    )
    if not variables.text("PADDLE_PSERVER_PORTS") or (listed_hosts and not variables.text("PADDLE_PSERVER_IP")):
        port = Address.parse(":" + "".join(variables.items("PADDLE_PORT", "PADDLE_PSERVER_PORT")[:1]))
        own = Address.parse(variables.text("PADDLE_CURRENT_ENDPOINT")).over(Address(own_host, port.port))
        matches = [index for index, each in enumerate(servers) if own.over(each) == each]
        if len(matches) == 1:
            return matches[0]
        if not matches or not variables.text("PADDLE_TRAINER_ID"):
            listed = ", ".join(f"{each.host}:{each.port}" for each in servers)
            raise InputError(f"POD_IP and PADDLE_PORT give {own.host}:{own.port}, which is not one of: {listed}.")
    index = variables.number("PADDLE_TRAINER_ID", default=0 if len(servers) == 1 else None)
    _check_rank("PADDLE_TRAINER_ID", index, len(servers))
    return index


def _from_torchrun(variables: _Variables, given: Mapping[str, Any]) -> SlotInfo:
    rank, size = variables.number("RANK"), variables.number("WORLD_SIZE")
    master = Address(variables.text("MASTER_ADDR"), variables.number("MASTER_PORT", default=0))
    alone = _means_loopback(master.host)
    local = variables.number("LOCAL_WORLD_SIZE", default=size if alone else 1)
    ranks = rank, size, variables.number("LOCAL_RANK", default=rank if alone else 0), local
    coordinator, is_torchrun = _offset_port(master), bool(variables.text("TORCHELASTIC_RUN_ID"))
    if is_torchrun and local >= size and coordinator.port >= _FIRST_EPHEMERAL_PORT:
        # torchrun has drawn its port at random, and any outgoing connection may hold the one beside it.
        coordinator = Address(master.host, _QUIET_PORTS[master.port % len(_QUIET_PORTS)])
    slot = _rank_slot("RANK", ranks, coordinator, given)
    return replace(slot, shares_output=slot.local_rank > 0 and is_torchrun)


def _from_slurm(variables: _Variables, given: Mapping[str, Any]) -> SlotInfo:
    rank, size = variables.number("SLURM_PROCID"), variables.number("SLURM_NTASKS")
    if size > 1 and variables.text("ENVIRONMENT") == "BATCH" and not variables.text("SLURM_STEP_ID"):
        raise InputError(f"The job has {size} tasks, but a batch script runs only once. Put srun before this command.")
    nodes = variables.text("SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST")
    first = re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[03-05,09],gpu1 -> node03
    last = re.sub(r"\[[^\]]*?([^-,\]]*)\]", r"\1", nodes).rpartition(",")[2]  # gpu1,node[03-05,09] -> node09
    count = variables.number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1 if first == nodes else size)
    # The port depends on the job and step numbers, so that jobs on the same node do not collide.
    number = 13 * variables.number("SLURM_JOB_ID", default=0) + variables.number("SLURM_STEP_ID", default=0)
    port = variables.number("MASTER_PORT", default=_SLURM_PORTS[number % len(_SLURM_PORTS)])
    ranks = (
        rank,
        size,
        variables.number("SLURM_LOCALID", default=0),
        _slurm_tasks(variables) or -(-size // (count or 1)),
    )
    slot = _rank_slot("SLURM_PROCID", ranks, _offset_port(Address(variables.text("MASTER_ADDR") or first, port)), given)
    on_node = variables.number("SLURM_CPUS_ON_NODE", default=0)
    cores = variables.number("SLURM_CPUS_PER_TASK", default=on_node and max(1, on_node // slot.local_processes))
    return replace(slot, cores=cores, neighbour=last, fixed_ranks=True, shares_output=rank > 0)


def _slurm_tasks(variables: _Variables) -> int | None:
    """Return the count of tasks on this node. Slurm writes the counts 2, 2 and 1 as 2(x2),1."""
    node = variables.number("SLURM_NODEID", default=0)
    for tasks, nodes in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", variables.text("SLURM_STEP_TASKS_PER_NODE")):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return None


def _from_kubernetes(variables: _Variables, given: Mapping[str, Any]) -> SlotInfo:
    if not variables.text("WORLD_SIZE") or not (variables.text("MASTER_ADDR") or given.get("coordinator")):
        raise InputError(
            "Kubernetes gives a pod only its index. In the manifest, set WORLD_SIZE to the Job's completions, and "
            "MASTER_ADDR to the name of pod 0, which is JOB-0.SUBDOMAIN."
        )
    master = Address(variables.text("MASTER_ADDR"), variables.number("MASTER_PORT", default=_KUBERNETES_PORT))
    ranks = variables.number("JOB_COMPLETION_INDEX"), variables.number("WORLD_SIZE"), 0, 1
    return replace(_rank_slot("JOB_COMPLETION_INDEX", ranks, _offset_port(master), given), success_is_final=True)


def _rank_slot(name: str, ranks: tuple[int, int, int, int], coordinator: Address, given: Mapping[str, Any]) -> SlotInfo:
    """The last --servers ranks are servers. If every rank is a worker, their commands start the servers too."""
    rank, size, local_rank, local = ranks
    _check_rank(name, rank, size)
    servers = 0 if given.get("workers") == size else given.get("servers", 0)
    if (workers := size - servers) < 1:
        raise InputError(f"--servers {servers} leaves no worker among the {size} processes. Start more.")
    if local >= size and not coordinator.host.startswith("127.") and not {"listen", "advertise"} & given.keys():
        coordinator = Address(LOOPBACK, coordinator.port)  # All are on this machine, so no port need be open to others.
    role, index = ("worker", rank) if rank < workers else ("server", rank - workers)
    return SlotInfo(role, index, workers, servers, coordinator, rank == 0, Address(""), local_rank, min(local, workers))


def _means_loopback(host: str) -> bool:
    """Return whether the host names loopback explicitly, rather than only resolving to it."""
    return host == "localhost" or host.startswith("127.")


def _offset_port(taken: Address) -> Address:
    offset = _PORT_OFFSET if taken.port + _PORT_OFFSET < 65536 else -_PORT_OFFSET
    return taken.shifted(offset)


def _check_rank(name: str, rank: int, count: int) -> None:
    if rank >= count:
        raise InputError(f"{name} is {rank}, but there are only {count}, counted from 0.")
