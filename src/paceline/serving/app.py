"""The ASGI application: POST /predict, GET /health and GET /metrics."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.serving.batching import Answered, Batcher, Overloaded
from paceline.serving.mapped import Overwritten
from paceline.serving.predictor import MAX_ROWS, PredictRequest, TooLarge
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.served import ModelSource, ServedModel

MAX_BODY_BYTES = 16 << 20
MAX_WAITING_REQUESTS, MAX_WAITING_BYTES = 2048, 256 << 20
BODY_SECONDS, ANSWER_SECONDS, WATCHED_AFTER_SECONDS = 30.0, 60.0, 0.05

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Headers = tuple[tuple[bytes, bytes], ...]

METHODS = {"/predict": ("POST",), "/health": ("GET", "HEAD"), "/metrics": ("GET", "HEAD")}
_LATER: Headers = ((b"retry-after", b"1"),)
_CLIENT_GONE = 499  # As in nginx's log. Only the metrics see it.
_LISTED_AT_ONCE = 2048

log = logging.getLogger(__name__)


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Headers = ()
    content_type: bytes = b"application/json"


class _Refused(Exception):
    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        self.response = _error(status, message, headers)


def _error(status: int, message: str, headers: Headers = ()) -> Response:
    return Response(status, json.dumps({"error": message}).encode(), headers)


class App:
    def __init__(self, source: ModelSource, gauges: ServerMetrics, token: str | None) -> None:
        self._source, self._gauges, self._batcher = source, gauges, Batcher(source, gauges)
        self._token = None if token is None else token.encode()
        self._requests, self._bytes = 0, 0  # that are being read, queued or scored
        self._unanswered = set[Answered]()

    def give_up(self) -> None:
        """Refuse the requests that are still queued or being scored."""
        for answered in self._unanswered:
            _refuse(answered, 503, "The server is stopping. Try again.")

    async def __call__(self, scope: Event, receive: Receive, send: Callable[[Event], Awaitable[None]]) -> None:
        began = time.perf_counter()
        try:
            response = await self._respond(scope, receive)
        except _Refused as refusal:
            response = refusal.response
        except Overloaded:
            response = _error(503, "The server has all the work that it can hold. Try again.", _LATER)
        except Overwritten as error:
            log.error("%s", error)  # Only the log has the path.
            response = _error(503, "A file of the model was overwritten. The server's log names it. Try again.", _LATER)
        except InputError as error:
            response = _error(413 if isinstance(error, TooLarge) else 400, str(error))
        except Exception:
            log.exception("A request failed. This is a bug in paceline.")
            response = _error(500, "This is a bug in paceline. The server's log has the traceback.")
        if scope["path"] == "/predict":
            self._gauges.requests.labels(response.status).inc()
            self._gauges.seconds.observe(time.perf_counter() - began)
        headers = (b"content-type", response.content_type), (b"content-length", b"%d" % len(response.body))
        await send({"type": "http.response.start", "status": response.status, "headers": headers + response.headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _respond(self, scope: Event, receive: Receive) -> Response:
        path, headers = scope["path"], dict(scope["headers"])
        if path not in METHODS:
            return _error(404, "There is no such path. There are POST /predict, GET /health and GET /metrics.")
        if scope["method"] not in (methods := METHODS[path]):
            return _error(405, f"{path} takes {methods[0]}.", ((b"allow", ", ".join(methods).encode()),))
        is_admitted = self._admits(headers.get(b"authorization", b""))
        if path == "/health":  # A load balancer has no token, and learns nothing of the model.
            about = self._source.served.about() if is_admitted else {}
            code, status = (503, "stalled") if self._batcher.is_stalled() else (200, "ok")
            return Response(code, json.dumps({"status": status} | about).encode())
        if not is_admitted:
            advice = "This server needs its token. Send the header Authorization: Bearer TOKEN."
            return _error(401, advice, ((b"www-authenticate", b"Bearer"),))
        if path == "/metrics":
            return Response(200, generate_latest(self._gauges.registry), (), CONTENT_TYPE_LATEST.encode())
        return await self._predict(headers, dict(parse_qsl(scope["query_string"].decode("latin-1"))), receive)

    def _admits(self, authorization: bytes) -> bool:
        scheme, _, token = authorization.partition(b" ")
        return self._token is None or (scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token))

    async def _predict(self, headers: dict[bytes, bytes], options: dict[str, str], receive: Receive) -> Response:
        skip_bad = _skips_bad_rows(options)
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            return _error(415, "The body must not be compressed. Leave Content-Encoding out.")
        _check_size(int(headers.get(b"content-length", 0)))
        with self._place_in_queue() as pieces:
            body = await self._body(receive, pieces)
            request = PredictRequest(body, _is_json(headers.get(b"content-type", b""), body), skip_bad, options)
            predictions, served = await self._scored(request, receive)
        self._gauges.rows.inc(len(predictions))
        model: Headers = ((b"x-paceline-model", served.model.encode()),) if served.model else ()
        answer = b'"predictions": %b' % (await _listed(predictions)).encode()
        if request.has_candidates:
            answer += b', "ranking": %b' % (await _listed(_ranking(predictions, request))).encode()
        return Response(200, b"{%b}" % answer, model)

    async def _scored(self, request: PredictRequest, receive: Receive) -> tuple[Array, ServedModel]:
        self._unanswered.add(answered := self._batcher.submit(request))
        # Most requests are answered sooner, and a task and a timeout for each would be a tenth of their cost.
        watching = asyncio.get_running_loop().call_later(WATCHED_AFTER_SECONDS, _watch, answered, receive)
        try:
            return await answered
        finally:
            watching.cancel()
            self._unanswered.remove(answered)
            del answered  # Its exception's traceback holds this frame, and the cycle would keep the request in memory.

    @contextmanager
    def _place_in_queue(self) -> Iterator[list[bytes]]:
        """Yield a list for the body's pieces, which count as waiting until the block ends."""
        pieces: list[bytes] = []
        self._requests += 1
        self._gauges.waiting.set(self._requests)
        try:
            self._check_room()
            yield pieces
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - sum(map(len, pieces))
            self._gauges.waiting.set(self._requests)

    def _check_room(self) -> None:
        # Bodies that are still arriving count only by their bytes, or slow senders could take every place.
        if len(self._unanswered) >= MAX_WAITING_REQUESTS or self._bytes > MAX_WAITING_BYTES:
            raise _Refused(503, "The server has all the requests that it can hold. Try again.", _LATER)

    async def _body(self, receive: Receive, pieces: list[bytes]) -> bytes:
        size, event = 0, Event(more_body=True)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while event.get("more_body"):
                    if (event := await receive())["type"] == "http.disconnect":
                        raise _Refused(400, "The body was cut off.")
                    pieces.append(piece := event.get("body", b""))
                    size, self._bytes = size + len(piece), self._bytes + len(piece)
                    _check_size(size)
                    self._check_room()
        except TimeoutError:
            closing = ((b"connection", b"close"),)
            raise _Refused(408, f"The body did not arrive within {BODY_SECONDS:g} seconds.", closing) from None
        if not size:
            raise InputError("The body is empty. Send raw rows, or JSON records.")
        pieces[:] = [b"".join(pieces)]
        return pieces[0]


