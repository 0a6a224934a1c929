"""Only `fetch` opens a connection to a non-loopback address."""

import os
import subprocess
import sys

import pytest

from tests.cli_helpers import (
    HALO_RF,
    QUICK,
    SMALL,
    TUNE_GRID,
    run_subprocess,
    start_background_process,
    write_survey,
)

# A sitecustomize module for every process under test. It logs and blocks non-loopback access.
AUDIT_HOOK_SOURCE = """
import os, sys

def block_remote_access(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "localhost"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with open(os.environ["ACCESS_LOG"], "a") as log:
            print(event, host, file=log)
        raise OSError(f"{host} is not a loopback address")

sys.addaudithook(block_remote_access)
"""


@pytest.fixture
def audited_environment(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)
    (tmp_path / "access.log").touch()
    # MLflow disables telemetry under pytest and in CI, so omit the variables that indicate either.
    environment = {name: os.environ[name] for name in ("PATH", "HALO_RF_CACHE")}
    paths = {"HOME": tmp_path, "PYTHONPATH": tmp_path, "ACCESS_LOG": tmp_path / "access.log"}
    return environment | {name: str(path) for name, path in paths.items()}


def test_audit_hook_blocks_and_logs_remote_lookup(audited_environment, tmp_path):
    script = "import sys; sys.audit('socket.getaddrinfo', 'remote')"  # creates no socket
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, env=audited_environment, capture_output=True).returncode
    assert "remote" in (tmp_path / "access.log").read_text()


@pytest.mark.slow
def test_commands_access_only_loopback(audited_environment, tmp_path):
    write_survey(tmp_path / "survey.csv")
    for command in (
        ["sample", *SMALL],
        ["train", *QUICK],
        ["efs", *QUICK],
        ["tune", *QUICK, *TUNE_GRID],
        ["paper", *QUICK, *TUNE_GRID],
        ["compare", *QUICK],
        ["groups", "dataset.path=survey.csv"],
        ["predict", *SMALL, "model_uri=models:/mock-paper-200m-sm1_sm2_sm7/1"],
    ):
        process = run_subprocess(*command, cwd=tmp_path, env=audited_environment)
        assert [line for line in process.stderr.splitlines() if not line.endswith(" left")] == []
    with start_background_process(*HALO_RF, "ui", cwd=tmp_path, env=audited_environment) as server:
        assert server.stdout.readline().startswith("http://127.0.0.1:")
        server.terminate()
        server.wait(timeout=60)
    assert (tmp_path / "access.log").read_text() == ""
