import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli_helpers import find_free_port, is_responding, start_background_process, wait_until


@pytest.fixture
def tracking_server(cli, empty_store, monkeypatch):
    """The URL of an MLflow server on loopback, which is also set as MLFLOW_TRACKING_URI."""
    port, directory = find_free_port(), Path("server").resolve()
    directory.mkdir()
    shutil.copy(empty_store, directory)
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--backend-store-uri", f"sqlite:///{directory}/mlflow.db", "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        (directory / "log").open("w") as log,
        start_background_process(*command, cwd=directory, env=environment, stdout=log, stderr=log),
    ):
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: is_responding(f"{url}/health"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield url
