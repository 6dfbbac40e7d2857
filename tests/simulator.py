"""The real trainer, workers and servers on a simulated network, through seeded faults.

    python tests/simulator.py --schedules 100000

The sockets, the all-reduce's transport and the threads are stand-ins, and random shares take the place of the
balancer's measured ones, so that a seed repeats a schedule exactly. Checkpoints are real files, which some servers see
and some do not. The model counts how often each row was applied, and has weights whose gradients depend on the values
that were pulled. A schedule's steps go over sockets with prefetched rows, through mailboxes in shared memory, or to the
server in step blocks.
"""

import argparse
import heapq
import random
import tempfile
from collections import Counter, deque
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from greenlet import getcurrent, greenlet

from paceline.cluster import worker_process
from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.executor import ClusterExecutor
from paceline.cluster.membership import Membership, Peer
from paceline.config.schema import Settings
from paceline.embedding.rules import Add
from paceline.embedding.table import TableSpec
from paceline.errors import PacelineError
from paceline.metrics.scores import Scores
from paceline.ps import client
from paceline.ps.files import CheckpointFiles
from paceline.ps.host import ShardHost
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.server import Server
from paceline.ps.shard import Contribution
from paceline.signals import StopRequest
from paceline.trainer import checkpoints, prefetch, saving, trainer
from paceline.trainer.executor import MembershipChanged
from paceline.trainer.folder import RunFolder
from paceline.trainer.items import IndexedDataset
from paceline.trainer.progress import Progress
from paceline.trainer.setup import Setup
from paceline.transport.mailbox import Mailboxes
from paceline.transport.message import Message, decode, encode
from paceline.transport.sockets import GenerationChanged

STEPS, BATCH, SAVED_AT = 6, 6, 3
MESSAGE_FAULTS = ("lost", "late", "repeated", "reordered")
MEMBER_FAULTS = ("worker crash", "server crash", "coordinator crash", "split", "join", "leave")
TRANSFER_FAULTS = tuple(f"{fault} in a transfer" for fault in (*MESSAGE_FAULTS, *MEMBER_FAULTS))
PATHS = ("sockets", "mailboxes", "step_blocks")
HEARTBEAT, TIMEOUT = 8, 4  # in beats, of which a message takes about a hundredth


class Summing(Add):
    takes_mean = False


class Counting:
    """A `Training` and its `Learner`."""

    step_block, parsers, counts_nonzero = 1, 1, False

    def __init__(self, clipped, delegates):
        self.take_step_block = take_step_block if delegates and not clipped else None
        tables = {"seen": TableSpec(1), "rows": TableSpec(1)}
        self.spec = ModelSpec({"a": (1,), "b": (1,)}, tables, Summing(), clip_norm=1e9 if clipped else None)

    def initial_parts(self):
        return iter(())

    def optimiser(self, layout, index, step, in_worker):
        return RuleOptimiser(layout, index)

    def learner(self, alone):
        return self

    def warm_up(self):
        pass

    def read(self, piece):
        return np.arange(piece.start, piece.stop, dtype=np.uint64) + np.uint64(piece.step * BATCH)

    def parse(self, rows):
        return SimpleNamespace(ids={"seen": rows, "rows": rows % np.uint64(BATCH)})

    def learn(self, store, piece, batch):
        values = store.receive()
        terms = terms_of(values.rows["rows"], values.dense["a"] + values.dense["b"], batch.ids["seen"][:, None])
        store.push("seen", np.ones_like(terms))
        store.push("rows", terms)
        store.commit_tables(len(piece))
        store.push("a", terms.sum(0))
        store.push("b", 2 * terms.sum(0))
        store.commit(len(piece))
        return Scores.of_totals({"rows": len(piece), "loss": 0.0})

    def step_blocks(self, first, stop):
        sizes = {step: BATCH * min(2, stop - step) for step in range(first, stop, 2)}
        return [Slice(step, 0, size, size) for step, size in sizes.items()]

    def delegate(self, store, piece):
        logits = store.submit({"rows": self.read(piece)})
        store.commit(len(piece))
        return lambda: Scores.of_totals({"rows": len(logits()), "loss": 0.0})


