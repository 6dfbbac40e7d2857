"""A graph's files, in each layout and as people save them."""

import gzip
import io
import re

import numpy as np
import pandas
import pytest
from graphs import train
from scipy import sparse
from support import write

from paceline import InputError
from paceline.config.sources import build, gather
from paceline.data.graph import saved
from paceline.data.graph.importing import describe, open_graph
from paceline.data.options import GraphOptions

NODES = ["node,label,split,x,y", "0,5,train,1.5,2", "1,10,train,0,-1", "2,5,valid,3,4", "3,10,test,5,6", "4,,,7,8"]
EDGES = ["source,target", "0,1", "2,1", "1,0", "3,3"]
FEATURES = np.array([[1.5, 2], [0, -1], [3, 4], [5, 6], [7, 8]], np.float32)


def opened(folder, symmetric=False, notify=print):
    return open_graph([folder], folder.parent, GraphOptions(symmetric=symmetric), notify)


def tables(tmp_path, nodes=NODES, edges=EDGES):
    write(tmp_path / "graph/nodes.csv", nodes)
    return write(tmp_path / "graph/edges.csv", edges).parent


def assert_is_the_graph(graph, labels=(0, 1, 0, 1, -1)):
    assert (graph.ids, graph.about["classes"]) == (list("01234"), ["5", "10"])
    assert (graph.offsets.tolist(), graph.neighbours.tolist()) == ([0, 1, 3, 3, 4, 4], [1, 0, 2, 3])
    assert (graph.labels.tolist(), graph.splits.tolist()) == (list(labels), [0, 0, 1, 2, -1])
    np.testing.assert_array_equal(graph.features(np.arange(5)), FEATURES)


FORMS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "title and empty rows": lambda text: ("Accounts\n\n" + text.replace("\n2", "\n\n2") + " \n\n").encode(),
    "spaces and capitals": lambda text: text.replace(",", " , ").title().encode(),
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()).encode(),
    "row numbers": lambda text: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text.splitlines())).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "another order": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()).encode(),
    "3.0 for 3": lambda text: re.sub(r"(?<![.\d])(\d+)(?![.\d])", r"\1.0", text).encode(),
    "parquet": lambda text: pandas.read_csv(io.StringIO(text)).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_as_people_save_them(tmp_path, form):
    for file in tables(tmp_path).iterdir():
        file.write_bytes(FORMS[form](file.read_text()))
    assert_is_the_graph(opened(tmp_path / "graph"))


def test_ogbs_raw_layout(tmp_path):
    files = {"raw/edge": EDGES[1:], "raw/node-feat": [line.split(",", 3)[3] for line in NODES[1:]]}
    files |= {"raw/node-label": ["5", "10.0", "5", "10", "nan"], "split/time/train": "01", "split/time/valid": "2"}
    for name, lines in (files | {"split/time/test": "3"}).items():
        file = write(tmp_path / f"ogb/{name}.csv.gz", lines)
        file.write_bytes(gzip.compress(file.read_bytes()))
    assert_is_the_graph(opened(tmp_path / "ogb"))


def test_the_reddit_pair(tmp_path):
    (folder := tmp_path / "reddit").mkdir()
    np.savez(
        folder / "reddit_data.npz", feature=FEATURES.astype(float), label=[5, 10, 5, 10, 5], node_types=[1, 1, 2, 3, 0]
    )
    sparse.save_npz(folder / "reddit_graph.npz", sparse.coo_matrix(([1] * 4, ([0, 2, 1, 3], [1, 1, 0, 3])), (5, 5)))
    assert_is_the_graph(opened(folder), labels=(0, 1, 0, 1, 0))


def test_dangling_edges_duplicates_and_isolated_nodes_are_reported_and_direction_is_kept(tmp_path):
    folder, said = tables(tmp_path, edges=[*EDGES, "0,1", "0,1", "ghost,2"]), []
    assert_is_the_graph(graph := opened(folder, notify=said.append))
    assert "edges.csv, line 8: 'ghost' is not in nodes.csv" in said[0]
    assert describe(graph) == [
        "Graph: 5 nodes, 4 edges, mean degree 0.8; 2 dense features, 2 classes",
        "Splits: 2 train, 1 valid, 1 test",
        "Found: 1 dangling edges, 2 duplicate edges, 1 isolated nodes",
    ]
    assert opened(folder, symmetric=True).neighbours.tolist() == [1, 0, 2, 1, 3]


def test_labels_that_are_equal_as_numbers_are_one_class(tmp_path):
    assert_is_the_graph(opened(tables(tmp_path, [line.replace("2,5,", "2,5.0,") for line in NODES])))


