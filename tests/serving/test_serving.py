"""`paceline serve`: its application in this process, and the real command on loopback."""

import asyncio
import csv
import http.client
import io
import json
import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from graphs import awkward
from prometheus_client.parser import text_string_to_metric_families
from support import COMMAND, DEADLINE_S, train, wait_until, write

import paceline
from paceline import InputError
from paceline.cli import serve as serve_command
from paceline.federated.synthetic import write_sites
from paceline.models.layers import native
from paceline.serving import app, batching, exporting, exports, predictor, scratch
from paceline.serving.mapped import MappedFile
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.watching import Watcher

TOKEN = "0123456789abcdef"


class Service:
    """Calls the application as uvicorn would."""

    def __init__(self, path, token=None):
        self.gauges = ServerMetrics()
        self.watcher = Watcher(path, None, (), self.gauges)
        self.app = app.App(self.watcher, self.gauges, token)

    async def ask(self, body=b"", target="/predict", method="POST", receive=None, gone=None, **headers):
        if not isinstance(body, bytes | str):
            body, headers = json.dumps(body), {"content_type": "application/json"} | headers
        body, sent, (path, _, query) = body.encode() if isinstance(body, str) else body, [], target.partition("?")
        pieces = [{"type": "http.request", "body": body[:9], "more_body": True}, {"type": "", "body": body[9:]}]

        async def pop():
            if pieces:
                return pieces.pop(0)
            await (gone or asyncio.Event()).wait()
            return {"type": "http.disconnect"}

        async def send(event):
            sent.append(event)

        named = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        await self.app(
            {"path": path, "method": method, "query_string": query.encode(), "headers": named}, receive or pop, send
        )
        return sent[0]["status"], sent[1]["body"].decode() if path == "/metrics" else json.loads(sent[1]["body"])

    def __call__(self, *arguments, **options):
        return asyncio.run(self.ask(*arguments, **options))

    def together(self, *bodies):
        async def ask_all():
            return await asyncio.gather(*map(self.ask, bodies))

        return asyncio.run(ask_all())

    def figure(self, name, **labels):
        return self.gauges.registry.get_sample_value(f"paceline_{name}", labels)


class Turnstile:
    """Makes each turn of a large request one piece, and holds the first until `opened` is set."""

    def __init__(self, service, monkeypatch):
        self.sizes, self.opened, answerer = [], threading.Event(), service.watcher.served.answerer
        real = answerer.pieces

        def pieces(request):
            for piece in real(request):
                self.sizes.append(request.rows)
                assert self.opened.wait(DEADLINE_S)
                yield piece

        monkeypatch.setattr(answerer, "pieces", pieces)
        monkeypatch.setattr(batching, "TURN_SECONDS", 0)
        monkeypatch.setattr(predictor, "PIECE_WORK", 0.002)

    async def reached(self):
        await asyncio.to_thread(wait_until, lambda: self.sizes, "a large request is being scored")


def scores(answer):
    assert answer[0] == 200, answer
    return np.array(answer[1]["predictions"], np.float32)


def export(run, out, since=None, checkpoint=None):
    exporting.export(exports.read(run, checkpoint), out, since)
    return out


@pytest.fixture(scope="module")
def clicks(trained, unseen_rows, tmp_path_factory):
    """An export, some rows, and what the run gives for them."""
    folder = export(trained, tmp_path_factory.mktemp("served") / "export")
    return folder, unseen_rows.read_text().splitlines(), paceline.load(trained).predict(unseen_rows)


def test_served_scores_are_those_of_the_run_with_or_without_labels(clicks):
    folder, lines, expected = clicks
    service, unlabelled = Service(folder), [line[2:] for line in lines]
    for body in ("\n".join(lines), "\r\n".join(unlabelled) + "\r\n", {"rows": unlabelled}):
        np.testing.assert_array_equal(scores(service(body)), expected)
    assert service([]) == (200, {"predictions": []})


