import json
import os
import random
import socket
from contextlib import suppress

import numpy as np
import pytest
import zmq
from support import assert_same_bits
from zmq.utils.monitor import recv_monitor_message

from paceline.errors import InputError, PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.transport import shared_memory
from paceline.transport.addresses import Address
from paceline.transport.message import MAGIC, MAX_FRAME_BYTES, BadMessage, Message, decode, encode
from paceline.transport.sockets import Link, Listener, Network, PeerTimeout

ARRAYS = {
    "ids": np.array([0, 2**53 + 1, 2**64 - 1], np.uint64),
    "strided": np.arange(3000, dtype=np.float32).reshape(10, 300)[:, ::2],
    "empty": np.zeros((0, 4), np.int64),
}


@pytest.fixture
def arenas():
    if (descriptor := shared_memory.create(2)) is None:
        pytest.skip("this system has no anonymous files")
    yield shared_memory.SharedArena(descriptor, 0), shared_memory.SharedArena(descriptor, 1)
    os.close(descriptor)


def test_a_message_survives_the_round_trip():
    found = decode(list(map(bytes, encode(Message("push", {"step": 3}, ARRAYS), b"token"))), b"token")
    assert (found.kind, found.get("step", int)) == ("push", 3)
    assert_same_bits(dict(found.arrays), ARRAYS)


def test_a_slab_is_reused_only_once_its_reader_lets_go(arenas):
    def send(value):
        frames = encode(Message("m", arrays={"a": np.full(999, value, np.float32)}), b"", arenas[0])
        assert len(frames) == 1
        return frames[0], decode(frames, b"", arenas[1]).arrays["a"][5:].reshape(2, -1)

    first_head, held = send(1)
    assert send(2)[0] != first_head
    assert (held == 1).all()
    del held
    assert send(3)[0] == first_head


def test_arrays_go_in_frames_when_the_arena_is_full(arenas):
    assert_same_bits(dict(decode(encode(Message("m", {}, ARRAYS), b"", arenas[0]), b"", arenas[1]).arrays), ARRAYS)
    while arenas[0].claim(100 << 20) or arenas[0].claim(1 << 20) or arenas[0].claim(1000):
        pass
    frames = encode(Message("m", {}, ARRAYS), b"", arenas[0])
    assert len(frames) == 4
    assert_same_bits(dict(decode(frames, b"", arenas[1]).arrays), ARRAYS)


