"""A graph's files, in each layout and as people save them."""

import gzip
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from graphs import train
from scipy import sparse
from support import write
from torch_geometric.data import Data, HeteroData

from paceline import InputError
from paceline.config.sources import build, gather
from paceline.data.graph import array_files, saved, sorting
from paceline.data.graph.describing import describe
from paceline.data.graph.importing import open_graph
from paceline.data.graph.in_memory import written
from paceline.data.graph.options import GraphOptions

NODES = ["node,label,split,x,y", "0,5,train,1.5,2", "1,10,train,0,-1", "2,5,valid,3,4", "3,10,test,5,6", "4,,,7,8"]
EDGES = ["source,target", "0,1", "2,1", "1,0", "3,3"]
FEATURES = np.array([[1.5, 2], [0, -1], [3, 4], [5, 6], [7, 8]], np.float32)


LOGS = np.sign(FEATURES) * np.log1p(np.abs(FEATURES))
SCALED = (LOGS - LOGS.mean(axis=0)) / LOGS.std(axis=0)  # as the columns of a table are


def opened(folder, notify=print, model=None, **options):
    return open_graph([folder], folder.parent, GraphOptions(**options), notify, model)


def dense(graph):
    rows = graph.features(np.arange(graph.count))
    return rows.toarray() if sparse.issparse(rows) else rows


def edges_of(graph):
    """Each edge as its source's id and its target's, with its relation's name and its weight if it has them."""
    ends = zip(graph.neighbours, graph.targets_of(np.arange(len(graph.neighbours))), strict=True)
    columns = [[(graph.ids[source], graph.ids[target]) for source, target in ends]]
    if graph.relations is not None:
        columns.append([(":".join(graph.about["relations"][each]),) for each in graph.relations])
    if graph.weights is not None:
        columns.append([(each,) for each in graph.weights.tolist()])
    return sorted(sum(parts, ()) for parts in zip(*columns, strict=True))


def tables(tmp_path, nodes=NODES, edges=EDGES):
    write(tmp_path / "graph/nodes.csv", nodes)
    return write(tmp_path / "graph/edges.csv", edges).parent


def assert_is_the_graph(graph, labels=(0, 1, 0, 1, -1), features=SCALED):
    assert (graph.ids, graph.about["classes"]) == (list("01234"), ["5", "10"])
    assert (graph.offsets.tolist(), graph.neighbours.tolist()) == ([0, 1, 3, 3, 4, 4], [1, 0, 2, 3])
    assert (graph.labels.tolist(), graph.splits.tolist()) == (list(labels), [0, 0, 1, 2, -1])
    np.testing.assert_allclose(dense(graph), features, rtol=0, atol=1e-6)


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
    assert_is_the_graph(opened(tmp_path / "ogb"), features=FEATURES)


def test_the_reddit_pair(tmp_path):
    (folder := tmp_path / "reddit").mkdir()
    np.savez(
        folder / "reddit_data.npz", feature=FEATURES.astype(float), label=[5, 10, 5, 10, 5], node_types=[1, 1, 2, 3, 0]
    )
    sparse.save_npz(folder / "reddit_graph.npz", sparse.coo_matrix(([1] * 4, ([0, 2, 1, 3], [1, 1, 0, 3])), (5, 5)))
    assert_is_the_graph(opened(folder), labels=(0, 1, 0, 1, 0), features=FEATURES)


