import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import halo_rf

# Set before collection, which imports MLflow: its telemetry starts at import.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Isolate the tests from the user's cache, tracking server and TNG key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALO_RF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("TNG_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real catalogues, which may not be redistributed."""
    directory = os.environ.get("HALO_RF_TEST_DATA")
    if not directory:
        pytest.skip("HALO_RF_TEST_DATA is not set")
    assert Path(directory).is_dir(), f"HALO_RF_TEST_DATA={directory} is not a directory"
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def excerpt_path(real_data):
    return real_data / "TNG100-1-excerpt" / "output"


@pytest.fixture(scope="session")
def small_mock():
    return halo_rf.load_catalog("mock", scale=0.05)


@pytest.fixture(scope="session")
def excerpt(excerpt_path):
    return halo_rf.load_catalog("tng100", path=excerpt_path)


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """An empty database, which most tests copy, since MLflow's migrations take seconds."""
    from halo_rf.tracking.store import create_database

    database = tmp_path_factory.mktemp("template") / "mlflow.db"
    create_database(database)
    return database


@pytest.fixture
def cli(tmp_path, empty_store, monkeypatch, capsys):
    """A runner of commands in this process, in an empty directory."""
    from tests.cli_helpers import Cli

    (tmp_path / "mlruns").mkdir()
    shutil.copy(empty_store, tmp_path / "mlruns")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    handler = signal.getsignal(signal.SIGTERM)
    yield Cli(capsys)
    signal.signal(signal.SIGTERM, handler)
