"""Helpers that run `halo-rf` from tests, and read what it stored."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx
import pandas as pd
import pytest

from halo_rf.cli.launch import launch_command
from halo_rf.cli.output import list_files
from halo_rf.tracking.store import Tracking, open_store

REPOSITORY = Path(__file__).resolve().parents[1]
HALO_RF = [sys.executable, "-m", "halo_rf"]
SMALL = ("dataset.scale=0.03",)
QUICK = (*SMALL, "features.ranks=[1,2,7]", "model.n_estimators=8")
QUICK_GRID = (
    "grid.n_estimators=[4,8]",
    "grid.max_depth=[3,null]",
    "grid.min_samples_leaf=[5,10]",
    "grid.min_samples_split=[10]",
)
TUNE_GRID = tuple(f"tune.{override}" for override in QUICK_GRID)
LINEAR_MODEL = (*SMALL, "model=linear", "features=central")


class Cli:
    """Runs commands in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, command, *arguments):
        """Return the command's exit status, stdout and stderr."""
        try:
            status = launch_command(command, list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
        return status, *self.capsys.readouterr()

    def __call__(self, *arguments):
        """Assert that the command succeeds, and return its stdout."""
        status, stdout, stderr = self.run(*arguments)
        assert status == 0, stderr
        return stdout

    def assert_input_error(self, *arguments):
        """Assert that the command fails with a one-line error, and return that line."""
        status, _, stderr = self.run(*arguments)
        assert status == 1
        assert stderr.startswith("Error: ")
        assert stderr.count("\n") == 1, stderr
        return stderr


def run_subprocess(*arguments, cwd, check=True, **options):
    """Run `halo-rf ARGUMENTS` in a new process, and return the CompletedProcess."""
    process = subprocess.run(
        [*HALO_RF, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600, **options
    )
    assert not check or process.returncode == 0, process.stderr
    return process


@contextmanager
def start_background_process(*command, cwd, **options):
    """Yield a Popen of `command` in a new process group, which is killed when the block exits."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(command, cwd=cwd, preexec_fn=_start_session, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _start_session():
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore SIGINT


def wait_until(condition, timeout=180):
    """Poll `condition` until it is true, and fail the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"condition is still false after timeout={timeout} s")
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_responding(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def open_client(store_directory="mlruns"):
    with open_store(Tracking(dir=store_directory), create=False) as store:
        return store.client


def list_runs(store_directory="mlruns"):
    client = open_client(store_directory)
    experiment = client.get_experiment_by_name("halo_rf")
    return client.search_runs([experiment.experiment_id], max_results=5000) if experiment else []


def write_survey(path):
    """Write a mock survey for `groups` as CSV, with the true halo masses in `true_mass`."""
    from halo_rf.constants import LIGHT_KMS
    from halo_rf.finder.mocks import generate_universe_survey
    from halo_rf.finder.survey import compute_ra_dec

    mocks = (generate_universe_survey(index, held_out=True, seed=99) for index in count())
    mock = next(
        mock for mock in mocks if mock.survey.redshift.max() < 0.05 and len(mock.log_mhalo) > 2500
    )
    ra, dec = compute_ra_dec(mock.survey.direction)
    frame = pd.DataFrame(
        {
            "ra": ra,
            "dec": dec,
            "cz": mock.survey.redshift * LIGHT_KMS,
            "stellar_mass": mock.survey.log_mstar,
            "true_mass": mock.log_mhalo,
        }
    )
    frame[frame["cz"] > 700].to_csv(path, index=False)


def read_files(directory):
    """Return the content of each file under `directory`, by its relative name."""
    return {name: path.read_bytes() for name, path in list_files(Path(directory)).items()}


def read_metrics(output_directory):
    return json.loads(Path(output_directory, "metrics.json").read_text())


def parse_run_id(stdout):
    return stdout.rpartition("Run: ")[2].strip()
