"""Reading launchers' variables, choosing addresses, and admitting members. No process is started."""

import select
import socket

import pytest

from paceline import __version__, machine
from paceline.cluster.admission import Admission
from paceline.config.sources import build
from paceline.errors import InputError, PacelineError
from paceline.launch import environment
from paceline.launch.environment import read_slot
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.transport import keys
from paceline.transport.addresses import Address, advertised
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Listener, Network


def slot(variables, **given):
    return read_slot(dict(each.split("=") for each in variables.split()), given)


@pytest.fixture(autouse=True)
def names(monkeypatch, tmp_path):
    """No name is looked up: `self` resolves to loopback, as a Debian machine's own does, and others elsewhere."""
    known = {"self": "127.0.1.1", "localhost": "127.0.0.1"}
    monkeypatch.setattr(
        socket, "gethostbyname", lambda host: known.get(host, host if host[0].isdigit() else "192.0.2.9")
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PACELINE_KEYS", raising=False)


OLD = "PADDLE_TRAINERS=3 PADDLE_PSERVER_IP=127.0.0.1 PADDLE_PSERVER_PORTS=6170,6171"
FLEET = "PADDLE_TRAINERS_NUM=3 PADDLE_PSERVERS_IP_PORT_LIST=a:6170,b:6170"
MASTER = "WORLD_SIZE=5 MASTER_ADDR=a MASTER_PORT=6170"


@pytest.mark.parametrize(
    ("variables", "member", "host", "hosts"),
    [
        (f"{OLD} PADDLE_TRAINING_ROLE=PSERVER PADDLE_TRAINER_ID=0", ("server", 0), "127.0.0.1", True),
        (f"{OLD} PADDLE_TRAINING_ROLE=PSERVER PADDLE_TRAINER_ID=1", ("server", 1), "127.0.0.1", False),
        (f"{OLD} PADDLE_TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=0", ("worker", 0), "127.0.0.1", False),
        (f"{FLEET} TRAINING_ROLE=PSERVER POD_IP=b PADDLE_PORT=6170 PADDLE_TRAINER_ID=0", ("server", 1), "a", False),
        (f"{FLEET} TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=2", ("worker", 2), "a", False),
        (
            "TRAINING_ROLE=PSERVER PADDLE_TRAINERS=3 PADDLE_PSERVERS=a,b PADDLE_PORT=6170 POD_IP=a",
            ("server", 0),
            "a",
            True,
        ),
        (
            "TRAINING_ROLE=PSERVER PADDLE_TRAINERS=3 PADDLE_PSERVER_IPS=a,b PADDLE_PSERVER_PORT=6170 "
            "PADDLE_CURRENT_IP=b",
            ("server", 1),
            "a",
            False,
        ),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS=x,y,z PADDLE_PSERVER_ENDPOINTS=a:6170,a:6171", ("worker", 1), "a", False),
        (f"{MASTER} RANK=0", ("worker", 0), "a", True),
        (f"{MASTER} JOB_COMPLETION_INDEX=0", ("worker", 0), "a", True),
        (f"{MASTER} JOB_COMPLETION_INDEX=4", ("server", 1), "a", False),
        (f"{MASTER} JOB_COMPLETION_INDEX=0 RANK=1", ("worker", 1), "a", False),  # torchrun in a pod
        (
            "PADDLE_TRAINERS_NUM=3 PADDLE_PSERVERS_IP_PORT_LIST=127.0.0.1:6170,127.0.0.1:6171 TRAINING_ROLE=PSERVER "
            "POD_IP=192.0.2.7 PADDLE_PORT=6171",
            ("server", 1),
            "127.0.0.1",
            False,
        ),
        (f"{MASTER} RANK=4 LOCAL_WORLD_SIZE=5", ("server", 1), "127.0.0.1", False),
        ("SLURM_PROCID=3 SLURM_NTASKS=5 SLURM_NODELIST=n[03-05,9],gpu1 MASTER_PORT=6170", ("server", 0), "n03", False),
        ("SLURM_PROCID=2 SLURM_NTASKS=5 SLURM_NODELIST=self MASTER_PORT=6170", ("worker", 2), "127.0.0.1", False),
    ],
)
def test_each_launchers_variables_give_the_role(variables, member, host, hosts):
    found = slot(variables, servers=2)
    assert (found.role, found.index, found.workers, found.servers) == (*member, 3, 2)
    assert (found.coordinator, found.hosts_coordinator) == ((host, 7179), hosts)


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        ("PADDLE_TRAINER_ID=0", (0, 1)),
        ("PADDLE_TRAINER_ID=2", (1, 2)),
        ("TRAINING_ROLE=PSERVER POD_IP=b PADDLE_PORT=6170", (2, 3)),
    ],
)
def test_paddles_endpoints_give_the_local_rank(variables, local):
    found = slot(f"{FLEET} PADDLE_TRAINER_ENDPOINTS=a:1,b:1,b:2 {variables}")
    assert (found.local_rank, found.local_processes) == local


