import pytest
from hosts import site_in
from watching import Watched


@pytest.fixture
def site(tmp_path):
    with site_in(tmp_path) as site:
        yield site


@pytest.fixture
def run(tmp_path, rows):
    return Watched(tmp_path / "run", rows)
