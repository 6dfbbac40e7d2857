"""`paceline data fetch`, against a server on loopback. The publishers' addresses are replaced first."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import sparse
from support import dataset, synthetic_lines

from paceline.cli.fetch import fetch
from paceline.data.datasets.catalogue import DATA_SETS
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions
from paceline.errors import InputError, PacelineError
from paceline.federated.rows import has_test_images

ROWS = "".join(f"{line}\n" for line in synthetic_lines(300)).encode()
PAGE = b"<html>This page has moved, and is sent with no length.</html>"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        server, first = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.resumes
        server.asked.append(first)
        if (content := server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        self.send_response(206 if first else 200)
        if content is PAGE:
            self.send_header("Content-Type", "text/html")
        else:
            self.send_header("Content-Length", str(len(content) - first))
        self.end_headers()
        self.wfile.write(content[first:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.asked, server.cuts, server.resumes = {}, [], [], True
        address = f"http://127.0.0.1:{server.server_port}"
        for name, data_set in DATA_SETS.items():
            local = tuple(replace(each, urls=(f"{address}/{each.name}",)) for each in data_set.downloads)
            monkeypatch.setitem(DATA_SETS, name, replace(data_set, downloads=local))

        def publish(name, *contents):
            downloads = []
            for real, content in zip(DATA_SETS[name].downloads, contents, strict=True):
                algorithm, server.files[real.name] = real.checksum.partition(":")[0], content
                checksum = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
                downloads.append(replace(real, size=len(content), checksum=checksum))
            DATA_SETS[name] = replace(DATA_SETS[name], downloads=tuple(downloads))
            return real.name

        def run(*arguments):
            return CliRunner().invoke(fetch, [*arguments, "--out", str(tmp_path / "out")], catch_exceptions=False)

        server.publish, server.run, server.address = publish, run, address
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def tarred(files, links=()):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, target in dict(links).items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def saved(save, *arguments, **arrays):
    save(file := io.BytesIO(), *arguments, **arrays)
    return file.getvalue()


def listed(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


CRITEO = tarred({"readme.txt": b"", "train.txt": ROWS, "test.txt": b"\n"})


def test_criteo_arrives_with_its_terms_and_progress_and_only_once(publisher, tmp_path):
    publisher.publish("criteo", CRITEO)
    done = publisher.run("criteo", "--json")
    assert all(text in done.stderr for text in ("non-commercial", "Downloading", "Unpacking train.txt: 100%"))
    assert len(dataset(tmp_path, json.loads(done.stdout)["next"].split()[3])) == 300
    assert listed(tmp_path / "out") == ["test.txt", "train.txt"]
    assert "Next: paceline train ctr" in publisher.run("criteo").stdout
    assert publisher.asked == [0]


def test_the_graphs_arrive_in_layouts_that_train_reads(publisher, tmp_path):
    texts = {"raw/edge": "0,1\n1,2\n", "raw/node-feat": "1\n2\n3\n", "raw/node-label": "0\n1\n0\n"}
    texts |= {"split/time/train": "0\n", "split/time/valid": "1\n", "split/time/test": "2\n"}
    publisher.publish("ogbn-arxiv", zipped({f"arxiv/{n}.csv.gz": gzip.compress(t.encode()) for n, t in texts.items()}))
    nodes = saved(np.savez, feature=np.ones((3, 1)), label=[0, 1, 0], node_types=[1, 2, 3])
    edges = saved(sparse.save_npz, sparse.coo_array(np.eye(3, k=1)))
    publisher.publish("reddit", zipped({"reddit_data.npz": nodes, "reddit_graph.npz": edges}))
    for name in ("ogbn-arxiv", "reddit"):
        publisher.run(name)
        graph = open_graph([(tmp_path / "out").rename(tmp_path / name)], tmp_path, GraphOptions(), print)
        assert (graph.neighbours.tolist(), graph.offsets.tolist()) == ([0, 1], [0, 0, 1, 2])
        assert graph.splits.tolist() == [0, 1, 2]


def test_fashion_mnist_arrives_from_a_mirror_with_its_own_test_set(publisher, tmp_path):
    publisher.publish("fashion-mnist", b"1", b"2", b"3", b"4")
    publisher.files = {f"copies/{name}": content for name, content in publisher.files.items()}
    publisher.run("fashion-mnist", "--mirror", f"{publisher.address}/copies/")
    assert sorted(path.read_bytes() for path in (tmp_path / "out").iterdir()) == [b"1", b"2", b"3", b"4"]
    assert has_test_images([str(tmp_path / "out")])


@pytest.mark.parametrize("resumes", [True, False])
def test_a_download_that_breaks_off_goes_on_even_in_a_later_command(publisher, tmp_path, resumes):
    publisher.publish("criteo", CRITEO)
    publisher.cuts, publisher.resumes = [100] * 4, resumes
    with pytest.raises(PacelineError, match=r"broke off.*by hand"):
        publisher.run("criteo")
    publisher.run("criteo")
    assert publisher.asked == [100 * resumes * attempt for attempt in range(5)]
    assert (tmp_path / "out/train.txt").read_bytes() == ROWS


@pytest.mark.parametrize(
    ("content", "reason"),
    [(CRITEO[::-1], "md5 checksum"), (CRITEO * 2, "more than the"), (b"<html>", "has 6 of the"), (None, "404")],
    ids=["altered", "longer", "a page", "gone"],
)
def test_a_wrong_file_is_never_unpacked_and_the_manual_steps_work(publisher, tmp_path, content, reason):
    publisher.files[name := publisher.publish("criteo", CRITEO)] = content
    with pytest.raises(PacelineError, match=rf"(?s){reason}.*1\. Download into.*{name}"):
        publisher.run("criteo")
    assert not any(path.stat().st_size for path in (tmp_path / "out").iterdir())
    (tmp_path / "out" / name).write_bytes(CRITEO[:-1])
    with pytest.raises(InputError, match="Remove it"):
        publisher.run("criteo")
    (tmp_path / "out" / name).write_bytes(CRITEO)
    publisher.run("criteo")
    assert (tmp_path / "out/train.txt").read_bytes() == ROWS
    assert (tmp_path / "out" / name).exists()
    assert len(publisher.asked) == 1


def with_copies(publisher, *copies):
    """Publish Criteo's archive, and list before it an address for each of these contents."""
    name, (download,) = publisher.publish("criteo", CRITEO), DATA_SETS["criteo"].downloads
    publisher.files |= {str(number): content for number, content in enumerate(copies)}
    urls = (*(f"{publisher.address}/{number}" for number in range(len(copies))), *download.urls)
    DATA_SETS["criteo"] = replace(DATA_SETS["criteo"], downloads=(replace(download, urls=urls),))
    return name