@pytest.mark.parametrize(
    ("variables", "usable", "threads"),
    [
        ("SLURM_CPUS_PER_TASK=8 SLURM_CPUS_ON_NODE=32", 8, 8),  # pinned
        ("SLURM_CPUS_PER_TASK=8 SLURM_CPUS_ON_NODE=32", 128, 8),  # not even confined
        ("SLURM_CPUS_ON_NODE=32", 8, 8),
        ("SLURM_CPUS_ON_NODE=32", 32, 8),
        ("SLURM_CPUS_ON_NODE=32 SLURM_NODEID=2", 32, 32),
        ("", 32, 8),
    ],
)
def test_a_slurm_task_uses_its_own_cores_and_no_more(monkeypatch, variables, usable, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: usable)
    found = slot(f"SLURM_PROCID=0 SLURM_NTASKS=9 SLURM_NODELIST=n[1-3] SLURM_STEP_TASKS_PER_NODE=4(x2),1 {variables}")
    assert machine.cores_of_worker(found.local_processes, found.cores) == threads


@pytest.mark.parametrize(
    ("nodes", "last"), [("self,b", "b"), ("self,n[03-05,09-12]", "n12"), ("self,r[1-2]n[7]", "r2n7")]
)
def test_slurms_first_node_finds_its_address_when_its_name_is_loopback(monkeypatch, nodes, last):
    monkeypatch.setattr(environment, "facing", {last: "192.0.2.1"}.get)
    assert slot(f"SLURM_PROCID=0 SLURM_NTASKS=9 SLURM_NODELIST={nodes}").coordinator.host == "192.0.2.1"


def test_a_name_is_waited_for_until_the_deadline(monkeypatch):
    def lookup(_host):
        if not notices:
            raise socket.gaierror
        return "192.0.2.9"

    notices, variables = [], {"JOB_COMPLETION_INDEX": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "late"}
    monkeypatch.setattr(socket, "gethostbyname", lookup)
    with pytest.raises(PacelineError, match=r"Gave up on late .* no IPv4 address.*start_timeout") as raised:
        read_slot(variables, {"start_timeout": 0.01})
    assert raised.value.exit_status == 1  # Status 2 would tell the scheduler not to try again.
    assert read_slot(variables, {}, notices.append).coordinator.host == "late"
    assert notices == ["Waiting for late: the name has no IPv4 address."]


def test_slurm_jobs_on_one_node_get_ports_of_their_own():
    variables = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_NODELIST=self SLURM_JOB_ID="
    assert len({slot(f"{variables}{number}").coordinator for number in range(100)}) == 100


@pytest.mark.parametrize(
    ("variables", "given", "reason"),
    [
        ("", {}, "none is set"),
        ("RANK=0", {}, "WORLD_SIZE"),
        ("JOB_COMPLETION_INDEX=0", {}, "set WORLD_SIZE .* MASTER_ADDR"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_NODELIST=n[1-2] ENVIRONMENT=BATCH", {}, "Put srun before"),
        (f"{MASTER} RANK=x", {}, "RANK is 'x'"),
        (f"{MASTER} RANK=5", {}, "only 5"),
        (f"{MASTER} RANK=0", {"servers": 5}, "leaves no worker"),
        (f"{MASTER} RANK=0", {"workers": 2}, "has started 5"),
        (f"{OLD} PADDLE_TRAINER_ID=0", {"servers": 1}, "list 2"),
        (f"{FLEET} TRAINING_ROLE=PSERVER POD_IP=c PADDLE_PORT=6170", {}, "c:6170, which is not one of"),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=self MASTER_PORT=1",
            {},
            "worker 0: .* resolves to loopback.* coordinator=HOST",
        ),
    ],
)
def test_variables_that_cannot_work_are_explained(variables, given, reason):
    with pytest.raises(InputError, match=reason):
        slot(variables, **given)