def take_step_block(shard, message):
    for seen in message.arrays["rows"].reshape(-1, BATCH):
        ids, dense = {"seen": seen, "rows": seen % np.uint64(BATCH)}, shard.published()
        terms = terms_of(shard.table_rows(ids)["rows"], dense["a"] + dense["b"], seen[:, None])
        sums = {"seen": np.ones_like(terms), "rows": terms, "a": terms.sum(0), "b": 2 * terms.sum(0)}
        shard.push(Slice(shard.ledger.step, 0, BATCH, BATCH), Contribution(BATCH, sums, ids))
    return np.zeros(len(message.arrays["rows"]), np.float32)


class AtOnce:
    """The reader's thread, which here is always ahead."""

    def __init__(self, *_):
        pass

    def submit(self, work):
        (done := Future()).set_result(work())
        return done


class SavingThread:
    """The saver's thread. It runs beside the trainer, and hands over whenever it calls `World.sleep`."""

    def __init__(self, world, target, args, daemon):
        self._world, self._thread = world, greenlet(partial(target, *args))

    def start(self):
        self._world.threads.append(self._thread)
        self._thread.switch()


class RandomShares:
    """A `SliceScheduler` that slices the batch differently each time that the trainer starts the workers."""

    def __init__(self, world, setup, executor):
        self._draws, self._setup, self._executor = world.random, setup, executor

    @property
    def schedule(self):
        return self._setup.schedule(tuple(self._draws.uniform(1, 2) for _ in self._executor.workers))

    def restart(self, step):
        pass

    def observe(self, completed, step):
        pass


def terms_of(rows, dense, numbers):
    return ((rows + dense + numbers) % 7 + 1).astype(np.float32)


def undisturbed():
    rows, total = np.zeros(BATCH), 0
    for step in range(STEPS):
        terms = terms_of(rows, 3 * total, np.arange(BATCH) + step * BATCH)
        rows, total = rows + terms, total + terms.sum()
    return {"rows": rows.tolist(), "a": [total], "b": [2 * total]}


class End:
    """A link or a listener of a worker's. Its waits hand over to the simulation."""

    arena = None

    def __init__(self, process, target=None, generation=None):
        self.process, self.target, self.generation, self.inbox = process, target, generation, deque()
        self.network, self.address = process, f"ipc://{process.name}"

    def send(self, message):
        self.process.world.post(self, self.target, message)

    def arrived(self):
        return self.inbox.popleft() if self.inbox else None

    def receive(self, _timeout_s=None):
        while self.process.check(self.generation) or not self.inbox:
            getcurrent().parent.switch()
        return self.inbox.popleft()

    def deliver(self, _sender, message):
        if message.kind == "halt":  # as its heartbeat link does
            self.process.generation = max(self.process.generation, message.fields["generation"])
        self.inbox.append(message)
        self.process.thread.switch()

    def close(self):
        pass


def next_messages(links):
    while links[0].process.check(links[0].generation) or not any(link.inbox for link in links):
        getcurrent().parent.switch()
    return [link.inbox.popleft() for link in links if link.inbox]


class AllToAll:
    """A `Collective`."""

    def __init__(self, listener, addresses, rank):
        self._listener, self._rank, self._sums, self._heard = listener, rank, count(), {}
        self._generation, self._peers = listener.generation, [listener.process.world.at[each] for each in addresses]

    buffer = staticmethod(np.zeros)

    def put(self, target, values):
        target[:] = values.reshape(-1)

    def start_sum(self, buffer, _lossy):
        keys = [(self._generation, number, rank) for number in [next(self._sums)] for rank in range(len(self._peers))]
        for peer in self._peers:
            message = Message("chunk", {"key": keys[self._rank]}, {"values": buffer.copy()})
            self._listener.process.world.post(self._listener, peer.ring, message)

        def wait():
            while not all(key in self._heard for key in keys):
                message = self._listener.receive()
                self._heard[tuple(message.fields["key"])] = message.arrays["values"]
            buffer[:] = sum(self._heard[key] for key in keys)

        return wait

    def close(self):
        pass


