"""Runs that a background thread writes: ordering, errors and final statuses."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from halo_rf.errors import InputError
from halo_rf.tracking import runs
from halo_rf.tracking.bulk_insert import ChildRun
from halo_rf.tracking.runs import RunMetadata, open_run, start_run
from halo_rf.tracking.store import Tracking, open_store
from tests.cli_helpers import QUICK, list_runs, open_client

METADATA = RunMetadata("parent", {"sweep": "s"}, "mock", "123")
TIMEOUT_SECONDS = 60
LIST_PACKAGES_SCRIPT = """
import sys
import halo_rf.tracking.results
from halo_rf.tracking.store import import_shared_dependencies

import_shared_dependencies()
preloaded = set(sys.modules)
import {modules}
print(*(name for name in set(sys.modules) - preloaded if hasattr(sys.modules[name], "__path__")))
"""


def test_open_run_does_not_wait_for_store(cli, monkeypatch):
    is_released, connect_store = threading.Event(), runs.connect_store

    def connect_after_release(tracking):
        assert is_released.wait(TIMEOUT_SECONDS)
        return connect_store(tracking)

    monkeypatch.setattr(runs, "connect_store", connect_after_release)
    with open_run(Tracking(), METADATA) as run:
        run.log({"seed": 1}, {"r2": 0.5, "rmse_dex": float("nan")})
        run.raise_if_failed()
        is_released.set()
    stored_run = open_client().get_run(run.id)
    assert stored_run.info.status == "FINISHED"
    assert (stored_run.data.params, stored_run.data.metrics) == ({"seed": "1"}, {"r2": 0.5})


def test_submit_runs_calls_in_order_on_one_thread(cli):
    calls = []

    def record_call(active_run, index):
        calls.append((index, threading.get_ident()))
        return active_run.id

    with open_run(Tracking(), METADATA) as run:
        futures = [run.submit(record_call, index) for index in range(5)]
    indices, thread_ids = zip(*calls, strict=True)
    assert indices == tuple(range(5))
    assert len(set(thread_ids)) == 1
    assert threading.get_ident() not in thread_ids
    assert {future.result() for future in futures} == {run.id}


def test_log_files_accepts_temporary_files(cli):
    with open_run(Tracking(), METADATA) as run:
        (path := run.temporary_directory / "fig1.pdf").write_text("content")
        run.log_files({"figures/fig1.pdf": path})
    assert not run.temporary_directory.exists()
    (artifact,) = open_client().list_artifacts(run.id, "figures")
    assert artifact.path == "figures/fig1.pdf"


@pytest.mark.parametrize(
    ("error_type", "status"), [(RuntimeError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_job_error_sets_status_and_skips_pending_children(cli, error_type, status):
    with pytest.raises(error_type), open_run(Tracking(), METADATA) as run:
        run.submit(lambda _: run._is_aborted.wait(TIMEOUT_SECONDS))
        run.log({"seed": 1}, {})
        run.add_children([ChildRun("child", {}, {})])
        raise error_type
    (stored_run,) = list_runs()
    assert (stored_run.info.status, stored_run.data.params) == (status, {"seed": "1"})


def test_logging_error_fails_run_and_skips_later_calls(cli):
    with pytest.raises(InputError, match="Changing param"), open_run(Tracking(), METADATA) as run:
        run.log({"seed": 1}, {})
        run.log({"seed": 2}, {})
        run.log({}, {"r2": 0.5})
    with pytest.raises(InputError, match="Changing param"):
        run.raise_if_failed()
    (stored_run,) = list_runs()
    assert (stored_run.info.status, stored_run.data.metrics) == ("FAILED", {})


def test_full_disk_leaves_no_finished_output(cli, monkeypatch, tmp_path):
    def raise_disk_full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("halo_rf.models.storage._compute_checksum", raise_disk_full)
        assert "No space left" in cli.assert_input_error("train", *QUICK, "out=o")
    assert [run.info.status for run in list_runs()] == ["FAILED"]
    assert not open_client().search_model_versions()
    assert not (tmp_path / "o/metrics.json").exists()
    cli("train", *QUICK, "out=o")


def test_children_inherit_metadata_and_preserve_order(cli):
    params, metrics = {"model": {"a (b)": 1}, "k": None}, {"r2": 0.5, "log(M*)": 1}
    with open_run(Tracking(), METADATA) as run:
        run.add_children([ChildRun(letter * 300, params, metrics, {"t": "u"}) for letter in "xy"])
    (parent,) = [stored_run for stored_run in list_runs() if stored_run.info.run_id == run.id]
    children = [stored_run for stored_run in list_runs() if stored_run.info.run_id != run.id]
    assert [child.info.run_name for child in children] == ["y" * 250, "x" * 250]
    for child in children:
        assert child.info.status == "FINISHED"
        assert child.info.artifact_uri == f"halo-rf:/artifacts/{child.info.run_id}/artifacts"
        assert child.data.tags.items() >= {"sweep": "s", "t": "u", runs.PARENT_TAG: run.id}.items()
        assert child.data.params == {"model": "{'a (b)': 1}", "k": "None"}
        assert sorted(child.data.metrics.values()) == [0.5, 1]
        assert child.inputs.to_dictionary() == parent.inputs.to_dictionary()


def test_concurrent_runs_can_insert_same_dataset(cli):
    barrier = threading.Barrier(4)

    def create_run(digest):
        barrier.wait()
        with start_run(store, experiment_id, RunMetadata("run", {}, "mock", digest)):
            pass

    with open_store(Tracking()) as store, ThreadPoolExecutor(4) as pool:
        experiment_id = store.get_or_create_experiment("halo_rf")
        for attempt in range(8):
            list(pool.map(create_run, [str(attempt)] * 4))
    assert [len(run.inputs.dataset_inputs) for run in list_runs()] == [1] * 32


@pytest.mark.slow
def test_shared_dependencies_cover_concurrent_imports():
    def list_new_packages(modules):
        script = LIST_PACKAGES_SCRIPT.format(modules=modules)
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    logging_packages = list_new_packages(
        "mlflow.store.tracking.sqlalchemy_store, mlflow.pyfunc, halo_rf.tracking.pyfunc"
    )
    job_packages = list_new_packages(
        "sklearn.ensemble, skops.io, numba, optuna, matplotlib.figure, jinja2, tabulate"
    )
    shared_packages = {name.partition(".")[0] for name in logging_packages & job_packages}
    # These have no import cycle, or are only ever imported by their top-level name.
    assert shared_packages <= {"html", "http", "packaging", "psutil", "pygments"}
