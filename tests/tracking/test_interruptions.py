"""Concurrent jobs, and jobs that are terminated by signals."""

import os
import random
import signal
import time
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest

import halo_rf
from tests.cli_helpers import (
    HALO_RF,
    LINEAR_MODEL,
    QUICK,
    list_runs,
    open_client,
    run_subprocess,
    start_background_process,
    wait_until,
)

pytestmark = pytest.mark.slow
ROUND_COUNT = int(os.environ.get("HALO_RF_TEST_ROUNDS", "3"))


@pytest.mark.parametrize("attempt", range(ROUND_COUNT))
def test_concurrent_jobs_initialize_new_store(tmp_path, attempt):
    command = (*HALO_RF, "train", *LINEAR_MODEL)
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(start_background_process(*command, cwd=tmp_path)) for _ in range(4)
        ]
        errors = [job.communicate(timeout=600)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * 4, errors
    assert [run.info.status for run in list_runs(tmp_path / "mlruns")] == ["FINISHED"] * 4
    versions = open_client(tmp_path / "mlruns").search_model_versions()
    assert sorted(int(version.version) for version in versions) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("signal_number", "sweep_arguments", "run_count"),
    [
        (signal.SIGINT, (), 1),
        (signal.SIGTERM, (), 1),
        (signal.SIGTERM, ("-m", "seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), 2),
        (signal.SIGTERM, ("-m", "seed=0", "hydra/launcher=submitit_local"), 1),
    ],
)
def test_signal_stops_search_and_marks_runs_killed(
    tmp_path, signal_number, sweep_arguments, run_count
):
    store, environment = tmp_path / "mlruns", os.environ | {"HALO_RF_CACHE": f"{tmp_path}/cache"}
    with start_background_process(
        *HALO_RF, "efs", "features.top=16", *sweep_arguments, cwd=tmp_path, env=environment
    ) as job:
        wait_until(lambda: list((tmp_path / "cache").glob("searches/*/*")))  # the first checkpoint
        wait_until(lambda: (store / "mlflow.db").exists() and len(list_runs(store)) == run_count)
        job.send_signal(signal_number)
        job.wait(timeout=60)  # much shorter than the full search
        wait_until(lambda: not is_process_group_alive(job.pid), timeout=30)
        message = job.stderr.read()
    assert job.returncode == 128 + signal_number
    assert f"Stopped by {signal_number.name}." in message
    assert "Traceback" not in message
    assert [run.info.status for run in list_runs(store)] == ["KILLED"] * run_count


def is_process_group_alive(group_id):
    for process in psutil.process_iter(["status"]):
        try:
            is_zombie = process.info["status"] == psutil.STATUS_ZOMBIE
            if os.getpgid(process.pid) == group_id and not is_zombie:
                return True
        except ProcessLookupError:
            continue
    return False


def test_random_sigkill_preserves_finished_runs(tmp_path):
    arguments, store = ("efs", *QUICK, "out=o"), tmp_path / "mlruns"
    run_subprocess(*arguments, "tracking.dir=warmup", cwd=tmp_path)
    start_time = time.monotonic()
    run_subprocess(*arguments, "tracking.dir=timed", cwd=tmp_path)
    duration, expected = time.monotonic() - start_time, pd.read_csv(tmp_path / "o" / "efs.csv")

    rng, previous_ids = random.Random(0), set()
    for _ in range(20):
        with start_background_process(*HALO_RF, *arguments, cwd=tmp_path):
            time.sleep(rng.uniform(0.2, 1) * duration)
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "o" / "efs.csv"), expected)
        if (store / "mlflow.db").exists():
            runs = list_runs(store)
            finished_ids = {run.info.run_id for run in runs if run.info.status == "FINISHED"}
            assert finished_ids >= previous_ids
            previous_ids = finished_ids

    # Under load, no random kill may occur during an active run, so this kill waits for one.
    environment = os.environ | {"HALO_RF_CACHE": f"{tmp_path}/cache"}
    with start_background_process(
        *HALO_RF, "efs", "features.top=16", cwd=tmp_path, env=environment
    ):
        wait_until(lambda: list((tmp_path / "cache").glob("searches/*/*")))
        wait_until(lambda: (store / "mlflow.db").exists())
        wait_until(lambda: "RUNNING" in {run.info.status for run in list_runs(store)})

    run_subprocess(*arguments, cwd=tmp_path)
    client, runs = open_client(store), list_runs(store)
    assert "RUNNING" in {run.info.status for run in runs}
    for run in [run for run in runs if run.info.status == "FINISHED"]:
        if "mlflow.parentRunId" in run.data.tags:
            assert "r2" in run.data.metrics
        else:
            assert "efs.csv" in {file.path for file in client.list_artifacts(run.info.run_id)}
    for version in client.search_model_versions():
        model = halo_rf.load_model(f"models:/{version.name}/{version.version}", store)
        assert model.card.name == version.name
