import random
from pathlib import Path

import numpy as np
import pytest
import xxhash
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from support import command, row, write

import paceline
from paceline.data.formats import FormatSniffer
from paceline.data.options import ReadOptions
from paceline.data.records import index_records
from paceline.errors import InputError
from paceline.models.linear.compiled import distinct_by_step

LONG = "a-very-long-name-of-more-than-32-bytes"


def read(path, **options):
    """Each row as (label, weight, [(id, value), ...])."""
    return [
        (rows.labels[at], rows.weights[at], list(zip(rows.ids[a:b].tolist(), rows.values[a:b].tolist(), strict=True)))
        for rows in paceline.read_rows(path, **options)
        for at, (a, b) in enumerate(zip(rows.offsets, rows.offsets[1:], strict=False))
    ]


def named(space, name):
    return xxhash.xxh64_intdigest(name.encode(), xxhash.xxh64_intdigest(space.encode()))


@pytest.mark.parametrize("seed", range(5))
def test_libsvm_matches_scikit_learn(tmp_path, seed):
    rng, path = np.random.default_rng(seed), str(tmp_path / "rows")
    matrix = rng.standard_normal((300, 40)) * 10.0 ** rng.integers(-9, 9, (300, 40)) * (rng.random((300, 40)) < 0.1)
    dump_svmlight_file(matrix, rng.choice([-1, 1], 300), path, comment="a | note", query_id=np.arange(300))
    expected, labels = load_svmlight_file(path, zero_based=True)
    (rows,) = paceline.read_rows(path, batch=300)
    assert (rows.offsets.tolist(), rows.ids.tolist()) == (expected.indptr.tolist(), expected.indices.tolist())
    np.testing.assert_allclose(rows.values, expected.data, rtol=1e-7)
    np.testing.assert_array_equal(rows.labels, labels > 0)


def test_an_index_never_shifts_whatever_each_file_starts_at(tmp_path):
    write(tmp_path / "a", ["1 0:1 5:2"])
    write(tmp_path / "b", ["-1\t5:3\t", "# a note", "+1 1:1 # why", "0"])
    assert read(tmp_path) == [(1, 1, [(0, 1), (5, 2)]), (0, 1, [(5, 3)]), (1, 1, [(1, 1)]), (0, 1, [])]


def test_libffm_keeps_the_index_and_drops_the_field(tmp_path):
    assert read(write(tmp_path / "rows", ["1 0:7:0.5 3:9:1"])) == [(1, 1, [(7, 0.5), (9, 1)])]


@pytest.mark.parametrize(
    ("line", "label", "weight", "features"),
    [
        ("1 |a x y:2 |b x", 1, 1, [("a", "x", 1), ("a", "y", 2), ("b", "x", 1)]),
        ("-1 2.5 'tag |a:0.5 x:4|b é", 0, 2.5, [("a", "x", 2), ("b", "é", 1)]),
        (f"1 3 0 tag| x\t{LONG}", 1, 3, [("", "x", 1), ("", LONG, 1)]),
        ("0 7|a 12:-1e2 #", 0, 1, [("a", "12", -100), ("a", "#", 1)]),
        ("1 |", 1, 1, []),
    ],
)
def test_vowpal_wabbit_text(tmp_path, line, label, weight, features):
    expected = [(named(space, name), value) for space, name, value in features]
    assert read(write(tmp_path / "rows", [line])) == [(label, weight, expected)]


def test_unnamed_features_are_known_by_their_place(tmp_path):
    (_, _, first), (_, _, second) = read(write(tmp_path / "rows", ["1 |a :5 :6 |b :7", "1 |a :8"]))
    assert len(dict(first)) == 3
    assert second == [(first[0][0], 8)]


def test_criteo_numbers_fall_in_buckets_and_blanks_are_no_features(tmp_path):
    numbers = ["100", "101", "1000", "-100", "1", "1.0", "0.5", "0", "5000", "5000.5"]
    rows = read(write(tmp_path / "rows", [row(numbers=[number]) for number in [*numbers, ""]]))
    ids = [features[0][0] for _, _, features in rows[:-1]]
    assert [ids.index(each) for each in ids] == [0, 0, 2, 3, 4, 4, 6, 7, 8, 8]
    assert rows[-1][2] == [(xxhash.xxh64_intdigest(b"a", 0), 1)]


