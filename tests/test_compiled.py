import os
import subprocess
import sys

import numpy as np
import pytest
import xxhash

from paceline.compiled.hashing import hash_text
from paceline.compiled.keyed import centred_array, draw, key_for, permutation, rank_of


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
    script = "from paceline.compiled.keyed import *; mix(key_for(1)); print(len(mix.stats.cache_hits))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert hits == ["0\n", "1\n"]