class Line:
    """Takes the answer to one question of a save."""

    def __init__(self, world):
        self.process, self.answer = world, None

    def deliver(self, _sender, message):
        self.answer = message


class Process:
    def __init__(self, world, role, index):
        self.world, self.process, self.name = world, self, f"{role}{index}-{len(world.at)}"
        self.alive, self.cut_until, self.generation = True, 0, 0
        self.lag = world.random.choice([0, 0.025]) * (role != "server")  # One worker may be a whole exchange behind.
        self.peer = Peer(self.name.encode(), role, index)
        world.at[f"ipc://{self.name}"] = world.processes[self.peer] = self
        setup, job = world.setup, world.job
        layout = partial(setup.served_layout, job.spec)
        # Now and then one that joins is on another machine, and all must go back to their sockets.
        is_local = world.path == "mailboxes" and (not world.membership.started or world.random.random() < 0.8)
        self.arena = SimpleNamespace(mailboxes=lambda: world.memory, member=len(world.at)) if is_local else None
        if role == "server":
            mailboxes = Mailboxes.in_arena(self.arena)
            self.sees_folder = world.random.random() < world.sharing
            files = CheckpointFiles([setup.folder] * self.sees_folder, setup.origin, self.in_background)

            def make(number, shards):
                return Server(layout(shards), number, None, mailboxes, job.take_step_block)

            self.host, self.door = ShardHost(make, layout, files, outbox=self), self
        else:
            self.door, self.ring = End(self, world), End(self)
            launch_config, heartbeat_link = (
                SimpleNamespace(listen="ipc://", advertise=""),
                SimpleNamespace(update=lambda **_: 0),
            )
            self.thread = greenlet(
                worker_process.WorkerProcess(setup, job, (index, "cpu"), self.door, launch_config, heartbeat_link).serve
            )
            world.threads.append(self.thread)
            self.thread.switch()
        machine = world.random.randrange(2)
        mailbox = self.arena and self.arena.member
        world.membership.join(
            self.peer,
            {"address": f"ipc://{self.name}", "host": machine, "gpu": None, "processor": "a CPU", "mailbox": mailbox},
        )

    def in_background(self, work):
        """A server that is cut off and replaced goes on writing."""
        self.world.later(self.world.random.choice([0.001, 0.05, 1]), lambda: self.alive and work())

    def send(self, address, message):
        self.world.post(self, self.world.at[address], message)

    def close(self):
        pass

    def check(self, generation):
        if generation is not None and generation < self.generation:
            raise GenerationChanged

    def deliver(self, sender, message):
        for dispatcher, reply in self.host.handle(sender, message):
            self.world.post(self, dispatcher, reply)


class CoordinatorCrash(BaseException):
    """No `Exception`, since a killed trainer cannot handle its own death."""