@pytest.mark.parametrize(
    ("good", "bad", "fault"),
    [
        ("1 3:1", "1 3:1 7:", "column 7: the value in '7:'"),
        ("1 3:1", "1 3:1 7", "column 7: '7' is not index:value"),
        ("1 3:1", "1 -3:1", "column 3: '-3:1' is not index:value"),
        ("1 3:1", "1 2:3:1", "column 3: '2:3:1' is not index:value"),
        ("1 3:1", "1 3:nan", "column 3: the value"),
        ("1 3:1", "1 3:1e39", "column 3: the value"),
        ("1 3:1", f"1 {2**64}:1", "column 3: the index in .* does not fit 64 bits"),
        ("1 3:1", "2 3:1", "column 1: the label '2'"),
        ("1 3:1", "3:1 4:1", "column 1: a label is expected"),
        ("1 0:3:1", "1 3:1", "column 3: '3:1' is not field:index:value"),
        ("1 |a b", "1 a b", "column 1: .* has no |"),
        ("1 |a b", "1|a b", "column 1: .* is a tag"),
        ("1 |a b", "1 -2 |a b", "column 3: the weight '-2'"),
        ("1 |a b", "1 1 0.5 |a b", "column 5: .* base of 0"),
        ("1 |a b", "1 |é b:3c", "column 6: the value in 'b:3c'"),
        ("1 |a b", "1 |a:1e9 b:1e9", "column 10: the value"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, good, bad, fault):
    path = write(tmp_path / "rows", [good, good, "", bad, good])
    with pytest.raises(InputError, match=f"rows, line 4, {fault}".replace("|", r"\|")):
        read(path)
    assert read(path, bad_rows="skip") == read(write(tmp_path / "clean", [good] * 3))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([["some words", "and more"]], "is not a row of a table, or of libsvm"),
        ([["1 3:1"], ["label,a,b", "1,2,3"]], "look like a table, but .* calls for libsvm"),
        ([["1 3:1"], ["1 |a b"]], "look like vw, but .* calls for libsvm"),
        ([["3:1 4:1"]], "no label column"),
        ([["1|a b"]], "is a tag"),
    ],
)
def test_files_of_another_kind_are_refused(tmp_path, files, reason):
    with pytest.raises(InputError, match=reason):
        read([write(tmp_path / str(number), lines) for number, lines in enumerate(files)])


@pytest.mark.parametrize("splits", [1, 3, 400])
def test_splits_hold_every_row_once(tmp_path, splits):
    write(tmp_path / "a", [f"1 {index}:1" for index in range(290)])
    write(tmp_path / "b", [f"0 {index}:1" for index in range(290, 301)])
    parts = [read(tmp_path, split=split, splits=splits, batch=50) for split in range(splits)]
    assert [features[0][0] for part in parts for _, _, features in part] == list(range(301))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("format", ["libsvm", "libffm", "vw", "criteo"])
def test_generated_rows_are_read_as_their_format(tmp_path, format):
    command("data", "generate", "linear", "--rows", 200, "--format", format, "--out", tmp_path)
    assert index_records([str(tmp_path)], FormatSniffer(ReadOptions()), tmp_path).format == format
    assert [20 < len(features) < 40 for _, _, features in read(tmp_path)] == [True] * 200


@pytest.mark.parametrize("seed", range(10))
def test_each_steps_ids_are_made_distinct(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(60, size=500, dtype=np.uint64) << np.uint64(rng.integers(58))
    cuts = np.sort(np.concatenate([[0, 500], rng.integers(500, size=30)]))
    found, places, starts = distinct_by_step(ids, cuts)
    for step in range(len(cuts) - 1):
        own, given = found[starts[step] : starts[step + 1]], slice(cuts[step], cuts[step + 1])
        assert own.tolist() == list(dict.fromkeys(ids[given].tolist()))
        np.testing.assert_array_equal(own[places[given]], ids[given])


def parse_mangled(folder):
    rng = random.Random(0)
    pieces = ["", " ", "\t", ":", "|", "'", "#", "qid:", "1", "-", "e", "9" * 21, "é", "\x01"]
    for format, clean in (("libsvm", "1 qid:1 3:1 4:2.5"), ("libffm", "1 0:3:1 1:4:2"), ("vw", "1 2 t|a:2 b c:1 :1")):
        lines = [clean]
        for _ in range(3000):
            line, at = clean, rng.randrange(len(clean))
            lines.append((line[:at] + rng.choice(pieces) + line[at + rng.randrange(3) :])[: rng.randrange(1, 40)])
        batches = list(paceline.read_rows(write(Path(folder, format), lines), batch=1, format=format, bad_rows="skip"))
        assert 300 < sum(map(len, batches)) < 2700
        assert all(np.isfinite(rows.values).all() for rows in batches)
