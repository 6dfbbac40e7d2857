import errno
import fcntl
import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import xxhash
from numba.core import caching
from support import COMMAND, DEADLINE_S

from paceline.cli import display
from paceline.kernels import jit
from paceline.kernels.hashing import hash_text
from paceline.kernels.keyed import centred_array, draw, key_for, permutation, rank_of
from paceline.kernels.runs import add_scaled, write_scaled
from paceline.models.rows import rehearsal


def test_the_hash_is_xxh64():
    rng = np.random.default_rng(0)
    text = rng.integers(256, size=300, dtype=np.uint8)
    for length in range(200):
        start, seed = int(rng.integers(50)), rng.integers(2**64, dtype=np.uint64)
        expected = xxhash.xxh64_intdigest(text[start : start + length].tobytes(), int(seed))
        assert hash_text(text, start, start + length, seed) == expected


def test_draws_are_splitmix64():
    assert [draw(np.uint64(0), counter) for counter in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_centred_draws_have_mean_zero_and_deviation_one():
    values = centred_array(key_for(0, "test"), 100_000)
    assert abs(values.mean()) < 0.01
    assert abs(values.std() - 1) < 0.01


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_permutations_hold_every_place_once(count):
    key = key_for(count)
    assert sorted(permutation(key, count)) == list(range(count))
    assert sorted(rank_of(key, index, count) for index in range(count)) == list(range(count))


def test_a_second_process_loads_compiled_code_from_the_cache(tmp_path):
    script = "from paceline.kernels.keyed import *; mix(key_for(1)); print(len(mix.stats.cache_hits))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert hits == ["0\n", "1\n"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return what stands for a new process: it gives a fresh compiled function, which adds `number`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def start(number=1):
        text = f"from paceline.kernels.jit import compiled\n@compiled\ndef add(x): return x + {number}\n"
        if not (file := tmp_path / "adding.py").exists() or file.read_text() != text:
            file.write_text(text)
        sys.modules.pop("adding", None)
        importlib.invalidate_caches()
        jit._warn_uncached.cache_clear()
        return importlib.import_module("adding").add

    yield start
    sys.modules.pop("adding")


def outcome(add):
    return add(1), "loaded" if add.stats.cache_hits else "compiled"


def refuse(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_compiling_is_shown_and_loading_is_not(start, capsys, monkeypatch):
    monkeypatch.setattr(display, "_FEW_FUNCTIONS", 1)
    for is_shown in (True, False):
        with display.Display():
            start()(1)
        assert ("Compiling this job's kernels" in capsys.readouterr().err) == is_shown


@pytest.mark.slow
def test_a_rehearsal_compiles_the_very_kernels_that_a_click_run_needs(rows, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    with subprocess.Popen([sys.executable, "-m", rehearsal.__name__], stdin=subprocess.PIPE, env=environment) as helper:
        assert helper.wait(DEADLINE_S) == 0

    def compiled():
        return sorted(each.name for each in tmp_path.rglob("*.nbc") if each.name.startswith(("native.", "rules.")))

    rehearsed = compiled()
    command = [*COMMAND, "train", "ctr", rows, "--steps", "1", "--device", "cpu", "--out", tmp_path / "run"]
    subprocess.run(command, env=environment, check=True, timeout=DEADLINE_S)
    assert compiled() == rehearsed != []


@pytest.mark.parametrize("count", range(20))
def test_short_runs_have_the_bits_of_a_plain_loop_and_touch_nothing_else(count):
    source, before = np.random.default_rng(count).standard_normal((2, 22), np.float32)
    written, added, factor = before.copy(), before.copy(), np.float32(0.3)
    scale_both(written.ctypes.data + 4, added.ctypes.data + 4, source.ctypes.data + 4, factor, count)
    is_inside = (np.arange(22) > 0) & (np.arange(22) <= count)
    assert written.tobytes() == np.where(is_inside, factor * source, before).tobytes()
    assert added.tobytes() == np.where(is_inside, before + factor * source, before).tobytes()


@numba.njit
def scale_both(written, added, source, factor, count):
    write_scaled(written, source, factor, count)
    add_scaled(added, source, factor, count)


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_damaged_cache_is_replaced(start, tmp_path, ending):
    start()(1)
    (file,) = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(file.read_bytes()[:40])
    assert [outcome(start()) for _ in range(2)] == [(2, "compiled"), (2, "loaded")]


def test_code_from_before_an_upgrade_is_not_loaded_after_half_a_save(start, monkeypatch):
    start()(1)
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", refuse)
    assert [outcome(start(20)) for _ in range(2)] == [(21, "compiled")] * 2


def test_a_process_waits_for_one_that_is_compiling_but_not_for_ever(start, tmp_path, monkeypatch):
    start()(1)
    (index,), (lock,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.lock")
    hidden = index.rename(tmp_path / "hidden")
    with lock.open() as other, monkeypatch.context() as patch:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        patch.setattr(jit, "_LOCK_WAIT_SECONDS", 0)
        assert (outcome(start()), index.exists()) == ((2, "compiled"), False)
        patch.undo()
        patch.setattr(jit, "time", SimpleNamespace(monotonic=int, sleep=lambda _: hidden.rename(index)))
        assert outcome(start()) == (2, "loaded")


def test_a_failed_compilation_keeps_nobody_waiting(start, tmp_path):
    add = start()
    with pytest.raises(numba.TypingError):
        add(None)
    with next(tmp_path.rglob("*.lock")).open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setattr(caching._CacheLocator, "ensure_cache_path", refuse), "Set NUMBA_CACHE_DIR"),
        (lambda patch: patch.delattr(caching.Cache, "_index_key"), "cannot use the cache of numba"),
    ],
    ids=["nothing is writable", "numba has changed"],
)
def test_without_a_cache_it_compiles_and_says_why(start, monkeypatch, change, reason):
    change(monkeypatch)
    with pytest.warns(UserWarning, match=reason):
        assert outcome(start()) == (2, "compiled")
