"""The protocol of a secure sum, with no process or socket: against plain sums, dropouts and a cheating coordinator."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from paceline.federated.secure import fixed_point, masks, shamir, sketch
from paceline.federated.secure.client import Identity, MaskingClient
from paceline.federated.secure.protocol import PHASES, Roster, RoundKeys, context_of
from paceline.federated.secure.server import SecureSum
from paceline.transport.message import BadMessage, Message

TASK = Message("task", {"attempt": 1}, {"w": np.zeros(3, np.float32)})
STEPS = ["task", *PHASES]


class Exchange:
    """Sites with these vectors, and a coordinator. `replies` has all that the coordinator got, by kind and site."""

    def __init__(self, vectors, threshold, task_of=lambda site: TASK, impostors=()):
        keys = [Ed25519PrivateKey.generate() for _ in vectors]
        peers = {site: key.public_key().public_bytes_raw() for site, key in enumerate(keys)}
        identities = [Identity(site, len(keys), key, peers) for site, key in enumerate(keys)]
        for site in impostors:
            identities[site] = Identity(site, len(keys), Ed25519PrivateKey.generate())
        self.sites = [
            MaskingClient(each, threshold, context_of("study", task_of(site)), 1, vectors[site].copy())
            for site, each in enumerate(identities)
        ]
        self.sum = SecureSum("study", TASK, list(peers), len(vectors[0]), threshold)
        self.replies, self.requests = {kind: {} for kind in ("keys", *PHASES.values())}, {}

    def run(self, drops={}, until=None, order=list):  # noqa: B006
        """`drops` has the step from which each of some sites is silent. The step `until` is returned, and not sent."""
        for poll in self.sum.polls():
            if poll.task.kind == until:
                return poll
            for site in order(poll.clients):
                if STEPS.index(poll.task.kind) < drops.get(site, len(STEPS)):
                    self.requests[site] = request = poll.task_for(site)
                    reply = self.sites[site].advertise() if request.kind == "task" else self.sites[site].reply(request)
                    self.replies[reply.kind][site] = reply
                    poll.add_reply(site, reply)
                    poll.add_reply(site, reply)  # A reply that is sent again must not count twice.
        return self.sum.total


def random_vectors(sites, length=7, seed=0):
    return np.random.default_rng(seed).integers(-(2**62), 2**62, (sites, length))


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7))
    for secret in (bytes(32), b"\xff" * 32, bytes(range(32))):
        shares = shamir.split(secret, [0, 3, 4, 9, 700], 3)
        for count in (2, 3, 4):
            for some in itertools.combinations(shares.items(), count):
                assert (shamir.combine(dict(some)) == secret) == (count >= 3)


def test_masks_in_blocks_are_the_ciphers_whole_streams():
    seeds, length = [bytes([number]) * 32 for number in range(2)], 20_001
    streams = [
        Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update(bytes(8 * length)) for seed in seeds
    ]
    masks.apply_masks(vector := np.arange(length, dtype=np.uint64), [(seeds[0], True), (seeds[1], False)])
    plain = np.arange(length, dtype=np.uint64) + np.frombuffer(streams[0], "<u8") - np.frombuffer(streams[1], "<u8")
    np.testing.assert_array_equal(vector, plain)


def test_wide_words_sum_exactly_at_any_scale():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30, 200)) * 10.0 ** rng.integers(-25, 65, (30, 200))
    total = fixed_point.decode_wide(sum(map(fixed_point.encode_wide, values)))
    assert total.tolist() == [*map(math.fsum, values.T.tolist())]


def test_rounding_towards_zero_never_raises_a_norm():
    values, words = np.random.default_rng(0).normal(size=1000) * 1e-9, np.empty(1000, np.int64)
    fixed_point.encode(values, 0.25, words, towards_zero=True)
    assert (np.abs(fixed_point.decode(words, 0.25)) <= np.abs(values)).all()
    assert np.abs(fixed_point.decode(words, 0.25) - values).max() < 4 * fixed_point.STEP


@pytest.mark.parametrize("keys", [0, 1, 40, 700, 3000])
def test_sketches_add_up_to_the_pooled_counts(keys):
    rng = random.Random(keys)
    pool = [rng.getrandbits(64) for _ in range(keys)]
    sites = [Counter({key: rng.randrange(1, 10**6) for key in pool if rng.random() < 0.6}) for _ in range(4)]
    assert sketch.decode(sum(sketch.encode(each, keys) for each in sites)) == sum(sites, Counter())


def test_an_overfull_sketch_gives_no_false_count():
    counts = {random.Random(number).getrandbits(64): 3 for number in range(1100)}
    found = sketch.decode(sketch.encode(counts, 1))
    assert 0 < len(found) < len(counts)
    assert found.items() <= counts.items()


def test_sites_that_drop_out_at_any_step_leave_the_exact_sum_or_nothing():
    fired = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        count = rng.randint(2, 6)
        threshold, vectors = rng.randint(count // 2 + 1, count), random_vectors(count, seed=seed)
        drops = {site: rng.randrange(len(STEPS)) for site in rng.sample(range(count), rng.randint(0, count // 2))}
        exchange = Exchange(vectors, threshold)
        total = exchange.run(drops, order=lambda sites, rng=rng: rng.sample(sites, len(sites)))
        if count - len(drops) >= threshold:
            survivors = [site for site in range(count) if drops.get(site, len(STEPS)) > STEPS.index("inbox")]
            assert exchange.sum.survivors == survivors
            np.testing.assert_array_equal(total, vectors[survivors].sum(axis=0))
            assert sorted(site for site, _ in exchange.sum.faults) == sorted({*range(count)} - {*survivors})
        else:
            assert total is None
            assert f"needs {threshold}" in exchange.sum.failure
            assert len(exchange.replies["reveal"]) < threshold  # So no secret can be put together.
        fired.update((STEPS[step], total is not None) for step in drops.values())
    assert fired.keys() == {*itertools.product(STEPS, (True, False))}


def test_a_large_round_masks_among_neighbours_only():
    vectors, drops = random_vectors(40), {1: 0, 5: 1, 9: 2, 13: 3, 17: 4, 21: 2}
    total = (exchange := Exchange(vectors, 21)).run(drops)
    np.testing.assert_array_equal(total, np.delete(vectors, [1, 5, 9, 21], axis=0).sum(axis=0))
    assert len(exchange.replies["shares"][0].arrays["boxes"]) == 32


def test_survivors_that_fall_into_two_arcs_are_not_connected():
    roster = Roster(b"", {site: RoundKeys(*[bytes([site])] * 5) for site in range(200)}, 101)

    def reached(survivors):
        found, waiting = set(), [min(survivors)]
        while waiting:
            found.add(site := waiting.pop())
            waiting += survivors.intersection(roster.circle(site)) - found - {*waiting}
        return found

    outcomes = Counter()
    for other in range(1, 30):
        survivors = {*range(200)} - {*roster.circle(0), *roster.circle(other)}
        outcomes[connected := roster.are_connected(survivors)] += 1
        assert connected == (reached(survivors) == survivors)
    assert min(outcomes[True], outcomes[False]) > 0


def test_what_the_coordinator_gets_looks_uniform_and_no_mask_is_used_twice():
    zeros, seen = np.zeros((3, 8192), np.int64), []
    for _ in range(2):  # The same task and attempt again, as after a restart.
        exchange = Exchange(zeros, 2)
        assert not exchange.run().any()
        seen += [reply.arrays["masked"] for reply in exchange.replies["masked"].values()]
    for words in [*seen, *(one - other for one, other in itertools.combinations(seen, 2)), sum(seen[:3])]:
        for place in words.view(np.uint8).reshape(-1, 8).T:  # Each byte of the words by itself, the highest too.
            assert ((np.bincount(place, minlength=256) - 32) ** 2 / 32).sum() < 430  # 255 ± 23 by chance


def test_a_site_that_is_called_dropped_keeps_its_own_mask():
    """Its masked vector arrives too late, and the coordinator has put its mask key together."""
    vectors = random_vectors(4)
    np.testing.assert_array_equal((exchange := Exchange(vectors, 3)).run({3: 2}), vectors[:3].sum(axis=0))
    keys = {site: RoundKeys.parse(reply.arrays["keys"]) for site, reply in exchange.replies["keys"].items()}
    secret = shamir.combine(
        {site: each.arrays["shares"][3].tobytes() for site, each in exchange.replies["reveal"].items()}
    )
    key, boxes = (
        masks.X25519PrivateKey.from_private_bytes(secret),
        [exchange.replies["shares"][site] for site in range(3)],
    )
    assert key.public_key().public_bytes_raw() == keys[3].mask
    inbox = np.stack([each.arrays["boxes"][2] for each in boxes])
    late = exchange.sites[3].reply(Message("inbox", {"attempt": 1, "clients": [0, 1, 2, 3]}, {"personal": inbox}))
    pairs = [(masks.agreed_key(key, keys[site].mask, b"mask"), True) for site in range(3)]
    masks.apply_masks(words := late.arrays["masked"], pairs)
    assert not np.isin(words.view(np.int64), vectors[3]).any()
    masks.apply_masks(words, [(exchange.sites[3]._seed, False)])  # Only the seed, which it never gave, was missing.
    np.testing.assert_array_equal(words.view(np.int64), vectors[3])


def only(request, sites, **arrays):
    """The request as it would be if these were all its sites."""
    kept = [request.fields["clients"].index(site) for site in sites]
    arrays = {name: each[kept] for name, each in request.arrays.items() if name != "personal"} | arrays
    return Message(request.kind, {"attempt": 1, "clients": sites}, arrays)


@pytest.mark.parametrize("step", PHASES)
def test_a_site_takes_no_step_below_the_threshold_and_none_after_refusing(step):
    request = (exchange := Exchange(random_vectors(5), 4)).run(until=step).task_for(0)
    with pytest.raises(BadMessage, match="at least 3 others"):
        exchange.sites[0].reply(only(request, [0, 1, 2]))
    with pytest.raises(BadMessage, match="out of turn"):
        exchange.sites[0].reply(request)


def test_a_site_asks_for_a_majority_whatever_the_threshold_and_reveals_only_once():
    request = (exchange := Exchange(random_vectors(6), 2)).run(until="survivors").task
    with pytest.raises(BadMessage, match="at least 3 others"):
        exchange.sites[0].reply(only(request, [0, 1, 2]))
    (exchange := Exchange(random_vectors(3), 2)).run()
    with pytest.raises(BadMessage, match="out of turn"):
        exchange.sites[0].reply(exchange.requests[0])


def test_sites_that_are_told_of_different_survivors_reveal_nothing():
    request = (exchange := Exchange(random_vectors(4), 3)).run(until="survivors").task
    lists = [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2], [0, 1, 3]]
    signed = [
        site.reply(only(request, own)).arrays["signature"][0] for site, own in zip(exchange.sites, lists, strict=True)
    ]
    for site, own in zip(exchange.sites, lists, strict=True):
        with pytest.raises(BadMessage, match="told otherwise"):
            site.reply(Message("unmask", {"attempt": 1, "clients": own}, {"signatures": np.stack(signed)[own]}))


def test_a_site_that_was_made_to_mask_with_fewer_is_not_unmasked():
    poll = (exchange := Exchange(random_vectors(5), 3)).run(until="inbox")
    requests = [only(poll.task, [0, 1, 2], personal=poll.personal[0][:2]), *map(poll.task_for, range(1, 5))]
    signed = [site.reply(each).arrays["signature"][0] for site, each in zip(exchange.sites, requests, strict=True)]
    with pytest.raises(BadMessage, match="told otherwise"):
        exchange.sites[3].reply(
            Message("survivors", {"attempt": 1, "clients": [0, 3, 4]}, {"signatures": np.stack(signed)[[0, 3, 4]]})
        )


def test_keys_are_bound_to_the_sites_own_and_to_the_model():
    with pytest.raises(BadMessage, match="not the one in this site's roster"):
        Exchange(random_vectors(3), 2, impostors=[2]).run()
    other = Message("task", {"attempt": 1}, {"w": np.ones(3, np.float32)})
    exchange = Exchange(random_vectors(3), 2, task_of=lambda site: other if site else TASK)
    keys = np.concatenate([site.advertise().arrays["keys"] for site in exchange.sites])
    with pytest.raises(BadMessage, match="not signed its keys for this task and this model"):
        exchange.sites[0].reply(Message("roster", {"attempt": 1, "clients": [0, 1, 2]}, {"keys": keys}))


def test_changed_shares_are_noticed_and_give_no_wrong_sum():
    request = (exchange := Exchange(random_vectors(3), 2)).run(until="inbox").task_for(0)
    with pytest.raises(BadMessage, match="changed on their way"):
        exchange.sites[0].reply(Message("inbox", request.fields, {"personal": request.arrays["personal"] ^ 1}))
    exchange = Exchange(random_vectors(3), 2)
    honest = exchange.sites[0].reply

    def faulty(request):
        reply = honest(request)
        return (
            Message("reveal", reply.fields, {"shares": reply.arrays["shares"] ^ 1}) if reply.kind == "reveal" else reply
        )

    exchange.sites[0].reply = faulty
    assert exchange.run() is None
    assert "damaged" in exchange.sum.failure