def test_each_address_is_tried_until_one_has_the_file(publisher, tmp_path):
    with_copies(publisher, None, b"<html>", PAGE, CRITEO[::-1], CRITEO)
    warnings = [line for line in publisher.run("criteo").stderr.splitlines() if line.startswith("Warning")]
    for number, (warning, reason) in enumerate(zip(warnings, ("404", "6 of the", "web page", "md5"), strict=True)):
        assert f"{publisher.address}/{number}" in warning
        assert reason in warning
    assert (tmp_path / "out/train.txt").read_bytes() == ROWS
    assert len(publisher.asked) == 5


@pytest.mark.parametrize(("first", "last_asked"), [(CRITEO, [300]), (CRITEO[::-1], [300, 0])], ids=["right", "wrong"])
def test_a_later_address_finishes_what_an_earlier_one_began(publisher, tmp_path, first, last_asked):
    with_copies(publisher, first, PAGE)
    publisher.cuts = [100] * 3
    publisher.run("criteo")
    assert publisher.asked == [0, 100, 200, 300, *last_asked]
    assert (tmp_path / "out/train.txt").read_bytes() == ROWS


def test_when_no_address_has_the_file_the_manual_steps_list_them_all(publisher):
    del publisher.files[name := with_copies(publisher, None, None)]
    with pytest.raises(PacelineError, match=rf"(?s)1\. Download into.*{name} \(.*/0\n.*/1\n.*/{name}\n2\."):
        publisher.run("criteo")


def test_an_archive_writes_only_the_expected_files_and_only_in_the_folder(publisher, tmp_path):
    name = publisher.publish("criteo", tarred({"../train.txt": ROWS, "../other": b"x"}, {"test.txt": "../linked"}))
    with pytest.raises(PacelineError, match=r"does not hold test\.txt"):
        publisher.run("criteo")
    assert listed(tmp_path) == [f"out/{name}", "out/train.txt"]


def test_the_manual_steps_need_no_network_and_a_mirror_must_be_an_address(publisher, tmp_path):
    assert "sha256:49f85c80" in publisher.run("ogbn-arxiv", "--manual").stdout
    with pytest.raises(InputError, match="must be an http"):
        publisher.run("reddit", "--mirror", str(tmp_path))
    assert (publisher.asked, listed(tmp_path)) == ([], [])