class World:
    """A `MemberChannel`, and the network. Faults are planned for the nth message after the first values are loaded."""

    beat_s, alive, cut_until, lag = 1, True, 0, 0

    def __init__(self, seed, folder, sharing=None, origin=None, **settings):
        """`sharing` is the chance that a server sees the run's folder."""
        self.random = draws = random.Random(seed)
        sync, servers = draws.choice(["sync"] * 3 + ["ssp:2", "async"]), settings.get("servers") or draws.randint(1, 3)
        self.settings = Settings(
            batch=BATCH, steps=STEPS, sync=sync, workers=draws.randint(1, 3), servers=servers, max_restarts=99,
            replicas=draws.randint(1, min(2, servers)), standby=draws.randint(0, 1), collective="ring",
            allreduce=sync == "sync" and draws.random() < 0.4, checkpoint_every=SAVED_AT, device="cpu",
        )  # fmt: skip
        self.path, self.memory = draws.choice(PATHS) if sync == "sync" else "sockets", np.zeros((64, 4096), np.uint8)
        if self.path != "sockets":
            shape = {"servers": 1 if self.path == "step_blocks" else servers, "replicas": 1}
            shape = {"servers": 2, "replicas": 2} if draws.random() < 0.3 else shape  # One may come to hold it all.
            self.settings = replace(self.settings, allreduce=False, **shape)
        self.settings = replace(self.settings, **settings)
        self.setup = Setup(self.settings, {}, {"train": IndexedDataset("", 0, STEPS * BATCH, "")}, str(folder), origin)
        Path(folder).mkdir(parents=True, exist_ok=True)
        RunFolder(folder).lay_out()
        self.sharing = draws.choice([0, 0.5, 1, 1]) if sharing is None else sharing
        self.transfer_faults, self.relayed_bytes, self.transferred_bytes = [], 0, 0
        delegates = self.path == "step_blocks" and self.settings.sync == "sync" and not self.settings.allreduce
        self.job, self.process = Counting(draws.random() < 0.25, delegates), self
        self.now, self.events, self.numbers, self.posted = 0.0, [], count(), 0
        self.at, self.processes, self.inbox, self.fired, self.plan = {}, {}, deque(), Counter(), {}
        self.planned, self.threads, self.life, self.crashed = None, [], 0, False
        self.membership = Membership(self.settings, self.announce)
        for role, many in {
            "worker": self.settings.workers,
            "server": self.settings.servers,
            "standby": self.settings.standby,
        }.items():
            for index in range(many):
                Process(self, role, index)
        self.membership.started = True

    def observe(self, event, _details):
        if event == "start" and self.planned is None:
            self.planned = self.plan_faults()

    def plan_faults(self):
        servers, workers = self.settings.servers, 1 if self.settings.slack is None else self.settings.workers
        in_a_step = {"sockets": 2 * servers * workers, "mailboxes": servers + workers, "step_blocks": 2}
        fewest = STEPS * in_a_step[self.path]
        kinds = self.random.choices(MESSAGE_FAULTS, k=self.random.randint(0, 4))
        kinds += self.random.choices(MEMBER_FAULTS, k=self.random.randint(1, 3))
        self.plan = dict(
            zip(self.random.sample(range(self.posted, self.posted + fewest), len(kinds)), kinds, strict=True)
        )
        self.transfer_faults = self.random.choices(TRANSFER_FAULTS, k=self.random.randint(0, 3))
        return Counter(kinds)

    def later(self, beats, action):
        heapq.heappush(self.events, (self.now + beats, next(self.numbers), action))

    def post(self, sender, target, message):
        fault, self.posted = self.plan.pop(self.posted, None), self.posted + 1
        message = decode([bytearray(frame) for frame in encode(message, b"")], b"")
        self.fired.update(filter(None, [fault]))
        self.fired.update(
            [message.kind] * (message.kind in ("posted", "step_block")) + ["prefetch"] * ("pull" in message.fields)
        )
        table_bytes = sum(each.nbytes for key, each in message.arrays.items() if key.startswith(("ids/", "rows/")))
        self.relayed_bytes += table_bytes * (self in (sender.process, target.process))
        if message.kind == "transfer":  # These are too few for the plan to meet them often.
            self.transferred_bytes += table_bytes
            if not fault and self.transfer_faults and self.random.random() < 0.3:
                self.fired[fault := self.transfer_faults.pop()] += 1
                fault = fault.removesuffix(" in a transfer")
        delays = {
            "lost": [],
            "late": [self.random.uniform(1, 3 * TIMEOUT)],
            "reordered": [self.random.uniform(0.02, 0.1)],
        }
        for delay in (delays | {"repeated": [0.01, self.random.choice([0.011, 0.1, 5])]}).get(fault, [0.01]):
            self.later(delay + target.process.lag, lambda: self.arrive(sender, target, message))
        if fault in MEMBER_FAULTS:
            self.later(0, lambda: self.strike(fault))

    def arrive(self, sender, target, message):
        if (wait := max(sender.process.cut_until, target.process.cut_until) - self.now) > 0:
            self.later(wait + 1e-9, lambda: self.arrive(sender, target, message))
        elif target.process.alive and (sender.process.alive or self.random.random() < 0.5):
            target.deliver(sender, message)

    def strike(self, fault):
        role = fault.split()[0] if "crash" in fault else self.random.choice(["worker", "server"])
        if fault == "coordinator crash":
            self.inbox.clear()
            self.life, self.crashed = self.life + 1, True
            raise CoordinatorCrash
        if fault == "join":
            Process(self, role, self.membership.free_index(role))
        elif not (present := self.membership.present(role)):
            self.later(1, lambda: self.strike(fault))
        elif fault == "leave":
            self.membership.leave(self.random.choice(present))
        elif fault == "split":  # If it lasts, the member is replaced, and comes back to send what it had.
            peer, beats = self.random.choice(present), self.random.uniform(1, 2 * HEARTBEAT)
            self.processes[peer].cut_until = self.now + beats
            if beats > HEARTBEAT:
                self.later(HEARTBEAT, lambda: self.lose(peer))
        else:
            self.processes[peer := self.random.choice(present)].alive = False
            self.later(self.random.choice([0.001, 0.03, 0.5]), lambda: self.lose(peer))

    def lose(self, peer):
        if not peer.gone:
            self.membership.note_step(None)  # These losses are not a row's fault.
            self.membership.lose(peer, "is gone.", self.now)

    def announce(self, event, details):
        if event == "restart":
            self.later(self.random.choice([0.05, 2]), lambda: Process(self, details["role"], details["index"]))

    def deliver(self, sender, message):
        self.inbox.append((sender.process.peer, message))

    def send(self, peer, message):
        self.post(self, self.processes[peer].door, message)

    def hear(self):
        assert self.now < 2000, "It hangs."
        deadline = self.now + self.beat_s
        while not self.inbox and self.events and self.events[0][0] <= deadline:
            self.now, _, action = heapq.heappop(self.events)
            action()
            if self.membership.broken:
                return None
        self.now = self.now if self.inbox else deadline
        return self.inbox.popleft() if self.inbox else None

    def line(self, peer):
        def ask(question):
            while not peer.gone:  # A real line loses nothing unless it breaks, so this one asks again.
                self.post(line := Line(self), self.processes[peer], question)
                for _ in range(100):
                    self.sleep(0.025)
                    if line.answer and line.answer.kind == "refused":
                        raise PacelineError(line.answer.fields["reason"])
                    if line.answer:
                        return line.answer
            raise MembershipChanged(f"{peer.name} is gone.")

        return nullcontext(ask)

    def sleep(self, beats):
        assert self.now < 2000, "It hangs."
        if (thread := getcurrent()).parent:  # A saving thread, which never wakes if its coordinator has crashed.
            life = self.life
            self.later(beats, lambda: self.life == life and thread.switch())
            thread.parent.switch()
            return
        deadline = self.now + beats
        while self.events and self.events[0][0] <= deadline:
            self.now, _, action = heapq.heappop(self.events)
            action()
        self.now = deadline

    def wait(self, futures, beats):
        """Stands in for `concurrent.futures.wait`."""
        if not (self.crashed or all(each.done() for each in futures)):
            self.sleep(beats)
        return SimpleNamespace(done=[each for each in futures if each.done()])

    def release(self, peer):
        self.processes[peer].alive = False
        self.membership.release(peer)

    def notice(self, text):
        pass