def test_explicit_addresses_win_and_every_port_can_be_fixed(tmp_path):
    given = {"coordinator": "127.0.0.5:7000", "listen": "127.0.0.2:8000", "advertise": "127.0.0.3:9000"}
    site = Rendezvous.of(given, slot("RANK=1 WORLD_SIZE=2 MASTER_ADDR=self MASTER_PORT=1", **given))
    own, first = (
        site.launch_config(member, 1, PrivateFolder(write_token(tmp_path)), "")
        for member in (("worker", 1), COORDINATOR)
    )
    assert (own.coordinator, own.listen, first.listen) == tuple(
        f"tcp://127.0.0.{each}" for each in ("5:7000", "2:8001", "2:7000")
    )
    assert advertised(own.listen, Address.parse(own.advertise)) == "tcp://127.0.0.3:9001"


def write_token(folder):
    (folder / "token").write_text("token")
    return folder


def test_off_loopback_there_must_be_keys(tmp_path):
    given = {"listen": "192.0.2.1:7000", "coordinator": ":7000"}
    with pytest.raises(InputError, match="paceline keys new"):
        Rendezvous.of(given)
    keys.create(keys.default_path())
    assert Rendezvous.of(given).secret == keys.find(None)
    assert keys.default_path().stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="exists"):
        keys.create(keys.default_path())
    with pytest.raises(InputError, match="not a key file"):
        keys.find(str(write_token(tmp_path) / "token"))


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, Network("token", 1) as network:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(PacelineError, match=f"Cannot listen on {address}: .*--listen"):
            Listener(network, address)


def test_only_holders_of_the_keys_are_heard_and_nothing_travels_in_the_clear():
    with (
        Network("token", 60, secret="11" * 32) as ours,
        Network("token", 60, secret="22" * 32) as other,
        Network("token", 60) as plain,
    ):
        listener = Listener(ours, "tcp://127.0.0.1:*")
        for network in (other, plain):
            Link(network, listener.address, "server").offer(Message("stranger"))
        with socket.create_server(("127.0.0.1", 0)) as tap:
            link = Link(ours, f"tcp://127.0.0.1:{tap.getsockname()[1]}", "server")
            link.send(Message("confidential"))
            seen, heard = b"", None
            with tap.accept()[0] as near, socket.create_connection(Address.parse(listener.address)) as far:
                while heard is None:
                    for source in select.select([near, far], [], [], 0.01)[0]:
                        seen += (chunk := source.recv(1 << 16))
                        (far if source is near else near).sendall(chunk)
                    heard = listener.receive(0)
        assert heard[1].kind == "confidential"
        assert listener.receive(0.2) is None
        assert b"CURVE" in seen
        assert b"confidential" not in seen


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"index": 0}, "duplicate"),
        ({"index": 2}, "not among"),
        ({"version": "9"}, "version of paceline is 9"),
        ({"typed": {"workers": 2, "hidden": [8, 4]}}, r"--hidden is [8, 4]"),
        ({"typed": {"workers": 2, "hidden": [8], "lr": 1.0}}, "--lr is 1.0, and the coordinator's automatic"),
    ],
)
def test_a_peer_that_differs_is_refused_with_the_field_named(changes, reason):
    typed = {"workers": 2, "hidden": (8,)}
    admission = Admission(build(typed), typed)
    hello = {
        "role": "worker",
        "index": 1,
        "version": __version__,
        "typed": {"workers": 2, "hidden": [8], "seed": 0, "threads": 9},
    }
    assert admission.admit(b"first", hello | {"index": 0}) is None
    assert reason in admission.admit(b"other", hello | changes)
    assert admission.admit(b"second", hello) is None