def test_ids_that_are_alike_as_numbers_stay_apart(tmp_path):
    ids = ["7", "007", str(2**53 + 1), str(2**53), str(2**64 - 1)]
    graph = opened(tables(tmp_path, ["node,x", *(f"{each},1" for each in ids)], ["source,target", f"007,{ids[3]}"]))
    assert (graph.ids, graph.offsets.tolist(), graph.neighbours.tolist()) == (ids, [0, 0, 0, 0, 1, 1], [1])


@pytest.mark.parametrize("alike", ["01", "0x1", "-0"])
def test_an_edge_to_an_id_that_is_only_alike_as_a_number_dangles(tmp_path, alike):
    assert_is_the_graph(graph := opened(tables(tmp_path, edges=[*EDGES, f"{alike},4"])))
    assert graph.about["dangling"] == 1


@pytest.mark.parametrize("form", ["plain", "decimal commas", "quotes", "gzip", "parquet"])
def test_columns_of_text_are_left_out_by_name(tmp_path, form):
    extras = ["Country,opened", "DE,2020-01-05", ",2021-03-01", "FR,", "NA,2022-01-01", "US,2020-01-05"]
    said = []
    for file in tables(tmp_path, map(",".join, zip(NODES, extras, strict=True))).iterdir():
        file.write_bytes(FORMS[form](file.read_text()))
    assert_is_the_graph(opened(tmp_path / "graph", notify=said.append))
    assert ["left out: Country, opened." in each for each in said] == [True]


def test_ignored_columns_are_no_features_and_need_not_be_there_for_scoring(tmp_path):
    folder = tables(tmp_path, [f"{line},{number or 'Case No'}" for number, line in enumerate(NODES)])
    settings = build(gather({"job": "graph", "ignore": "case_no"}))
    assert_is_the_graph(open_graph([folder], tmp_path, settings, print))
    assert_is_the_graph(open_graph([tables(tmp_path)], tmp_path, settings, print, columns=[]))
    with pytest.raises(InputError, match="no column 'case_no' for --ignore"):
        open_graph([folder], tmp_path, settings, print)
    (parts := tmp_path / "parts").mkdir()
    saved.save(opened(folder), np.zeros(5, np.int16), {"speeds": [1]}, parts)
    with pytest.raises(InputError, match="was saved with the feature X"):
        open_graph([parts], tmp_path, GraphOptions(ignore=("X",)), print)


@pytest.mark.parametrize(
    ("nodes", "edges", "said"),
    [
        ([*NODES, "", "1,5,train,0,0"], EDGES, "line 8: the node '1' is on line 3 too"),
        ([*NODES, ",5,train,0,0"], EDGES, "line 7: the node has no id"),
        ([*NODES, "5,5,holdout,0,0"], EDGES, "line 7: the split is 'holdout'"),
        ([*NODES, "5,5,train,0,Paris"], EDGES, "line 7: column y is 'Paris'"),
        ([*NODES, "5,5,train,0,1e60"], EDGES, "line 7: y is beyond float32"),
        ([*NODES, "5,5,train,0"], EDGES, "line 7: 5 columns are expected, but the row has 4"),
        (NODES[1:], EDGES, "needs a header that names node"),
        (NODES[:1], EDGES, "has no nodes"),
        (["node,label", "0,a", "1,b"], EDGES, "has no features"),
        (["node,x,x", "0,1,2"], EDGES, "two columns named 'x'"),
        (["node,label,x", "0,a,1", "1,a,1"], EDGES, "two classes"),
        (["node,x", "0,1", "1,1"], EDGES, "no node with both a label and the split train"),
        (NODES, ["source,target", "a,b"], "Not one edge joins two nodes"),
        (NODES, [], "is empty"),
    ],
)
def test_faults_in_the_tables_are_named(tmp_path, nodes, edges, said):
    with pytest.raises(InputError, match=said):
        train(tables(tmp_path, nodes, edges), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "save", "said"),
    [
        ("npy", lambda file: np.save(file, FEATURES[:4]), "a row of numbers for each of the 5 nodes"),
        ("npy", lambda file: np.save(file, np.where(FEATURES == 4, np.nan, 0)), "row 3: a feature of the node '2'"),
        ("npy", lambda file: np.save(file, np.array([{}] * 5)), "does not hold an array of numbers"),
        ("npz", lambda file: np.savez(file, x=FEATURES), "does not hold a sparse matrix"),
        ("npz", lambda file: sparse.save_npz(file, sparse.csr_array(np.where(FEATURES == 6, np.inf, 0))), "row 4"),
        (
            "npz",
            lambda file: np.savez(file, format="csr", shape=(5, 2), data=[1], indices=[9], indptr=[0] + [1] * 5),
            "damaged",
        ),
    ],
)
def test_faults_in_the_features_are_named(tmp_path, name, save, said):
    save(tables(tmp_path, [line.rsplit(",", 2)[0] for line in NODES]) / f"features.{name}")
    with pytest.raises(InputError, match=said):
        opened(tmp_path / "graph")
