"""Store-relative artifact URIs, as MLflow's commands resolve them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from halo_rf.tracking.runs import RunMetadata, start_run
from halo_rf.tracking.store import Tracking, open_store
from tests.cli_helpers import LINEAR_MODEL, open_client, read_files, read_metrics

ORIGINAL, COPY = "sqlite:///mlruns/mlflow.db", "sqlite:///copy/mlflow.db"
slow = pytest.mark.slow


def run_python(*arguments, tracking_uri=None):
    environment = os.environ | ({"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {})
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def run_gc(backend_uri, tracking_uri, environment_uri=None):
    options = ["--backend-store-uri", backend_uri] if backend_uri else []
    options += ["--tracking-uri", tracking_uri] if tracking_uri else []
    return run_python("-m", "mlflow", "gc", *options, tracking_uri=environment_uri)


def create_run(experiment_name):
    with open_store(Tracking()) as store:
        metadata = RunMetadata("run", {}, "mock", "123")
        with start_run(store, store.get_or_create_experiment(experiment_name), metadata) as run:
            store.client.log_text(run.id, "text", "note.txt")
    return run.id


@pytest.fixture
def deleted_run_id(cli):
    """A run that is deleted before the copy is made, so both databases permit its removal."""
    run_id = create_run("halo_rf")
    open_client().delete_run(run_id)
    return run_id


@pytest.mark.parametrize("experiment_name", ["halo_rf", pytest.param("Default", marks=slow)])
def test_gc_on_copy_leaves_original_unchanged(cli, experiment_name):
    from mlflow import MlflowClient

    run_id = create_run(experiment_name)
    expected = read_files("mlruns")
    shutil.copytree("mlruns", "copy")
    MlflowClient(f"sqlite:///{Path.cwd()}/copy/mlflow.db").delete_run(run_id)
    result = run_gc(None, None, COPY)
    assert f"{run_id} has been permanently deleted" in result.stdout, result.stderr
    assert not read_files("copy/artifacts")
    assert read_files("mlruns") == expected


@pytest.mark.parametrize(
    ("backend_uri", "tracking_uri", "environment_uri", "is_collected"),
    [
        (COPY, None, ORIGINAL, True),
        pytest.param(COPY, COPY, None, True, marks=slow),
        pytest.param(COPY, ORIGINAL, None, True, marks=slow),
        pytest.param(COPY, COPY, ORIGINAL, True, marks=slow),
        pytest.param(None, ORIGINAL, COPY, True, marks=slow),
        pytest.param(COPY, None, None, False, marks=slow),  # MLflow requires a tracking URI
        pytest.param(None, COPY, None, False, marks=slow),  # MLflow reads runs from ./mlflow.db
    ],
)
def test_gc_deletes_only_in_backend_store(
    deleted_run_id, backend_uri, tracking_uri, environment_uri, is_collected
):
    expected = read_files("mlruns")
    shutil.copytree("mlruns", "copy")
    result = run_gc(backend_uri, tracking_uri, environment_uri)
    assert bool(read_files("copy/artifacts")) != is_collected, result.stderr
    assert read_files("mlruns") == expected


@slow
def test_gc_handles_url_characters_in_directory_name(deleted_run_id):
    expected = read_files("mlruns")
    shutil.copytree("mlruns", "mlrun%73")  # percent-decodes to the original's name
    run_gc(None, None, "sqlite:///mlrun%2573/mlflow.db")
    assert not read_files("mlrun%73/artifacts")
    assert read_files("mlruns") == expected


@slow
def test_gc_rejects_symlink_to_shared_artifacts(deleted_run_id):
    shutil.move("mlruns/artifacts", "shared")
    Path("mlruns/artifacts").symlink_to(Path("shared").resolve())
    shutil.copytree("mlruns", "copy", symlinks=True)
    assert "was not deleted" in run_gc(COPY, COPY).stderr
    assert read_files("shared")
    assert open_client("copy").get_run(deleted_run_id)


def test_delete_rejects_ambiguous_store(deleted_run_id, monkeypatch):
    from mlflow.exceptions import MlflowException
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    shutil.copytree("mlruns", "copy")
    artifact_uri = open_client("copy").get_run(deleted_run_id).info.artifact_uri
    with pytest.raises(MlflowException, match="names no SQLite file"):
        get_artifact_repository(artifact_uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ORIGINAL)
    with pytest.raises(MlflowException, match="exactly one store"):
        get_artifact_repository(artifact_uri).delete_artifacts()
    assert read_files("mlruns/artifacts")
    assert read_files("copy/artifacts")


@pytest.mark.parametrize("uri", ["halo-rf:/../other", "halo-rf:/%2E%2E/other", "halo-rf://a/b"])
def test_repository_rejects_uri_outside_store(cli, uri):
    from mlflow.exceptions import MlflowException
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    with pytest.raises(MlflowException, match="must have the form"):
        get_artifact_repository(uri, tracking_uri=ORIGINAL)


def test_plugin_imports_no_library():
    script = "import sys, halo_rf.tracking.plugin; print(*sys.modules)"
    modules = set(run_python("-c", script).stdout.split())
    assert "halo_rf.tracking.plugin" in modules
    assert not modules & {"mlflow", "numpy", "pydantic", "sqlalchemy"}


@slow
def test_mlflow_loads_model_from_moved_store(cli):
    cli("train", *LINEAR_MODEL, "out=o")
    metrics = read_metrics("o")
    shutil.move("mlruns", "copy")
    script = "import sys, mlflow\nfor uri in sys.argv[1:]: mlflow.pyfunc.load_model(uri)"
    uris = metrics["model_uri"], f"runs:/{metrics['run_id']}/model"
    result = run_python("-c", script, *uris, tracking_uri=COPY)
    assert result.returncode == 0, result.stderr
    assert not Path("mlruns").exists()