@pytest.mark.parametrize(
    "header",
    [
        ["m", {}, [["a", "|O", [1]]], None],
        ["m", {}, [["a", "<f4", [2**60]]], None],
        ["m", {}, [["a", "<f4", [-1]]], None],
        ["m", {}, [["a", "<f4", [2]]], 0],
        ["m", {}, [], None],
        ["m", [], [["a", "<f4", [2]]], None],
        7,
    ],
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(BadMessage):
        decode([MAGIC + json.dumps(header).encode(), bytes(8)], b"")


def test_mangled_messages_raise_nothing_but_bad_message():
    rng, clean = random.Random(0), list(map(bytes, encode(Message("push", {"step": 3}, ARRAYS), b"token")))
    accepted = 0
    for _ in range(3000):
        head, at = bytearray(clean[0]), rng.randrange(len(clean[0]))
        head[at : at + rng.randrange(3)] = rng.choice([b"", b"[", b"]", b'"', b"9", b"-", b",", b"\xff", b"1e9", b"{}"])
        with suppress(BadMessage):
            decode([bytes(head), *clean[1:]], b"token")
            accepted += 1
    assert 0 < accepted < 1500


def test_arrays_are_checked_for_type_and_shape():
    message = Message("m", {"step": True}, ARRAYS)
    for wrong in [("ids", np.float32, 3), ("ids", np.uint64, 4), ("ids", np.uint64, None, 1), ("none", np.uint64, 3)]:
        with pytest.raises(BadMessage):
            message.array(*wrong)
    with pytest.raises(BadMessage):
        message.get("step", int)


def test_a_listener_ignores_another_job_and_garbage(caplog):
    with PrivateFolder.create() as private, Network("ours", 60) as ours, Network("them", 60) as theirs:
        assert private.path.stat().st_mode & 0o077 == 0
        listener = Listener(ours, private.address("server", 0))
        stranger = Link(theirs, listener.address, "server 0")
        stranger.send(Message("stranger"))
        stranger.socket.send(b"garbage")
        theirs.token = b"ours"
        stranger.send(Message("member"))
        assert listener.receive(60)[1].kind == "member"
        assert caplog.text.count("Dropped") == 2
        with pytest.raises(PeerTimeout, match="No answer from server 0"):
            stranger.receive(0.01)


def test_a_peer_without_the_token_gets_no_further_than_the_handshake():
    with Network("ours", 60) as ours, Network("them", 60) as theirs:
        listener = Listener(ours, "tcp://127.0.0.1:*")
        for password in (b"wrong", None):
            stranger = theirs.context.socket(zmq.DEALER)
            if password:
                stranger.plain_username, stranger.plain_password = b"paceline", password
            events = stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            stranger.connect(listener.address)
            assert events.poll(60_000)
            assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
        with socket.create_connection(("127.0.0.1", Address.parse(listener.address).port), 60) as raw:
            greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"PLAIN".ljust(52, b"\0")
            raw.sendall(greeting + b"\x06" + (400 << 20).to_bytes(8))  # A first command that announces 400 MB.
            with pytest.raises(ConnectionError):
                raw.sendall(bytes(40 << 20))
        (link := Link(ours, listener.address, "server 0")).send(Message("member"))
        assert listener.receive(60) == (link.identity, Message("member"))


@pytest.mark.parametrize(
    ("size", "secret"),
    [(2 * MAX_FRAME_BYTES + 8, "ab" * 32), pytest.param((1 << 32) + 8, None, marks=pytest.mark.slow)],
)
def test_an_array_of_any_size_arrives_whole(size, secret):
    arrays = ARRAYS | {"large": np.arange(size // 8).reshape(1, -1), "full": np.ones(MAX_FRAME_BYTES, bool)}
    with Network("token", 60, secret=secret) as network:
        listener = Listener(network, "tcp://127.0.0.1:*")
        (link := Link(network, listener.address, "server 0")).send(Message("push", {}, arrays))
        found = listener.receive(300)[1].arrays
        link.close()
    assert found.keys() == arrays.keys()
    assert all(np.array_equal(found[name], arrays[name]) for name in arrays)


def test_a_header_that_would_be_dropped_is_refused_by_its_sender():
    with pytest.raises(PacelineError, match="the limit is 16,777,216"):
        encode(Message("setup", {"files": "x" * MAX_FRAME_BYTES}), b"token")


def test_a_port_past_the_last_is_refused():
    assert [Address("h", port).shifted(2100).port for port in (0, 63435)] == [0, 65535]
    with pytest.raises(InputError, match="the port 2100 after 63436"):
        Address("h", 63436).shifted(2100)


def test_running_out_of_sockets_is_explained():
    with PrivateFolder.create() as private, Network("ours", 60) as network:
        network.context.set(zmq.MAX_SOCKETS, 1)
        listener = Listener(network, private.address("server", 0))
        with pytest.raises(PacelineError, match="ulimit -n"):
            Link(network, listener.address, "server 0")


def test_a_private_socket_admits_plain_links_and_the_network_still_does_not():
    with Network("token", 60, secret="ab" * 32) as network, PrivateFolder.create() as private:
        listener = Listener(network, "tcp://127.0.0.1:*")
        listener.also_listen_privately(shortcut := private.address("server", 0))
        plain = Link(network, listener.address, "the server", watched=True, encrypted=False)
        plain.offer(Message("plain"))
        assert plain.events.poll(60_000)
        assert recv_monitor_message(plain.events)["event"] == zmq.EVENT_DISCONNECTED
        for kind, address, encrypted in (("beside", shortcut, False), ("afar", listener.address, True)):
            (link := Link(network, address, "the server", encrypted=encrypted)).send(Message(kind))
            assert listener.receive(60) == (link.identity, Message(kind))