class WatchedExecutor(ClusterExecutor):
    """Counts the recoveries, so that tests can tell that the faults have caused some."""

    def regroup(self):
        self._channel.fired["regroup"] += self._channel.planned is not None
        return super().regroup()

    def reset(self, position, age):
        self._channel.fired["rollback"] += self._channel.planned is not None
        super().reset(position, age)

    def freeze(self, step):
        write, attempts = super().freeze(step), count()

        def counted(draft):
            self._channel.fired["save from a replica"] += next(attempts) > 0
            return write(draft)

        return counted


def new_executor(world, life=0):
    return WatchedExecutor(world, Dispatcher(world, TIMEOUT, life << 32, retries=99), world.setup, world.job.spec)


def save(world, write, position):
    """Save one checkpoint with no trainer, and return it."""
    saver = saving.Saver(world.setup, counts_nonzero=False)
    saver.start(Progress(step=position.step, rows=position.rows), write)
    saver.finish(lambda: None)
    return checkpoints.pick(Path(world.setup.folder), f"step:{position.step}")


def train(world):
    """Run a trainer, and a successor after each crash of the coordinator. Return the run's summary."""
    while True:
        executor, world.crashed = new_executor(world, world.life), False
        with suppress(CoordinatorCrash):
            return trainer.Trainer(
                world.setup, world.job, executor, world.observe, StopRequest(0), world.life > 0
            ).run()


