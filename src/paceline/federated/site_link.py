"""A site's one connection to the coordinator. Every message that leaves the site passes through `request`."""

import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.errors import InputError, PacelineError
from paceline.federated.keyring import SiteKey
from paceline.federated.sent_log import SentLog
from paceline.federated.site_server import HOLD_SECONDS
from paceline.federated.stopping import StopCheck, stop_at_once
from paceline.trainer.job_type import Notify
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Network, PeerTimeout

_NOTICE_SECONDS = 10.0


class SiteLink:
    """`study` is the digest of the setup that the site holds. By it the coordinator knows when to send a newer one."""

    def __init__(
        self, address: str, key: SiteKey, network: Network, patience_s: float, log: SentLog, notify: Notify
    ) -> None:
        self._address, self._key, self._network, self._patience_s = address, key, network, patience_s
        self.log, self._notify, self.study = log, notify, ""
        self._link: Link | None = None

    def request(self, request: Message) -> Message:
        """Send the request until it gets a reply, through any restart or broken connection."""
        with stop_at_once("The same command goes on.") as check:
            reply = self._request_with_retries(request, check)
        self.log.note_request(reply)
        return reply

    def _request_with_retries(self, request: Message, check: StopCheck) -> Message:
        noticed_at, deadline = time.monotonic(), time.monotonic() + self._patience_s
        connected = self._link is not None
        while True:
            check()
            self._link = link = self._link or Link(self._network, self._address, "the coordinator", watched=True)
            fields = {**request.fields, "site": self._key.name, "proof": self._key.proof, "study": self.study}
            self.log.record(message := Message(request.kind, fields, request.arrays))
            link.send(message)
            while (
                not (ready := zmq.select([link.socket, link.events], [], [], HOLD_SECONDS)[0])
                or link.socket not in ready
            ):
                check()
                if ready and not (
                    connected := recv_monitor_message(link.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
                ):
                    break
                # Time counts only while disconnected, so a slow link never causes a timeout.
                deadline = time.monotonic() + self._patience_s if connected else deadline
                noticed_at = self._check_patience(deadline, noticed_at) if not connected else noticed_at
            else:
                try:
                    reply = link.receive(0)
                except PacelineError as refusal:
                    raise InputError(f"{self._key.name}: {refusal}") from None
                if reply.kind != "wait":
                    return reply
                connected, request = True, Message("next")
                continue
            link.events.close()
            link.close()
            self._link, noticed_at = None, self._check_patience(deadline, noticed_at)
            time.sleep(0.2)

    def _check_patience(self, deadline: float, noticed_at: float) -> float:
        if time.monotonic() > deadline:
            raise PeerTimeout(
                f"No answer from the coordinator at {self._address} for {self._patience_s:g} seconds. Check that it is "
                "running, that the port is open, and that this key is from it; or allow more with --patience SECONDS."
            )
        if time.monotonic() - noticed_at < _NOTICE_SECONDS:
            return noticed_at
        self._notify(f"Waiting for the coordinator at {self._address}.")
        return time.monotonic()
