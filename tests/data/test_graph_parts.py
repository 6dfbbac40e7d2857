"""A graph's tables in several files, as warehouses export them, and files that would be passed over."""

import io

import pandas
import pytest
from support import write
from test_graph_reading import EDGES, NODES, assert_is_the_graph, edges_of

from paceline import InputError
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions


def opened(folder, *names, notify=pytest.fail, **options):
    return open_graph([folder / each for each in names or [""]], folder.parent, GraphOptions(**options), notify)


def in_parts(folder, pattern, nodes=NODES):
    """Each second part has its columns in another order."""
    for name, lines in (("nodes", nodes), ("edges", EDGES)):
        frame = pandas.read_csv(io.StringIO("\n".join(lines)), dtype={"label": "Int64"})
        for number, part in enumerate((frame[:2], frame[2:].iloc[:, ::-1])):
            (path := folder / pattern.format(name, number)).parent.mkdir(parents=True, exist_ok=True)
            (part.to_parquet if path.suffix == ".parquet" else part.to_csv)(path, index=False)
    return folder


@pytest.mark.parametrize(
    "pattern", ["{}_{}.csv", "{}-00{}.parquet", "{}/part-{}.csv.gz", "{}.parquet/part-0000{}.snappy.parquet"]
)
def test_parts_give_the_graph_of_whole_tables(tmp_path, pattern):
    folder = in_parts(tmp_path / "graph", pattern)
    for part in ("_SUCCESS", ".part-0.crc", "part-9.csv") if "/" in pattern else ():
        (folder / pattern.format("edges", 0)).with_name(part).touch()
    assert_is_the_graph(opened(folder))


def test_every_file_that_is_named_is_read(tmp_path):
    folder = in_parts(tmp_path / "graph", "{}_{}.csv")
    assert_is_the_graph(opened(folder, "*.csv"))
    every = [("0", "1"), ("1", "0"), ("2", "1"), ("3", "3")]
    for names in (["edges_0.csv", "edges_1.csv"], ["edges_*.csv"]):
        assert edges_of(opened(folder, *names)) == every
    assert edges_of(opened(folder, "edges_0.csv")) == edges_of(opened(folder, "nodes_*", "edges_0.csv")) == every[::2]
    assert edges_of(opened(in_parts(tmp_path / "spark", "{}/part-{}.parquet") / "edges")) == every


def test_a_fault_is_placed_in_its_own_part(tmp_path):
    folder = in_parts(tmp_path / "graph", "{}_{}.csv", [*NODES, "1,5,train,0,0"])
    with pytest.raises(InputError, match=r"nodes_1.csv, line 5: the node '1' is on .*nodes_0.csv, line 3 too"):
        opened(folder)
    write(folder / "edges_2.csv", ["source,target,weight", "0,1,2"])
    with pytest.raises(InputError, match=r"edges_2.csv has the columns source, target, weight, but"):
        opened(folder, "edges_*")


def test_a_column_in_the_folders_names_is_refused_and_not_lost(tmp_path):
    with pytest.raises(InputError, match="split=0 holds a column in its name"):
        opened(in_parts(tmp_path / "graph", "{}/split={}/part.parquet"))


def test_a_table_under_another_name_is_not_passed_over_in_silence(tmp_path):
    folder, notices = write(tmp_path / "graph/papers.csv", NODES).parent, []
    with pytest.raises(InputError, match=r"only papers.csv. A graph's tables must be named nodes and edges"):
        opened(folder)
    write(folder / "cites.csv", EDGES)
    with pytest.raises(InputError, match=r"must be named nodes.csv"):
        opened(folder, "cites.csv", "papers.csv")
    (folder / "cites.csv").rename(folder / "edges.csv")
    for names in ([], ["edges.csv", "papers.csv"]):
        opened(folder, *names, notify=notices.append)
    assert ["are not used: papers.csv." in each for each in notices] == [True, True]


def test_splits_under_another_name_are_pointed_out(tmp_path):
    nodes = ["node,label,dataset", *(f"{n},{n % 2},{['train', 'Test', ''][n % 3]}" for n in range(30))]
    folder, notices = write(tmp_path / "graph/nodes.csv", nodes).parent, []
    write(folder / "edges.csv", EDGES)
    opened(folder, notify=notices.append)
    assert ["--split-column 'dataset'" in each for each in notices] == [True]