@pytest.mark.parametrize("job", ["ctr", "linear", "federated"])
def test_a_table_is_served_from_csv_and_from_records_in_any_order(job, tmp_path, monkeypatch):
    (site,) = write_sites(tmp_path, 200, 0, 1)
    short = {"rounds": 1} if job == "federated" else {"negative_rate": 0.5} | ({"hidden": 8} if job == "ctr" else {})
    paceline.train(job, site, out=tmp_path / "run", quiet=True, threads=1, **short)
    service, expected = Service(export(tmp_path / "run", tmp_path / "e")), paceline.load(tmp_path / "run").predict(site)
    records = [dict(reversed(each.items())) for each in csv.DictReader(io.StringIO(site.read_text()))]
    number = next(name for name, value in records[0].items() if "." in value)
    typed = [each | {number: float(each[number]) if each[number] else None} for each in records]
    answers = service.together(
        site.read_text(), {"records": records}, typed, typed[7], [typed[0], typed[1] | {number: "x"}]
    )
    for answer, wanted in zip(answers, [expected] * 3 + [expected[7:8]], strict=False):
        np.testing.assert_allclose(scores(answer), wanted, rtol=0, atol=1e-6)
    assert answers[4][0] == 400
    assert "row 2" in answers[4][1]["error"]

    # In pieces, as a large request is, the scores and the rows' numbers are the same.
    monkeypatch.setattr(batching, "SMALL_WORK", 0)
    monkeypatch.setattr(predictor, "PIECE_WORK", service.watcher.served.answerer.cost.text_row * 100)
    monkeypatch.setattr(native, "pack_transposed", None)  # The weights were packed when the model was loaded.
    for body, whole in zip((site.read_text(), typed), answers[::2], strict=False):
        np.testing.assert_array_equal(scores(service(body)), scores(whole))
    records[149][number] = "x"
    text = "\n".join([",".join(records[0]), *(",".join(each.values()) for each in records)])
    for body in (text, records, [*typed[:149], 5]):
        assert re.match(r"row 150\b", service(body)[1]["error"])
    if job == "federated":
        assert service([typed[0] | {f"other{number}": 1} for number in range(2000)])[0] == 413


def test_concurrent_requests_are_one_batch_in_which_a_bad_row_fails_only_its_own(clicks):
    folder, lines, expected = clicks
    service, bad = Service(folder), f"{lines[0]}\n{lines[1]}\n1\tnot a row"
    *answers, refused, broken = service.together(*lines[:20], "\n".join(lines[20:]), bad, "{")
    np.testing.assert_array_equal(np.concatenate(list(map(scores, answers))), expected)
    assert (refused[0], broken[0]) == (400, 400)
    assert refused[1]["error"].startswith("row 3")
    assert "--bad-rows" not in refused[1]["error"]
    assert (service.figure("batch_requests_count"), service.figure("batch_requests_sum")) == (1, 23)
    np.testing.assert_array_equal(scores(service(bad, "/predict?bad_rows=skip")), [*expected[:2], np.nan])
    families = text_string_to_metric_families(service(target="/metrics", method="GET")[1])
    found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (found["paceline_requests_total", "200"], found["paceline_requests_total", "400"]) == (22, 2)
    assert found["paceline_rows_total",] == len(lines) + 3


def test_a_row_that_overflows_is_named_and_fails_no_other_request(tmp_path, monkeypatch):
    train(write(tmp_path / "rows", ["1 1:1", "0 2:1"]), tmp_path / "run", base={"job": "linear", "epochs": 1})
    (stored := exports.read(tmp_path / "run")).tables["weights"].pieces[0].values[:] = 1e38
    exporting.export(stored, tmp_path / "export")
    good, refused = Service(tmp_path / "export").together("1:1", "1:1\n2:1\n1:10\n1:1")
    assert scores(good)[0] > 0.5
    assert (refused[0], refused[1]["error"][:32]) == (400, "row 3: its values are too large ")
    monkeypatch.setattr(batching, "SMALL_WORK", 0)
    monkeypatch.setattr(predictor, "PIECE_WORK", 1e-9)
    assert Service(tmp_path / "export")("1:1\n2:1\n1:10\n1:1") == refused


def test_a_request_is_refused_for_its_work_and_told_how_many_rows_would_do(rows, tmp_path, monkeypatch):
    train(rows, tmp_path / "run", model="dcn", hidden=(1500, 1500), steps=0)
    service = Service(tmp_path / "run")
    status, answer = service([{}] * 100_000)
    assert (status, "With this model" in answer["error"]) == (413, True)
    monkeypatch.setattr(predictor, "MAX_WORK", 0.01)
    monkeypatch.setattr(native, "pack_transposed", None)
    most = int(re.search(r"at most (\d+) ", service([{}] * 1000)[1]["error"])[1])
    assert [service([{}] * count)[0] for count in (most, most + 1)] == [200, 413]