def state_in(parts):
    found = {name: block[0].tolist() for part in parts for (name, _), block in part.dense.items()}
    for name in ("seen", "rows"):
        pairs = [pair for part in parts for pair in zip(*part.tables.get(name, ((), ())), strict=True)]
        found[name] = [row.item() for _, row in sorted(pairs, key=lambda pair: pair[0])]
    return found


@contextmanager
def simulated(seed, folder, **options):
    """Yield a world whose tables have several parts."""
    clock = SimpleNamespace(monotonic=lambda: world.now, perf_counter=lambda: 0.0)
    with (
        mock.patch.multiple(
            worker_process,
            time=clock,
            Ring=AllToAll,
            Link=lambda process, address, _, generation: End(process, process.world.at[address], generation),
            Listener=lambda process, _: process.ring,
        ),
        mock.patch("paceline.embedding.table.PAGE_BYTES", 48),
        mock.patch("os.fsync", int),
        mock.patch.object(client, "next_messages", next_messages),
        mock.patch.object(prefetch, "ThreadPoolExecutor", AtOnce),
        mock.patch.object(trainer, "SliceScheduler", lambda *given: RandomShares(world, *given)),
        mock.patch.multiple(
            saving,
            threading=SimpleNamespace(Thread=lambda **given: SavingThread(world, **given)),
            wait=lambda *given: world.wait(*given),
        ),
    ):
        world = World(seed, folder, **options)
        try:
            yield world
        finally:
            for thread in world.threads:
                thread.throw()


def simulate(seed):
    """Run one schedule, check it, and return what happened in it."""
    with tempfile.TemporaryDirectory() as folder, simulated(seed, folder) as world:
        summary = train(world)
        last = checkpoints.pick(Path(folder), "last")
        state = state_in(list(last.parts()))
    counts = {(summary["steps"], summary["rows"]), (last.progress.step, last.progress.rows)}
    assert counts == {(STEPS, STEPS * BATCH)}, f"Seed {seed}: the count of rows is {counts}."
    assert not world.planned - world.fired, f"Seed {seed}: {world.planned - world.fired} did not fire."
    assert state.pop("seen") == [1] * STEPS * BATCH, f"Seed {seed}: a row was not applied exactly once."
    assert world.settings.slack != 0 or state == undisturbed(), f"Seed {seed}: the model differs."
    assert world.sharing < 1 or not world.relayed_bytes, f"Seed {seed}: rows passed through the coordinator."
    return world.fired


def simulate_all(seeds):
    fired = Counter()
    for seed in seeds:
        try:
            fired += simulate(seed)
        except Exception as error:
            error.add_note(f"Repeat it with: python tests/simulator.py --first {seed} --schedules 1")
            raise
    return fired


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run seeded schedules of faults against the protocol.")
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.schedules)
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(simulate_all, (seeds[at : at + 100] for at in range(0, len(seeds), 100))), Counter())
    print(f"{len(seeds):,} schedules passed, with", ", ".join(f"{many:,} {name}" for name, many in total.most_common()))
