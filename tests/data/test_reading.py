import bz2
import gzip
import lzma
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import test_sparse_reading
import xxhash
from support import ROOT, dataset, parsed, row, synthetic_lines, write

import paceline
from paceline.data import files
from paceline.data.criteo import COLUMNS
from paceline.data.lines import MAX_LINE_BYTES
from paceline.data.scaling import Scaling
from paceline.errors import InputError

HEADER = "\t".join(COLUMNS)


def assert_reads_as(rows, lines):
    """Compare with the plainest possible parser."""
    fields = [line.split("\t") for line in lines]
    np.testing.assert_array_equal(rows.labels, [float(each[0]) for each in fields])
    numbers = [[float(text or "nan") for text in each[1:14]] for each in fields]
    np.testing.assert_allclose(rows.numbers, numbers, rtol=1e-12)
    ids = [[xxhash.xxh64_intdigest(text.encode(), seed) for seed, text in enumerate(each[14:])] for each in fields]
    assert rows.ids.tolist() == ids


@pytest.mark.parametrize("seed", range(5))
def test_the_compiled_parser_matches_a_plain_one(tmp_path, seed):
    rng = random.Random(seed)
    numbers = ["", "0", "-1", "-3", "+7", "3.0", ".5", "2.", "1e3", "6.2E-2", str(2**53 + 1), "9" * 40]

    def category():
        inner = "".join(rng.choices('ab0 "é漢,\\\x08', k=rng.choice([0, 0, 5, 6, 7, 38])))
        return rng.choice(["", "b", f"a{inner}0", f"0{inner}é"])

    lines = [row(rng.choice("01"), rng.choices(numbers, k=13), [category() for _ in range(26)]) for _ in range(300)]
    assert_reads_as(parsed(write(tmp_path / "rows", lines)), lines)