def test_dangling_edges_duplicates_and_isolated_nodes_are_reported_and_direction_is_kept(tmp_path):
    folder, said = tables(tmp_path, edges=[*EDGES, "0,1", "0,1", "ghost,2"]), []
    assert_is_the_graph(graph := opened(folder, notify=said.append))
    assert "edges.csv, line 8: 'ghost' is not in nodes.csv" in said[0]
    assert describe(graph) == [
        "Graph: 5 nodes, 4 edges, mean degree 0.8; 2 dense features, 2 classes",
        "Numbers: x, y",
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


@pytest.mark.parametrize("form", ["plain", "decimal commas", "parquet"])
def test_categories_lists_flags_and_blanks_are_features(tmp_path, form):
    extras = [
        "country,tags,new,year,name",
        "DE,a|b,1,1990,u",
        "DE,b,0,,v",
        "FR,,0,2000,w",
        "US,a|c,1,2010,x",
        "US,,0,,y",
    ]
    said = []
    for file in tables(tmp_path, map(",".join, zip(NODES, extras, strict=True))).iterdir():
        file.write_bytes(FORMS[form](file.read_text()))
    found = dense(opened(tmp_path / "graph", notify=said.append))
    years = np.log1p([1990, 2000, 2010])
    years = (years - years.mean()) / years.std()
    numbers = [[1, 0, 0, 1, 0], *SCALED.T, [years[0], 0, years[1], years[2], 0], [1, 0, 1, 1, 0]]
    np.testing.assert_allclose(found.T[:5], numbers, atol=1e-5)
    recurring = [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [0.5, 0, 0, 0.5, 0], [0.5, 1, 0, 0, 0]]  # DE, US, a and b
    assert sorted(found.T[5:].tolist()) == sorted(recurring)
    assert ["No two nodes share a value of name" in each for each in said] == [True]


def test_another_graph_is_read_with_the_models_scaling_and_categories(tmp_path):
    kinds = ["kind", "a", "a", "b", "b", "c"]
    first = opened(tables(tmp_path, map(",".join, zip(NODES, kinds, strict=True))))
    later = tables(tmp_path / "later", ["Kind,y,node,x,unknown", "b,4,9,3,1", "new,2,8,1.5,1"], ["source,target"])
    found, expected = dense(opened(later, model=first.about)), dense(first)[[2, 0]]
    expected[1, 2:] = 0
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(InputError, match="lacks y, which the model reads"):
        opened(tables(tmp_path / "less", ["node,x,kind", "0,1,a"], ["source,target"]), model=first.about)


def test_a_model_of_the_first_release_reads_plain_numbers_and_takes_masks_and_minus_one_as_they_are(tmp_path):
    nodes = ["node,label,country,x,train_mask", "0,0,DE,1990,1", "1,1,DE,,0", "2,-1,FR,2010,0"]
    model = {"width": 2, "sparse": False, "feature_names": ["train_mask", "x"]}
    graph = opened(tables(tmp_path, nodes, EDGES[:3]), model=model)
    assert dense(graph).tolist() == [[1, 1990], [0, 0], [0, 2010]]
    assert (graph.about["classes"], graph.splits.tolist()) == (["-1", "0", "1"], [0, 0, 0])


@pytest.mark.parametrize("filled", [0.05, 0.6])
def test_dense_and_sparse_files_of_the_same_values_are_the_same_features_and_large_ones_are_scaled(tmp_path, filled):
    random = np.random.default_rng(0)
    values = np.where(random.random((60, 30)) < filled, random.standard_normal((60, 30)), 0)
    values[:, 4] = random.integers(1950, 2020, 60)
    nodes = ["node", *map(str, range(60))]
    np.save(tables(tmp_path / "a", nodes) / "features.npy", values)
    sparse.save_npz(tables(tmp_path / "b", nodes) / "features.npz", sparse.csc_array(values))
    found = [opened(tmp_path / name / "graph") for name in "ab"]
    assert found[0].about | {"source": ""} == found[1].about | {"source": ""}
    assert found[0].about["sparse"] == (filled < 0.25)
    years = np.log1p(values[:, 4])
    values[:, 4] = (years - years.mean()) / years.std()
    np.testing.assert_allclose(dense(found[0]), values, atol=1e-6)


def test_ignored_columns_are_no_features_and_need_not_be_there_for_scoring(tmp_path):
    folder = tables(tmp_path, [f"{line},{number or 'Case No'}" for number, line in enumerate(NODES)])
    settings = build(gather({"job": "graph", "ignore": "case_no"}))
    assert_is_the_graph(graph := open_graph([folder], tmp_path, settings, print))
    assert_is_the_graph(open_graph([tables(tmp_path)], tmp_path, settings, print, graph.about))
    with pytest.raises(InputError, match="no column 'case_no' for --ignore"):
        open_graph([folder], tmp_path, settings, print)
    (parts := tmp_path / "parts").mkdir()
    saved.save(opened(folder), np.zeros(5, np.int16), {"speeds": [1]}, parts)
    with pytest.raises(InputError, match="was saved without this --ignore"):
        opened(parts, ignore=("X",))


MASKS = ["train_mask,val_mask,test_mask", "1,0,0", "True,False,", "0,1,0", "0,0,1", "0,0,0"]
CELLS = [line.split(",") for line in NODES]
LAYOUTS = {
    "masks": ([",".join([*row[:2], masks, *row[3:]]) for row, masks in zip(CELLS, MASKS, strict=True)], EDGES, {}),
    "dgl": (["node_id,label,split,x,y", *NODES[1:]], ["src_id,dst_id", *EDGES[1:]], {}),
    "snap": (NODES, ["# A graph, directed", "# FromNodeId\tToNodeId", *(e.replace(",", "\t") for e in EDGES[1:])], {}),
    "konect": (NODES, ["% sym unweighted", "% 4 5 5", *(each.replace(",", " ") for each in EDGES[1:])], {}),
    "no header": (NODES, EDGES[1:], {}),
    "cells after the last": (NODES, [*EDGES[:2], "2,1,,", *EDGES[3:]], {}),
    "vector": (["node,label,split,v", *(f'{",".join(r[:3])},"[{float(r[3])}, {r[4]}]"' for r in CELLS[1:])], EDGES, {}),
    "own names": (
        ["account,fraud,fold,x,y", *NODES[1:]],
        ["payee,payer", *(each[::-1] for each in EDGES[1:])],
        {"node_column": "Account", "label": "fraud", "split_column": "fold"}
        | {"source_column": "payer", "target_column": "payee"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_layouts_and_named_columns(tmp_path, layout):
    nodes, edges, options = LAYOUTS[layout]
    assert_is_the_graph(opened(tables(tmp_path, nodes, edges), **options))


@pytest.mark.parametrize(
    ("labels", "options", "task", "classes", "values", "said"),
    [
        ("0 1 -1 1", {}, "multiclass", "01", [0, 1, None, 1], "-1 of 1 nodes is taken as no label"),
        ("0 1 -1 1", {"unlabelled": "none"}, "multiclass", ["-1", "0", "1"], [1, 2, 0, 2], None),
        ("1 -1 -1 1", {}, "multiclass", ["-1", "1"], [1, 0, 0, 1], None),
        ("a b unknown a", {"unlabelled": "unknown"}, "multiclass", "ab", [0, 1, None, 0], None),
        ("0.5 2 NA -1", {}, "regression", "", [0.5, 2, None, -1], None),
        ("3 2 7 2", {"task": "regression"}, "regression", "", [3, 2, 7, 2], None),
        ("a|b b | NA", {}, "multilabel", "ab", [[1, 1], [0, 1], [0, 0], None], None),
        ("1|0|0 0|1|1 0|0|0 1|0|0", {}, "multilabel", "012", [[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]], None),
        (" ".join(map(str, range(99))), {}, "multiclass", [*map(str, range(99))], [*range(99)], "--task regression"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_labels_are_classes_sets_or_numbers(tmp_path, labels, options, task, classes, values, said):
    nodes, warned = ["node,label", *(f"{node},{label}" for node, label in enumerate(labels.split()))], []
    graph = opened(tables(tmp_path, nodes), warned.append, **options)
    assert (graph.about["labels"]["task"], graph.about["classes"]) == (task, list(classes))
    meanings = np.arange(len(classes)) if task == "multiclass" else graph.array("label_values")
    assert [meanings[each].tolist() if each >= 0 else None for each in graph.labels] == values
    assert [said in each for each in warned] == [True] * bool(said)


TYPED_NODES = ["node,type", "1,user", "2,user", "1,film", "3,film"]
TYPED_EDGES = [("1", "1", "user:rates:film"), ("2", "1", "user:follows:user"), ("2", "3", "user:rates:film")]


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [
        (TYPED_NODES, ["source,target,type", *map(",".join, TYPED_EDGES)]),
        (None, ["source,target,type", *(",".join(each).replace(":", "__") for each in TYPED_EDGES)]),
        (
            TYPED_NODES,
            ["source,target,source_type,type,target_type", *(",".join(e).replace(":", ",") for e in TYPED_EDGES)],
        ),
    ],
)
def test_ids_may_repeat_across_types_and_a_reverse_edge_has_the_reverse_relation(tmp_path, nodes, edges):
    folder = tables(tmp_path, nodes, edges) if nodes else write(tmp_path / "graph/edges.csv", edges).parent
    assert (opened(folder, typed=True).count, edges_of(opened(folder, typed=True))) == (4, TYPED_EDGES)
    reverses = [(target, source, ":".join(name.split(":")[::-1])) for source, target, name in TYPED_EDGES]
    assert edges_of(opened(folder, typed=True, symmetric=True)) == sorted(TYPED_EDGES + reverses)


def test_an_end_needs_its_type_only_if_its_id_repeats_and_a_columns_name_can_give_it(tmp_path):
    folder = tables(tmp_path, TYPED_NODES, ["source,target", "2,3"])
    assert edges_of(opened(folder, typed=True)) == [("2", "3", "user:to:film")]
    with pytest.raises(InputError, match="line 3: nodes of several types have the id '1'"):
        opened(tables(tmp_path, TYPED_NODES, ["source,target", "2,3", "1,3"]), typed=True)
    ratings, said = write(tmp_path / "ratings.csv", ["user_id,film_id,stars", "1,1,4", "2,1,5"]), []
    named = {"source_column": "user_id", "target_column": "film_id"}
    graph = opened(ratings, typed=True, edge_weight="stars", **named)
    assert edges_of(graph) == [("1", "1", "user:to:film", 4), ("2", "1", "user:to:film", 5)]
    assert opened(ratings, said.append, **named).count == 2
    assert ["--edge-weight COLUMN" in said[0], "add --typed" in said[1]] == [True, True]


def test_repeated_edges_add_their_weights_and_one_that_is_listed_both_ways_keeps_its_own(tmp_path):
    folder = tables(tmp_path, edges=["source,target,w", "0,1,2", "0,1,0.5", "1,0,7", "2,3,3", "3,4,0"])
    expected = [("0", "1", 2.5), ("1", "0", 7), ("2", "3", 3)]
    assert edges_of(opened(folder, edge_weight="w")) == expected
    assert edges_of(opened(folder, edge_weight="w", symmetric=True)) == [*expected, ("3", "2", 3)]
    for weight in ("-1", "", "heavy"):
        with pytest.raises(InputError, match=f"line 2: the weight is '{weight}'"):
            opened(tables(tmp_path, edges=["source,target,w", f"0,1,{weight}"]), edge_weight="w")


@pytest.mark.parametrize("seed", range(3))
def test_edges_that_are_sorted_in_many_pieces_equal_those_of_a_plain_loop(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(sorting, "_BUCKET", 16)
    monkeypatch.setattr(array_files, "_PIECE_ROWS", 23)
    monkeypatch.setattr("paceline.data.text_files._STRETCH_BYTES", 300)
    rows, expected = (
        (np.random.default_rng(seed).random((200, 4)) ** 2 * [30, 30, 3, 4]).astype(int).tolist(),
        Counter(),
    )
    for source, target, kind, weight in rows:
        expected[str(source), str(target), f"node:{kind}:node"] += weight + 1
    for (source, target, kind), weight in [*expected.items()]:
        expected.setdefault((target, source, kind), weight)
    file = write(
        tmp_path / "edges.csv", ["source,target,type,w", *(f"{a},{b},{kind},{w + 1}" for a, b, kind, w in rows)]
    )
    graph = opened(file, typed=True, edge_weight="w", symmetric=True)
    assert edges_of(graph) == sorted((*edge, weight) for edge, weight in expected.items())
    assert graph.ids == [*dict.fromkeys(str(end) for row in rows for end in row[:2])]


@pytest.mark.parametrize("option", ["node_column", "label", "source_column", "type_column", "split_column"])
def test_a_column_that_an_option_names_must_be_there(tmp_path, option):
    with pytest.raises(InputError, match="slip"):
        opened(tables(tmp_path), typed=True, **{option: "slip"})


def in_memory(data, folder):
    folder.mkdir(exist_ok=True)
    implied = written(data, folder)
    return opened(Path(implied.pop("data")), **implied)


def test_a_graph_in_memory_is_the_same_graph(tmp_path):
    nodes, edges = (pandas.read_csv(io.StringIO("\n".join(each))) for each in (NODES, EDGES))
    adjacency = sparse.coo_array((np.ones(4), (edges.source, edges.target)), (5, 5))
    assert_is_the_graph(in_memory({"nodes": nodes, "edges": edges}, tmp_path / "frames"))
    given = {"nodes": nodes[["label", "split"]], "edges": adjacency, "features": sparse.csr_array(FEATURES)}
    assert_is_the_graph(in_memory(given, tmp_path / "scipy"), features=FEATURES)
    masks = {
        f"{name}_mask": torch.tensor(nodes.split.str.startswith(name).fillna(False))
        for name in ("train", "val", "test")
    }
    data = Data(
        torch.tensor(FEATURES), torch.tensor(edges.to_numpy().T), y=torch.tensor([5, 10, 5, 10, np.nan]), **masks
    )
    assert_is_the_graph(in_memory(data, tmp_path / "geometric"), features=FEATURES)
    ratings = in_memory(sparse.csr_array([[0, 2, 0], [5, 0, 0]]), tmp_path / "ratings")
    assert (ratings.count, edges_of(ratings)) == (5, [("0", "1", "row:to:column", 2), ("1", "0", "row:to:column", 5)])


def test_hetero_data_keeps_its_types_weights_and_each_types_features(tmp_path):
    data = HeteroData()
    data["user"].num_nodes, data["film"].x, data["tag"].x = 2, torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[5.0]])
    data["film"].y = torch.tensor([[1, 0, 1], [0, 0, 0]])
    data["user", "rates", "film"].edge_index = torch.tensor([[0, 1], [0, 0]])
    data["user", "rates", "film"].edge_weight = torch.tensor([2.0, 3])
    data["film", "rev_rates", "user"].edge_index = torch.tensor([[0], [1]])
    graph = in_memory(data, tmp_path)
    rated = [("0", "0", "user:rates:film", 2), ("0", "1", "film:rates:user", 1), ("1", "0", "user:rates:film", 3)]
    assert edges_of(graph) == rated
    assert dense(graph).tolist() == [[0, 0], [0, 0], [1, 2], [3, 4], [5, 0]]
    assert (graph.featureless.tolist(), graph.splits.tolist()) == ([True] * 2 + [False] * 3, [-1, -1, 0, 0, -1])
    assert (graph.about["classes"], graph.array("label_values").tolist()) == (["0", "2"], [[1, 1], [0, 0]])


def test_hetero_datas_links_keep_their_direction_beside_reverse_relations(tmp_path):
    data, edge = HeteroData(), torch.tensor([[0], [1]])
    data["film"].num_nodes = data["user"].num_nodes = 2
    for name, kind in (("rates", "film"), ("follows", "user")):
        data[kind, f"rev_{name}", "user"].edge_index, data["user", name, kind].edge_index = edge.flip(0), edge
    folder = written(data, tmp_path)["data"]
    options = GraphOptions(task="link", typed=True, link_types=("rates",))
    about = open_graph([folder], tmp_path, options, print).about
    assert [about["relations"][number] for number in about["predicted"]] == [["user", "rates", "film"]]
    assert ["user", "rev_follows", "user"] in about["relations"]


def test_messages_about_a_graph_in_memory_name_no_scratch_folder(tmp_path, capsys):
    data = Data(torch.tensor([[1.0], [np.nan]]), torch.tensor([[0, 0], [1, 7]]))
    with pytest.raises(InputError, match=r"^<graph in memory>/features.npy, row 2"):
        open_graph([written(data, tmp_path)["data"]], tmp_path, GraphOptions(), print)
    assert "The first: <graph in memory>/edges.parquet, row 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("nodes", "edges", "said"),
    [
        ([*NODES, "", "1,5,train,0,0"], EDGES, "line 8: the node '1' is on line 3 too"),
        ([*NODES, ",5,train,0,0"], EDGES, "line 7: the node has no id"),
        ([*NODES, "5,5,holdout,0,0"], EDGES, "line 7: the split is 'holdout'"),
        (
            [*NODES, *(f"{n},,,0,{n}" for n in range(5, 99)), "99,,,0,Paris"],
            EDGES,
            r"line 101, column 5 \(y\): 'Paris'",
        ),
        ([*NODES, ",,,0,1"], EDGES, "has a row with features and no id"),
        (["node,label,train_mask,test_mask", "0,a,1,0", "1,b,1,1"], EDGES, "line 3: test_mask is set, and so is"),
        (["node,label,train_mask", "0,a,1", "1,b,2"], EDGES, "line 3: train_mask is '2'"),
        (["node,type", "0,a", "0,b"], EDGES, "If they are of different types, add --typed"),
        (NODES, ["source,target", "0,1", "0,1,2"], "line 3: 2 columns are expected, but the row has 3"),
        (NODES, ["buyer,seller", "0,1"], "give --source-column and --target-column"),
        ([*NODES, "5,5,train,0"], EDGES, "line 7: 5 columns are expected, but the row has 4"),
        (NODES[1:], EDGES, "needs a header that names node"),
        (NODES[:1], EDGES, "has no nodes"),
        (["node,x,x", "0,1,2"], EDGES, "two columns named 'x'"),
        (["node,label,x", "0,a,1", "1,a,1"], EDGES, "two classes"),
        (["node,x", "0,1", "1,1"], EDGES, "has no labels. Name their column"),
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