def test_small_requests_and_health_are_answered_while_a_large_one_is_scored(clicks, monkeypatch):
    turnstile = Turnstile(service := Service(clicks[0]), monkeypatch)

    async def scenario():
        large = asyncio.create_task(service.ask([{}] * 2000))
        await turnstile.reached()
        assert scores(await service.ask(clicks[1][0]))[0] == clicks[2][0]
        assert (await service.ask(target="/health", method="GET"))[0] == 200
        monkeypatch.setattr(batching, "STALLED_SECONDS", -1)
        status, health = await service.ask(target="/health", method="GET")
        assert (status, health["status"]) == (503, "stalled")
        middling = asyncio.create_task(service.ask([{}] * 200))
        await asyncio.sleep(0)
        turnstile.opened.set()
        assert (len(scores(await middling)), len(scores(await large))) == (200, 2000)
        assert (await service.ask(target="/health", method="GET"))[0] == 200

    asyncio.run(scenario())
    assert turnstile.sizes[-1] == 2000  # The later, shorter request did not wait for its end,
    assert 2000 in turnstile.sizes[turnstile.sizes.index(200) :][:2]  # and did not starve it.


@pytest.mark.parametrize(("ending", "status"), [("gone", 499), ("late", 503), ("stopping", 503), ("overloaded", 503)])
def test_no_more_work_is_done_for_a_request_that_has_ended(clicks, monkeypatch, ending, status):
    turnstile = Turnstile(service := Service(clicks[0]), monkeypatch)

    async def scenario():
        timeouts, gone = [], asyncio.Event()
        monkeypatch.setattr(asyncio, "timeout", lambda _: timeouts.append(asyncio.Timeout(None)) or timeouts[-1])
        large = asyncio.create_task(service.ask([{}] * 2000, gone=gone))
        await turnstile.reached()
        if ending == "gone":
            gone.set()
        elif ending == "late":
            await asyncio.to_thread(wait_until, lambda: len(timeouts) == 2, "the body and the answer had deadlines")
            timeouts[1].reschedule(0)
        elif ending == "stopping":
            service.app.give_up()
        else:
            monkeypatch.setattr(batching, "MAX_WAITING_WORK", 0.02)
            turnstile.opened.set()
        assert (await large)[0] == status
        turnstile.opened.set()
        assert len(scores(await service.ask([{}] * 300))) == 300

    asyncio.run(scenario())
    assert turnstile.sizes.count(2000) == 1
    assert service.figure("waiting_requests") == 0


def test_what_cannot_be_answered_gets_its_status_and_its_reason(clicks, monkeypatch):
    service, line = Service(clicks[0]), clicks[1][0]
    monkeypatch.setattr(predictor, "MAX_ROWS", 5)

    async def unread():
        raise AssertionError("The body was read.")

    for (status, answer), expected, reason in (
        (service(content_length=str(app.MAX_BODY_BYTES + 1), receive=unread), 413, "16 MiB"),
        (service(b" " * (app.MAX_BODY_BYTES + 1)), 413, "16 MiB"),
        (service(f"{line}\n" * 7), 413, "at most 5 rows"),
        (service("[" * (predictor.MAX_LISTS + 1)), 413, "lists"),
        (service(dict.fromkeys(range(predictor.MAX_KEYS + 1))), 413, "keys"),
        (service(""), 400, "empty"),
        (service("[" * 100_000), 400, "not valid JSON"),
        (service(3), 400, "must be a record"),
        (service([line, ""]), 400, "row 2"),
        (service(line, "/predict?bad_rows=yes"), 400, "error or skip"),
        (service(line, content_encoding="gzip"), 415, "compressed"),
        (service(method="GET"), 405, "POST"),
        (service(target="/"), 404, "/predict"),
    ):
        assert (status, reason in answer["error"]) == (expected, True), answer
    monkeypatch.setattr(app, "BODY_SECONDS", 0)
    assert service(receive=asyncio.Event().wait)[0] == 408
    monkeypatch.setattr(app, "ANSWER_SECONDS", 0)
    monkeypatch.setattr(service.watcher.served.answerer, "answer", lambda _: released.wait(DEADLINE_S))
    released = threading.Event()
    assert service(line)[0] == 503
    released.set()


@pytest.mark.parametrize("limit", ["MAX_WAITING_REQUESTS", "MAX_WAITING_BYTES"])
def test_a_full_queue_turns_requests_away_and_then_has_room_again(clicks, monkeypatch, limit):
    service, line = Service(clicks[0]), clicks[1][0]
    monkeypatch.setattr(app, limit, 3 if limit == "MAX_WAITING_REQUESTS" else 3 * len(line))
    for _ in range(2):
        assert [status for status, _ in service.together(*[line] * 5)] == [200, 200, 200, 503, 503]