FORMS = {
    "no last newline": lambda text: text[:-1].encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "header": lambda text: f"{HEADER}\n{text}".encode(),
    "marked header": lambda text: f"{HEADER.lower()}\r\n{text}".encode("utf-8-sig"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_a_file_read_the_same(tmp_path, form):
    lines = [*synthetic_lines(200), row(categories=[])]
    clean, other = write(tmp_path / "clean", lines), tmp_path / "other"
    other.write_bytes(FORMS[form](clean.read_text()))
    assert_reads_as(parsed(other), lines)
    assert dataset(tmp_path, other).fingerprint == dataset(tmp_path, clean).fingerprint


def test_criteo_rows_may_have_another_separator_or_order_or_lose_their_blank_ends(tmp_path):
    lines = [line.rsplit("\t", number % 4)[0] + "\t" * (number % 4) for number, line in enumerate(synthetic_lines(99))]
    assert_reads_as(parsed(write(tmp_path / "rows", [line.replace("\t", ",") for line in lines])), lines)
    assert_reads_as(
        parsed(write(tmp_path / "rows", [";".join(each.split("\t")[::-1]) for each in [HEADER, *lines]])), lines
    )
    assert_reads_as(parsed(write(tmp_path / "rows", [line + "\t" for line in lines])), lines)
    cut = write(tmp_path / "rows", [line.rstrip("\t") for line in lines])
    assert_reads_as(parsed(cut), lines)
    assert "many are short" in dataset(tmp_path, cut).records.warnings[0]


def test_negative_blank_and_huge_numbers_give_finite_features(tmp_path):
    values = ["-3", "-1", "", "0", "5", "9" * 400, "-1e999", str(2**64)]
    numbers = parsed(write(tmp_path / "rows", [row(numbers=[value, "7"]) for value in values])).numbers
    scaled = Scaling.fit(numbers[:5]).apply(numbers)
    assert np.isfinite(scaled).all()
    assert scaled[0, 0] < scaled[1, 0] < scaled[2, 0] == scaled[3, 0] < scaled[4, 0] < scaled[5, 0] == 10
    logs = np.array([-np.log(4), -np.log(2), 0, 0, np.log(6)])
    np.testing.assert_allclose(scaled[:5, 0], (logs - logs.mean()) / logs.std(), rtol=1e-6)
    assert np.abs(scaled[:, 1:]).max() < 1e-6


def test_the_label_column_may_be_removed_or_blank(tmp_path):
    lines = synthetic_lines(50)
    labelled = parsed(write(tmp_path / "labelled", lines))
    for cut, header in ((1, HEADER), (2, HEADER.partition("\t")[2])):
        for top in ([], [header]):
            rows = parsed(write(tmp_path / "rows", top + [line[cut:] for line in lines]), need_labels=False)
            np.testing.assert_array_equal(rows.numbers, labelled.numbers)
            np.testing.assert_array_equal(rows.ids, labelled.ids)


def test_a_row_that_lost_a_column_is_bad_and_not_unlabelled(tmp_path):
    rows = parsed(write(tmp_path / "rows", [row(None), row(), row()]), need_labels=False, skip_bad=True)
    assert rows.positions.tolist() == [1, 2]


@pytest.mark.parametrize("top", [[], [HEADER]])
def test_a_labelled_file_that_lacks_a_column_is_not_taken_for_unlabelled(tmp_path, top):
    lines = [line.rpartition("\t")[0] for line in top + synthetic_lines(50)]
    with pytest.raises(InputError, match="looks like a label"):
        parsed(write(tmp_path / "rows", lines), need_labels=False)


def test_a_first_number_that_is_always_0_or_1_is_not_taken_for_a_label(tmp_path):
    for categories in (["a", "b"], ["7", "8"]):
        lines = [row(None, [number % 2], categories) for number in range(50)]
        assert parsed(write(tmp_path / "rows", lines), need_labels=False).numbers[:2, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (row("2"), r"column 1 \(label\): '2' is not 0 or 1"),
        (row(""), r"column 1 \(label\): a blank is not 0 or 1"),
        (row(numbers=["1", "x7"]), r"column 3 \(I2\): 'x7' is not a number"),
        *[(row(numbers=[text]), "column 2 .* not a number") for text in ["-", ".", "1e", "1e+", "1.2.3", "inf", "1 2"]],
        ("1\t2\t3", "column 4: 40 columns are expected .* has 3"),
        (row() + "\tmore", "column 41: 40 columns are expected .* has 41"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_column(tmp_path, bad, fault):
    write(tmp_path / "rows" / "a.tsv", synthetic_lines(150))
    write(tmp_path / "rows" / "b.tsv", [HEADER, "", *synthetic_lines(200), bad, row()])
    with pytest.raises(InputError, match=rf"b\.tsv, line 203, {fault}.*--bad-rows skip"):
        parsed(tmp_path / "rows")
    assert parsed(tmp_path / "rows", skip_bad=True).positions.tolist() == [*range(350), 351]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        *[(FORMS[form](row() * 99)[:-9], "cut off") for form in ("gzip", "bzip2", "xz", "zstd")],
        (b"PAR1\0\0\0", "Parquet"),
        (bytes(range(256)).replace(b"\n", b"") * 9, "binary"),
        (b"x" * (MAX_LINE_BYTES + 9), "line 1: the line is longer"),
        (f"{row()}\n".encode() * 2000 + b"x" * (MAX_LINE_BYTES + 9), "line 2001: the line is longer"),
        (b"x," * 30_000, "30,001 columns, and the most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, content, reason):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        parsed(tmp_path / "rows")


def test_a_file_that_shrinks_is_noticed(tmp_path):
    data = dataset(tmp_path, write(tmp_path / "rows", synthetic_lines(300)))
    write(tmp_path / "rows", synthetic_lines(100))
    with pytest.raises(InputError, match="changed while"):
        data.records.load(data.blocks)


def test_files_keep_the_order_given_and_folders_go_by_name(tmp_path):
    for name in ("d/b", "d/a", "d/sub/c", "d/_SUCCESS", "d/.hidden", "z[1]"):
        write(tmp_path / name, [])
    found = files.expand([f"{tmp_path}/z[1]", f"{tmp_path}/d", f"{tmp_path}/d/[ab]"])
    assert [os.path.relpath(path, tmp_path) for path in found] == ["z[1]", "d/a", "d/b", "d/sub/c", "d/a", "d/b"]
    with pytest.raises(InputError, match="matches no file"):
        files.expand([f"{tmp_path}/nothing*"])


def mangle_and_parse(folder):
    rng, clean = random.Random(0), "\n".join(synthetic_lines(4)).encode()
    good = 0
    for _ in range(1500):
        text = bytearray(clean)
        for _ in range(rng.randrange(6)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.choice([0, 1, 300])] = rng.choice([b"", b"\t", b"\n", b"\r", b"e", b"-", b" ", b"\xff"])
        (folder / "rows").write_bytes(text)
        with suppress(InputError):  # So few rows may leave the whole file's form unclear.
            good += len(parsed(folder / "rows", skip_bad=True).labels)
    assert 1500 < good < 6000


def mangle_tables(folder):
    rng = random.Random(0)
    clean = b'label;x;city;tags\n1;1.234,5;"a;""b\nc";p|q\n0;NA;3.0;p\n;;;\n0;2;TRUE;[q|r]\n'
    pieces = [b"", b";", b'"', b"\n", b"\r", b"|", b" ", b"\xff", b",", b".", b"0", b"\\", b"\x1f"]
    good = 0
    for _ in range(600):
        text = bytearray(clean)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.choice([0, 1, 300])] = rng.choice(pieces)
        (folder / "rows").write_bytes(text)
        with suppress(InputError):
            good += sum(map(len, paceline.read_rows(folder / "rows", bad_rows="skip")))
    assert 600 < good < 1800


def parse_mangled(folder):
    for mangle in (mangle_and_parse, mangle_tables, test_sparse_reading.parse_mangled):
        mangle(Path(folder))


@pytest.mark.slow
def test_mangled_text_of_any_format_never_reads_out_of_bounds(tmp_path):
    script = f"import test_reading; test_reading.parse_mangled({str(tmp_path)!r})"
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_OPT": "0",
        "PYTHONPATH": f"{ROOT}/tests",
    }  # Optimising would take longer than it saves.
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=os.path.dirname(__file__), check=True)


def test_synthetic_rows_are_seeded_and_skewed():
    lines = synthetic_lines(20_000)
    assert synthetic_lines(10) == lines[:10] != synthetic_lines(10, seed=1)
    counts = Counter(line.split("\t")[16] for line in lines).most_common()
    assert counts[0][1] > 1000
    assert sum(count == 1 for _, count in counts) > 2000
    assert any(line.split("\t")[2].startswith("-") for line in lines)
