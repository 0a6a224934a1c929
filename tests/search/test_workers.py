import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR
from threadpoolctl import threadpool_info

from halo_rf.errors import InputError
from halo_rf.search import workers
from halo_rf.search.efs import search_subsets
from halo_rf.search.workers import Parallel, start_workers
from tests.search.factories import make_forest, make_halos, make_smooth

LONG_SEARCH_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process ignores SIGINT
import pathlib, sys
import numpy as np, pandas as pd
from halo_rf.models.estimators import resolve_estimator
from halo_rf.search.efs import search_subsets

x = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 8))).add_prefix("f")
y = x.sum(axis=1).to_numpy()
forest = resolve_estimator("forest", n_estimators=100).build(0)
result = search_subsets(x, y, forest, checkpoint_directory=pathlib.Path(sys.argv[1]))
print(result.resumed_batch_count, result.table.to_csv(), sep="\\n")
"""


def make_dask_settings(address):
    return Parallel(backend="dask", address=address)


def start_loopback_cluster(worker_count):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )


@pytest.mark.parametrize("config", [{"backend": "dask"}, {"address": "tcp://127.0.0.1:1"}])
def test_parallel_requires_dask_backend_and_address_together(config):
    with pytest.raises(InputError, match=r"set parallel\.(address|backend)="):
        Parallel.parse(config, "parallel")


def test_start_workers_does_not_oversubscribe_cpus():
    assert Parallel(workers=1).thread_count == 1
    assert Parallel(workers=100_000).thread_count == Parallel().thread_count
    with start_workers(Parallel()) as run_jobs:
        for pools in run_jobs([threadpool_info] * 2):
            assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} <= {1}


def test_runner_limits_pending_jobs_for_slow_consumer():
    started_jobs = []
    with start_workers(Parallel(workers=2)) as run_jobs:
        results = run_jobs(lambda: started_jobs.append(None) for _ in range(10_000))
        next(results)
        time.sleep(0.1)
    assert len(started_jobs) <= 2 * workers.MAX_PENDING_JOBS_PER_WORKER


def test_start_workers_reports_missing_dask_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    parallel = make_dask_settings("tcp://127.0.0.1:1")
    with pytest.raises(InputError, match=r".\[dask\]"), start_workers(parallel):
        pass


def test_start_workers_reports_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        parallel = make_dask_settings(f"tcp://127.0.0.1:{non_listening_socket.getsockname()[1]}")
        with pytest.raises(InputError, match="Cannot connect to a Dask"), start_workers(parallel):
            pass


@pytest.mark.slow
def test_start_workers_reports_scheduler_without_workers(monkeypatch):
    monkeypatch.setattr(workers, "WORKER_TIMEOUT_SECONDS", 0.2)
    with (
        start_loopback_cluster(0) as cluster,
        pytest.raises(InputError, match="no workers"),
        start_workers(make_dask_settings(cluster.scheduler_address)),
    ):
        pass


@pytest.mark.slow
def test_dask_search_matches_threads_after_worker_is_killed():
    import psutil

    x, y = make_halos(3000, 8)
    narrow_x, forest, smooth = x[["sm1", "sm2"]], make_forest(), make_smooth()
    with start_loopback_cluster(2) as cluster:
        parallel = make_dask_settings(cluster.scheduler_address)
        processes_to_kill = [psutil.Process(cluster.workers[0].pid)]

        def kill_worker(task, done, total):
            if done > total / 4 and processes_to_kill:
                processes_to_kill.pop().kill()

        forest_result = search_subsets(x, y, forest, parallel=parallel, progress=kill_worker)
        smooth_result = search_subsets(narrow_x, y, smooth, parallel=parallel)
        with pytest.warns(ConvergenceWarning):
            search_subsets(x[["sm1"]], y, SVR(max_iter=2), parallel=parallel)
        assert not processes_to_kill and cluster.scheduler.n_tasks > 50
    for actual, columns, estimator in (forest_result, x, forest), (smooth_result, narrow_x, smooth):
        expected = search_subsets(columns, y, estimator)
        pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)


@pytest.mark.slow
def test_dask_search_reports_lost_scheduler():
    x, y = make_halos(3000, 8)
    with start_loopback_cluster(1) as cluster:

        def close_cluster(task, done, total):
            if done:
                cluster.close()

        parallel = make_dask_settings(cluster.scheduler_address)
        with pytest.raises(InputError, match="lost its scheduler"):
            search_subsets(x, y, make_forest(), parallel=parallel, progress=close_cluster)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_search_resumes_after_signal_with_identical_table(tmp_path, signal_number):
    command = [sys.executable, "-c", LONG_SEARCH_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("*/[0-9]*.npz")):
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    resumed_output, uninterrupted_output = (
        subprocess.check_output(command, text=True).splitlines() for _ in range(2)
    )
    assert int(resumed_output[0]) > 0 == int(uninterrupted_output[0])
    assert resumed_output[1:] == uninterrupted_output[1:]