def _watch(answered: Answered, receive: Receive) -> None:
    task = asyncio.create_task(_refuse_once_gone_or_late(answered, receive))
    answered.add_done_callback(lambda _: task.cancel())


async def _refuse_once_gone_or_late(answered: Answered, receive: Receive) -> None:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            while (await receive())["type"] != "http.disconnect":
                pass
        _refuse(answered, _CLIENT_GONE, "The client has gone.")
    except TimeoutError:
        _refuse(answered, 503, f"There was no answer in {ANSWER_SECONDS:g} seconds. Try again.")


def _refuse(answered: Answered, status: int, message: str) -> None:
    if not answered.done():
        answered.set_exception(_Refused(status, message, _LATER))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"A request may have at most {MAX_BODY_BYTES >> 20} MiB. Send the rows in several.")


def _ranking(predictions: Array, request: PredictRequest) -> Array:
    """Return the places of the best candidates, the best first."""
    if labels := predictions.dtype.names:
        if (label := request.options.get("by", labels[0])) not in labels:
            raise InputError(f"by is {label!r:.60}, but the labels are {', '.join(labels)}.")
        predictions = predictions[label]
    if predictions.dtype.kind != "f":
        raise InputError(
            "Candidates are ranked by a chance or a number, and this prediction is neither. Send the rows as a list"
            + ", or name another label with by=LABEL." * bool(labels)
            + "." * (not labels)
        )
    scored = len(predictions) - int(np.isnan(predictions).sum())
    return np.argsort(-predictions, kind="stable")[: min(scored, request.top(MAX_ROWS))]


def _skips_bad_rows(options: dict[str, str]) -> bool:
    given = options.get("bad_rows", "error")
    if given not in ("error", "skip"):
        raise InputError(f"bad_rows is {given!r:.60}, but must be error or skip.")
    return given == "skip"


def _is_json(content_type: bytes, body: bytes) -> bool:
    """curl calls any body a form unless it is told otherwise, so then the body decides."""
    kind = content_type.lower()
    return b"json" in kind or (not kind.startswith(b"text/") and body[:64].lstrip().startswith((b"{", b"[")))


async def _listed(predictions: Array) -> str:
    parts = []
    for first in range(0, len(predictions), _LISTED_AT_ONCE):
        if first:
            await asyncio.sleep(0)  # Other requests go on meanwhile.
        parts.append(_items(predictions[first : first + _LISTED_AT_ONCE]))
    return f"[{','.join(parts)}]"


def _items(predictions: Array) -> str:
    if labels := predictions.dtype.names:
        keys, columns = [*map(json.dumps, labels)], [_each_item(predictions[label]) for label in labels]
        return ",".join("{" + ",".join(map("{}:{}".format, keys, row)) + "}" for row in zip(*columns, strict=True))
    if predictions.dtype.kind != "f":
        return json.dumps(predictions.tolist())[1:-1]
    return (("%.9g," * len(predictions)) % tuple(predictions.tolist()))[:-1].replace("nan", "null")


def _each_item(column: Array) -> list[str]:
    return _items(column).split(",") if column.dtype.kind == "f" else [*map(json.dumps, column.tolist())]
