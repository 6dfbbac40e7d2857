import os
import sys

import pytest
import s3_server

# A test that names a bucket by mistake must not reach beyond this machine.
os.environ |= s3_server.VARIABLES | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
os.environ.pop("AWS_ENDPOINT_URL_S3", None)

# These would otherwise report their use to their makers.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

pytest_plugins = ["quick"]
pytest.register_assert_rewrite("support")

from shop import as_csv, shop  # noqa: E402
from support import synthetic_lines, train, write  # noqa: E402


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a job's file puts its folder on the path, where its neighbours would shadow another test's modules."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """1,050 synthetic rows in three uneven files: ten whole batches of 100 and a short one."""
    folder, lines = tmp_path_factory.mktemp("rows"), synthetic_lines(1050)
    for number, part in enumerate([lines[:700], lines[700:707], lines[707:]]):
        write(folder / f"part-{number}.tsv", part)
    return folder


@pytest.fixture(scope="session")
def unseen_rows(tmp_path_factory):
    return write(tmp_path_factory.mktemp("unseen") / "test.tsv", synthetic_lines(301, seed=1))


@pytest.fixture(scope="session")
def trained(rows, unseen_rows, tmp_path_factory):
    """A finished run that tests only read."""
    run = tmp_path_factory.mktemp("trained") / "run"
    train(rows, run, test=unseen_rows, epochs=2, checkpoint_every=5)
    return run


@pytest.fixture(scope="session")
def shop_log(tmp_path_factory):
    return as_csv(shop(1500), tmp_path_factory.mktemp("shop") / "log.csv")


def pytest_runtest_setup(item):
    if item.get_closest_marker("models") and item.config.getoption("markexpr") != "models":
        pytest.skip("it downloads a model, so only `make test-models` runs it")