def test_clients_that_send_their_bodies_slowly_take_no_places_in_the_queue(clicks, monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING_REQUESTS", 1)
    service = Service(clicks[0])

    async def scenario():
        slow = [asyncio.create_task(service.ask(receive=asyncio.Event().wait)) for _ in range(3)]
        await asyncio.sleep(0)
        assert service.figure("waiting_requests") == len(slow)
        return await service.ask(clicks[1][0])

    assert asyncio.run(scenario())[0] == 200


def test_a_token_guards_all_but_the_bare_health(clicks):
    service, line = Service(clicks[0], TOKEN), clicks[1][0]
    for wrong in ({}, {"authorization": f"Bearer {TOKEN[:-1]}"}, {"authorization": "Bearer é"}):
        assert service(line, **wrong)[0] == service(target="/metrics", method="GET", **wrong)[0] == 401
        assert service(target="/health", method="GET", **wrong) == (200, {"status": "ok"})
    assert service(line, authorization=f"Bearer {TOKEN}")[0] == 200


def test_a_damaged_export_leaves_the_old_model_until_it_is_whole(trained, clicks, tmp_path):
    line, later = clicks[1][0], clicks[2][0]
    (live := tmp_path / "live").symlink_to(export(trained, tmp_path / "early", checkpoint="step:5"))
    service = Service(live)
    earlier = scores(service(line))[0]
    part = next(shutil.copytree(clicks[0], tmp_path / "late").glob("weights-00001*"))
    part.write_bytes((content := part.read_bytes())[:100])
    live.unlink(), live.symlink_to("late")
    service.watcher.look(0), service.watcher.look(1)
    assert scores(service(line))[0] == earlier != later
    assert service.figure("swaps_total", outcome="failed") == 1
    part.write_bytes(content)
    service.watcher.look(2)
    assert scores(service(line))[0] == later
    export(trained, live, checkpoint="step:5")
    service.watcher.look(3)
    assert scores(service(line))[0] == earlier
    assert service.figure("swaps_total", outcome="done") == 2


@pytest.mark.parametrize("damaged", ["3/weights-00001*", "3/export.json", "2/weights-00001*"])
def test_a_server_starts_from_the_newest_whole_export_and_moves_on_when_it_can(trained, tmp_path, caplog, damaged):
    for name, step, since in (("0", 5, None), ("1", 10, None), ("2", 15, "1"), ("3", 20, "2")):
        export(trained, tmp_path / name, since and tmp_path / since, f"step:{step}")
    content = (file := next(tmp_path.glob(damaged))).read_bytes()
    file.write_bytes(content[:100])
    service = Service(tmp_path)
    assert service.watcher.served.step == (15 if damaged[0] == "3" else 10)
    assert str(file) in caplog.text
    assert service.figure("swaps_total", outcome="failed") == 1
    file.write_bytes(content)
    service.watcher.look(0)
    assert service.watcher.served.step == 20


def test_a_damaged_export_hides_no_newer_model_and_brings_back_no_older_one(trained, tmp_path):
    export(trained, tmp_path / "0", checkpoint="step:5")
    service = Service(tmp_path)
    export(trained, tmp_path / "1", checkpoint="step:10")
    next(export(trained, tmp_path / "2").glob("weights-00001*")).unlink()
    service.watcher.look(0)
    assert service.watcher.served.step == 10
    (tmp_path / "1/export.json").write_text("{")
    service.watcher.look(1)
    assert service.watcher.served.step == 10
    shutil.rmtree(tmp_path / "0")
    with pytest.raises(InputError, match="The export is damaged"):
        Service(tmp_path)


@pytest.mark.parametrize("can_lease", [True, False])
def test_a_served_model_outlives_its_files_being_overwritten(clicks, tmp_path, monkeypatch, can_lease):
    if not can_lease:
        monkeypatch.setattr(MappedFile, "lease", lambda _: False)
    monkeypatch.setattr(scratch, "is_in_memory", lambda _: False)
    service, body = Service(live := shutil.copytree(clicks[0], tmp_path / "live")), "\n".join(clicks[1])
    part = next(live.glob("weights-00001*"))
    with ThreadPoolExecutor(1) as pool:
        for content in (b"", bytes(part.stat().st_size)):
            written, is_done = pool.submit(part.write_bytes, content), False
            while not is_done:
                is_done = written.done()
                np.testing.assert_array_equal(scores(service(body)), clicks[2])
            assert written.result() == part.stat().st_size
    shutil.rmtree(live)
    service.watcher.look(0)
    np.testing.assert_array_equal(scores(service(body)), clicks[2])


def test_a_file_that_cannot_be_protected_fails_requests_while_it_is_wrong(clicks, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(MappedFile, "lease", lambda _: False)
    monkeypatch.setattr(scratch, "is_in_memory", lambda _: True)
    service, line = Service(live := shutil.copytree(clicks[0], tmp_path / "live")), clicks[1][0]
    assert "Set TMPDIR" in caplog.text
    content = (part := next(live.glob("weights-00001*"))).read_bytes()
    part.write_bytes(b"")
    assert [status for status, _ in service.together(line, line)] == [503, 503]
    assert f"{part} was overwritten" in caplog.text
    part.write_bytes(content)
    assert scores(service(line))[0] == clicks[2][0]


def test_a_swap_lets_go_of_the_old_models_files(trained, tmp_path):
    service = Service(live := export(trained, tmp_path / "live", checkpoint="step:5"))
    old = next(live.glob("weights-00001*"))
    export(trained, live)
    service.watcher.look(0), service.watcher.look(1)
    assert service.figure("swaps_total", outcome="done") == 1
    assert str(old) not in Path("/proc/self/maps").read_text()


def test_a_swap_to_another_kind_of_model_is_pointed_out(trained, unseen_rows, tmp_path, caplog):
    service = Service(live := export(trained, tmp_path / "live"))
    paceline.train("linear", unseen_rows, out=tmp_path / "linear", steps=1, quiet=True)
    export(tmp_path / "linear", live)
    service.watcher.look(0), service.watcher.look(1)
    assert "it is a linear model, and the one before was a ctr model" in caplog.text


def test_serve_refuses_to_start_with_the_reason(clicks, tmp_path, monkeypatch):
    def refusal(*arguments, **environment):
        with pytest.raises(InputError) as refused:
            CliRunner(env={"PACELINE_TOKEN": None} | environment).invoke(
                serve_command.serve, ["--port", "0", *map(str, arguments)], catch_exceptions=False
            )
        return str(refused.value)

    awkward(tmp_path / "graph")
    paceline.train("graph", tmp_path / "graph", out=tmp_path / "run", steps=0, quiet=True, threads=1)
    exporting.export(exports.read(tmp_path / "run"), tmp_path / "export")
    assert "Name that with --graph DATA" in refusal(tmp_path / "export")
    assert "absent does not exist" in refusal(tmp_path / "export", "--graph", tmp_path / "absent")
    assert "needs a token" in refusal(tmp_path / "absent", "--host", "0.0.0.0")
    assert "16 to 1,024" in refusal(tmp_path / "absent", PACELINE_TOKEN="short")
    monkeypatch.setattr(serve_command, "find_spec", lambda name: None)
    assert "pip install -e '.[serve]'" in refusal(clicks[0])


def test_the_command_swaps_to_a_delta_under_load_with_no_failed_request(trained, clicks, unseen_rows, tmp_path):
    first, lines = export(trained, tmp_path / "0", checkpoint="step:5"), clicks[1]
    expected, seen, done = (
        {exports.newest(first).model: paceline.load(first).predict(unseen_rows)},
        [],
        threading.Event(),
    )

    def client(number):
        with closing(http.client.HTTPConnection(address.removeprefix("http://"), timeout=DEADLINE_S)) as connection:
            while not done.is_set():
                connection.request("POST", "/predict", lines[number], {"Authorization": f"Bearer {TOKEN}"})
                response = connection.getresponse()
                answer = response.status, json.load(response)
                seen.append((response.headers["x-paceline-model"], number, scores(answer)[0]))

    arguments, environment = (
        [*COMMAND, "serve", tmp_path, "--port", "0", "--json"],
        os.environ | {"PACELINE_TOKEN": TOKEN},
    )
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as server, ThreadPoolExecutor(3) as pool:
        try:
            address = json.loads(server.stdout.readline())["address"]
            assert address.startswith("http://127.0.0.1:")
            clients = [pool.submit(client, number) for number in range(3)]
            wait_until(lambda: seen or any(each.done() for each in clients), "it answers")
            expected[later := exports.newest(export(trained, tmp_path / "1", first)).model] = clicks[2]
            wait_until(lambda: any(each.done() for each in clients) or seen[-1][0] == later, "it has swapped")
            done.set()
            [each.result(DEADLINE_S) for each in clients]
            server.terminate()
            assert server.wait(DEADLINE_S) == 130
            assert server.stdout.read() == b""
        finally:
            done.set()
            server.kill()
    assert {model for model, _, _ in seen} == expected.keys()
    assert all(score == expected[model][number] for model, number, score in seen)
