"""One client's replies to all that a coordinator asks, in a simulation or at a site.

It alone decides what leaves the client, by the study's settings and never by the wording of a request. So under
secure aggregation no request gets an unmasked update, and under a privacy budget none gets an answer unpaid.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from paceline.federated.answers import Answers, as_vector
from paceline.federated.examples import Examples, LocalData, examples_of
from paceline.federated.models import FederatedModel
from paceline.federated.participant import Participant
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.requests import withheld
from paceline.federated.secure.client import Identity, MaskingClient
from paceline.federated.secure.protocol import PHASES, context_of
from paceline.federated.secure.rounds import UnfitUpdate, UpdateLayout
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck, never_stop
from paceline.trainer.job_type import Notify
from paceline.transport.message import BadMessage, Message

REQUESTS = ("task", "question", *PHASES)


class Responder:
    """`data` holds only the held-out rows whose figures are shared. A site that adds noise has its own `ledger`."""

    def __init__(
        self,
        setup: FederatedSetup,
        model: FederatedModel,
        data: LocalData,
        identity: Identity,
        folder: Path,
        notify: Notify,
        ledger: PrivacyLedger | None = None,
    ) -> None:
        self._setup, self._model, self._identity, self._ledger = setup, model, identity, ledger
        examples: Callable[[], Examples] = partial(examples_of, data.train, setup.features, setup.settings)
        # Images take four times their bytes as inputs, and are quick to convert again.
        self.examples = cache(examples) if setup.features.get("columns") else examples
        self.participant = Participant(model, identity.index, self.examples, setup.plan, folder)
        self._answers = Answers(setup, model, data, self.participant.with_local_buffers, notify)
        self._masking: MaskingClient | None = None
        self.index = identity.index

    def reply(self, request: Message, check: StopCheck = never_stop) -> Message:
        if request.kind in PHASES:
            return self._next_phase(request)
        self._masking, is_round = None, request.kind == "task"
        if refusal := (None if is_round else self._answers.refusal(request)) or self._pay(request):
            return refusal
        reply = self.participant.train_round(request, check) if is_round else self._answers.answer(request)
        if reply.kind == "withheld" or not self._setup.settings.secure_aggregation:
            return reply
        try:
            if is_round:
                layout = UpdateLayout(self._setup, request, self._model.buffers, self._model.scored_classes)
                vector = layout.encode(self._identity.index, reply)
            else:
                vector = as_vector(reply, request)
        except UnfitUpdate as fault:
            return withheld(request, str(fault))
        context, attempt = context_of(self._setup.digest, request), request.get("attempt", int)
        self._masking = MaskingClient(self._identity, self._setup.settings.threshold, context, attempt, vector)
        return self._masking.advertise()

    def _pay(self, request: Message) -> Message | None:
        """Record the request's cost in the ledger, or return a refusal."""
        if (ledger := self._ledger) is None:
            return None
        rounds = 1 if request.kind == "task" else ledger.plan.question_rounds[request.get("topic", str)]
        if not ledger.has_room(rounds):
            return withheld(request, "its privacy budget is spent")
        if request.get("attempt", int) == ledger.last_attempt:
            return withheld(request, "it has answered this round already")
        ledger.spend(request.get("attempt", int), rounds)
        return None

    def _next_phase(self, request: Message) -> Message:
        if self._masking is None or self._masking.attempt != request.get("attempt", int):
            return withheld(request, "it has restarted since this round began")
        try:
            return self._masking.reply(request)
        except BadMessage as fault:
            self._masking = None
            return withheld(request, str(fault))
