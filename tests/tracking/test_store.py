"""Local stores, tracking servers and PostgreSQL, and MLflow's process-wide settings."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

import halo_rf
from halo_rf.errors import InputError
from halo_rf.tracking.store import Tracking, configure_mlflow, open_store
from tests.cli_helpers import (
    LINEAR_MODEL,
    QUICK,
    SMALL,
    TUNE_GRID,
    find_free_port,
    list_runs,
    open_client,
    parse_run_id,
    read_metrics,
    run_subprocess,
    wait_until,
)

LOG_SCRIPT = """
import logging, os
import halo_rf

def get_global_state():
    logger_states = []
    for logger in map(logging.getLogger, ["", "mlflow", "alembic", "sqlalchemy.engine"]):
        handlers = [handler for handler in logger.handlers if type(handler) != logging.NullHandler]
        logger_states.append((logger.level, logger.propagate, handlers))
    return dict(os.environ), logger_states

logging.basicConfig(level=logging.INFO)
sample = halo_rf.select_sample(halo_rf.load_catalog(scale=0.03))
model = halo_rf.fit(sample, [1], "linear")
expected = get_global_state()
halo_rf.load_model(halo_rf.log(model))
assert get_global_state() == expected
"""


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_relocated_store_resolves_artifacts_and_models(cli, relocate):
    cli("train", *QUICK, "out=o")
    metrics, destination = read_metrics("o"), Path("spaces and é", "runs")
    run_id = metrics["run_id"]
    relocate("mlruns", destination)
    shutil.rmtree("mlruns/artifacts", ignore_errors=True)
    model = halo_rf.load_model(metrics["model_uri"], destination)
    assert model.card.features == ("sm1", "sm2", "sm7")
    client = open_client(destination)
    assert "metrics.json" in {file.path for file in client.list_artifacts(run_id)}
    (version,) = client.search_model_versions()
    source = client.get_model_version_download_uri(version.name, version.version)
    assert source == f"halo-rf:/artifacts/{run_id}/artifacts/model"

    cli("train", f"rerun={run_id}", f"tracking.dir={destination}", "out=rerun")
    assert read_metrics("rerun")["r2"] == metrics["r2"]
    assert not Path("mlruns/artifacts").exists()


@pytest.mark.parametrize("location", ["mlruns/7", "external", "mlflow-artifacts:/7"])
def test_foreign_experiment_writes_new_runs_to_store(cli, location):
    open_client().create_experiment("foreign", location)
    run_id = parse_run_id(cli("train", *LINEAR_MODEL, "tracking.experiment=foreign"))
    assert open_client().get_run(run_id).info.artifact_uri.startswith("halo-rf:/artifacts/")
    assert Path("mlruns/artifacts", run_id, "artifacts/metrics.json").is_file()
    assert not Path(location).exists()


def test_foreign_experiment_preserves_existing_artifacts(cli):
    client = open_client()
    experiment_id = client.create_experiment("foreign", "mlruns/7")
    run_id = client.create_run(experiment_id).info.run_id
    client.log_text(run_id, "logged through MLflow", "note.txt")
    with open_store(Tracking()) as store:
        store.get_or_create_experiment("foreign", for_new_runs=False)
        assert client.get_experiment(experiment_id).artifact_location.endswith("mlruns/7")
        store.get_or_create_experiment("foreign")
    shutil.move("mlruns", "moved")
    assert [file.path for file in open_client("moved").list_artifacts(run_id)] == ["note.txt"]


def test_open_store_requires_artifact_plugin(cli, monkeypatch):
    from mlflow.store.artifact import artifact_repository_registry as registry

    monkeypatch.delitem(registry.get_registered_artifact_repositories(), "halo-rf")
    with pytest.raises(InputError, match="Reinstall halo-rf"):
        open_client()


@pytest.mark.slow
def test_deleted_experiment_error_contains_restore_command(cli):
    override = "tracking.dir=my runs"
    cli("train", *LINEAR_MODEL, override)
    open_client("my runs").delete_experiment("1")
    command = cli.assert_input_error("train", *LINEAR_MODEL, override).split("`")[1]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": search_path})
    cli("train", *LINEAR_MODEL, override)
    assert len(list_runs("my runs")) == 2
    assert not Path("mlflow.db").exists()


def test_corrupt_database_is_reported_and_unchanged(cli):
    Path("mlruns/mlflow.db").write_text("not a database" * 100)
    assert "mlflow.db" in cli.assert_input_error("train", *QUICK)
    assert Path("mlruns/mlflow.db").read_text() == "not a database" * 100


def test_unreachable_server_error_omits_password(cli, monkeypatch):
    address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@{address}")
    message = cli.assert_input_error("train", *QUICK)
    assert f"No MLflow server responds at {address}" in message
    assert "secret" not in message


@pytest.mark.slow
def test_commands_support_tracking_server(cli, tracking_server):
    run_id = parse_run_id(run_subprocess("train", *QUICK, "out=o", cwd=".").stdout)
    cli("predict", *SMALL, f"model_uri={read_metrics('o')['model_uri']}")
    cli("train", f"rerun={run_id}")
    cli("efs", *QUICK)
    cli("tune", *QUICK, *TUNE_GRID)
    cli("compare", *QUICK)
    cli("paper", *QUICK, "parts=[table3,fig2]")
    assert f"{tracking_server}/#/experiments/" in cli("ui")
    message = cli.assert_input_error("train", *LINEAR_MODEL, "tracking.experiment=Default")
    assert "in a local store" in message
    commands = {run.data.tags["command"] for run in list_runs() if run.info.status == "FINISHED"}
    assert commands == {"train", "efs", "tune", "compare", "paper"}
    assert not Path("mlruns/artifacts").exists()


@pytest.fixture
def postgres(monkeypatch):
    """A temporary PostgreSQL server on loopback, which is set as MLFLOW_TRACKING_URI."""
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not initdb_paths:
        pytest.skip("PostgreSQL is not installed")
    initdb = initdb_paths[-1]
    user = "nobody" if os.getuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        command = [initdb, "-D", directory, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True, user=user)
        address = ["-h", "127.0.0.1", "-p", str(port := find_free_port())]
        command = [initdb.with_name("postgres"), "-D", directory, *address, "-k", "", "-F"]
        probe_command = [initdb.with_name("pg_isready"), "-q", "-U", "test", *address]
        with subprocess.Popen(
            command, cwd=directory, stderr=subprocess.DEVNULL, user=user
        ) as server:
            try:
                wait_until(lambda: subprocess.run(probe_command).returncode == 0)
                uri = f"postgresql+psycopg2://test:secret@127.0.0.1:{port}/postgres"
                monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
                yield
            finally:
                server.send_signal(signal.SIGINT)  # does not wait for open connections


@pytest.mark.slow
def test_postgres_accepts_long_names(cli, postgres):
    cli("train", "dataset.scale=0.2", "model=linear", "features.top=60", "out=o")
    assert len(halo_rf.load_model(read_metrics("o")["model_uri"]).card.features) == 60
    halos = pd.read_csv("o/sample.csv").rename(columns={"sm1": "a" * 300, "sm2": "b" * 300})
    halos.to_csv("halos.csv", index=False)
    columns = f"features.columns=[{'a' * 300},{'b' * 300}]"
    cli("efs", "dataset=halos", "dataset.path=halos.csv", columns, "model.n_estimators=4")
    cli("train", "dataset=halos", "dataset.path=halos.csv", columns, "model.n_estimators=4")
    assert [run.info.status for run in list_runs()] == ["FINISHED"] * 6

    open_client().create_experiment("long_path", f"{Path.cwd()}/".ljust(230, "x"))
    message = cli.assert_input_error("train", *LINEAR_MODEL, "tracking.experiment=long_path")
    assert "value too long" in message
    assert "secret" not in message


@pytest.mark.slow
def test_log_preserves_environment_and_loggers(cli):
    environment = {key: value for key, value in os.environ.items() if "MLFLOW" not in key}
    environment["DO_NOT_TRACK"] = "true"  # disables telemetry even if this test fails
    process = subprocess.run(
        [sys.executable, "-c", LOG_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_open_store_disables_telemetry_temporarily(cli, monkeypatch):
    open_client()  # imports MLflow without a telemetry client
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    with open_store(Tracking()):
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "false"


def test_configure_mlflow_supports_overlapping_blocks(monkeypatch):
    monkeypatch.delenv("MLFLOW_CONFIGURE_LOGGING", raising=False)
    with ExitStack() as second_block:
        with configure_mlflow():
            second_block.enter_context(configure_mlflow())
        assert os.environ["MLFLOW_CONFIGURE_LOGGING"] == "false"
    assert "MLFLOW_CONFIGURE_LOGGING" not in os.environ
