"""Upgrades of a local store's format and of its MLflow schema."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from halo_rf.errors import InputError
from halo_rf.migrations import stores
from halo_rf.tracking.store import FORMAT, Tracking, open_store
from tests.cli_helpers import REPOSITORY, open_client

DATABASE = Path("mlruns/mlflow.db")
OLD_REVISION = "1b5f0d9ad7c1"
RUN_ID = "a" * 32


def execute_query(query, *parameters, database=DATABASE):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def read_store_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.suffix != ".lock")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_uris(database=DATABASE):
    queries = (f"SELECT {column} FROM {table}" for table, column in stores._URI_COLUMNS)
    return [uri for query in queries for (uri,) in execute_query(query, database=database)]


@pytest.fixture(params=[1, 2])
def old_format(request, tmp_path, monkeypatch):
    """Extract a frozen store, which is thereby moved."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(REPOSITORY / f"tests/formats/{request.param}/store.tar.xz") as archive:
        archive.extractall(filter="data")
    return request.param


@pytest.fixture
def unmoved_store(old_format):
    """Make the frozen store's absolute paths name its current directory."""
    ((root,),) = execute_query("SELECT artifact_location FROM experiments WHERE experiment_id = 1")
    uris = root.removesuffix("/artifacts"), DATABASE.parent.resolve().as_uri()
    for table, column in (*stores._URI_COLUMNS, ("experiment_tags", "value")):
        execute_query(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", *uris)


@pytest.fixture(scope="module")
def old_schema_template(tmp_path_factory):
    """A database built by MLflow's migration scripts, up to OLD_REVISION."""
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config
    from mlflow.store.tracking.dbmodels.initial_models import Base
    from sqlalchemy import create_engine

    database = tmp_path_factory.mktemp("old_schema") / "mlflow.db"
    engine = create_engine(f"sqlite:///{database}")
    Base.metadata.create_all(engine)
    engine.dispose()
    command.upgrade(_get_alembic_config(f"sqlite:///{database}"), OLD_REVISION)
    return database


@pytest.fixture
def old_schema(old_schema_template, tmp_path, monkeypatch):
    """A moved store of format 2 at OLD_REVISION, with one run."""
    monkeypatch.chdir(tmp_path)
    (directory := Path("mlruns/artifacts", RUN_ID, "artifacts")).mkdir(parents=True)
    (directory / "note.txt").write_text("text")
    shutil.copy(old_schema_template, DATABASE)
    former_uri = (tmp_path / "former").as_uri()
    execute_query(
        "INSERT INTO experiments (experiment_id, name, artifact_location, lifecycle_stage) "
        "VALUES (1, 'halo_rf', ?, 'active')",
        f"{former_uri}/artifacts",
    )
    for tag in ("halo_rf.format", "2"), ("halo_rf.folder", former_uri):
        execute_query(
            "INSERT INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, 1)", *tag
        )
    execute_query(
        "INSERT INTO runs (run_uuid, experiment_id, artifact_uri, name, user_id, start_time, "
        "status, lifecycle_stage) VALUES (?, 1, ?, 'run', 'user', 1, 'FINISHED', 'active')",
        RUN_ID,
        f"{former_uri}/artifacts/{RUN_ID}/artifacts",
    )
    execute_query("INSERT INTO params (key, value, run_uuid) VALUES ('seed', '7', ?)", RUN_ID)


def test_old_format_is_upgraded_once(old_format):
    old_uris = read_uris()
    client = open_client()
    assert all(uri.startswith("halo-rf:/artifacts") for uri in read_uris())
    tags = client.get_experiment("1").tags
    assert tags["halo_rf.format"] == "3"
    assert "halo_rf.folder" not in tags
    for version in client.search_model_versions():
        assert client.list_artifacts(version.run_id, "model")
    assert read_uris(f"{DATABASE}.format{old_format}.backup") == old_uris
    expected = read_store_files("mlruns")
    open_client()
    assert read_store_files("mlruns") == expected


def test_upgrade_of_copy_leaves_original_unchanged(unmoved_store):
    expected = read_store_files("mlruns")
    shutil.copytree("mlruns", "copy")
    open_client("copy")
    assert all(uri.startswith("halo-rf:/artifacts") for uri in read_uris("copy/mlflow.db"))
    assert read_store_files("mlruns") == expected


@pytest.mark.parametrize("directory", ["mlruns", "copy"])
def test_upgrade_imports_external_artifacts(unmoved_store, directory):
    ((run_id,),) = execute_query("SELECT run_id FROM model_versions LIMIT 1")
    shutil.move(Path("mlruns/artifacts", run_id), Path("external", run_id))
    uri = Path("external", run_id, "artifacts").resolve().as_uri()
    execute_query("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", uri, run_id)
    expected = read_store_files("external")
    shutil.copytree("mlruns", "copy")
    client = open_client(directory)
    assert client.get_run(run_id).info.artifact_uri == f"halo-rf:/artifacts/{run_id}/artifacts"
    assert client.list_artifacts(run_id, "model")
    assert read_store_files("external") == expected


def test_interrupted_format_upgrade_changes_no_row(old_format, monkeypatch):
    expected, build_uri, paths = DATABASE.read_bytes(), stores._build_artifact_uri, []

    def interrupt_fifth_call(path):
        paths.append(path)
        if len(paths) == 5:
            raise KeyboardInterrupt
        return build_uri(path)

    monkeypatch.setattr(stores, "_build_artifact_uri", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        open_client()
    assert DATABASE.read_bytes() == expected
    open_client()
    assert all(uri.startswith("halo-rf:") for uri in read_uris())


def test_read_only_store_opens_unless_moved(unmoved_store, monkeypatch):
    shutil.copytree("mlruns", "copy")
    expected = read_store_files(".")
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK)  # root ignores chmod
    assert open_client().search_model_versions()
    with pytest.raises(InputError, match="read-only"):
        open_client("copy")
    assert read_store_files(".") == expected


def test_foreign_store_is_not_converted(cli):
    execute_query("UPDATE experiments SET artifact_location = ?", str(Path("mlruns/0").resolve()))
    expected = read_store_files("mlruns")
    open_client()
    assert read_store_files("mlruns") == expected


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_old_schema_is_upgraded_with_backup(old_schema, journal_mode):
    execute_query(f"PRAGMA journal_mode = {journal_mode}")
    DATABASE.chmod(0o660)
    (existing_backup := Path(f"{DATABASE}.{OLD_REVISION}.backup")).write_text("existing backup")
    client = open_client()
    assert client.get_run(RUN_ID).data.params == {"seed": "7"}
    assert [file.path for file in client.list_artifacts(RUN_ID)] == ["note.txt"]
    assert DATABASE.stat().st_mode & 0o777 == 0o660
    assert existing_backup.read_text() == "existing backup"
    backup = f"{DATABASE}.{OLD_REVISION}-2.backup"
    assert execute_query("SELECT * FROM alembic_version", database=backup) == [(OLD_REVISION,)]
    assert execute_query("SELECT run_uuid FROM runs", database=backup) == [(RUN_ID,)]


def test_failed_schema_upgrade_leaves_store_unchanged(old_schema, monkeypatch):
    def fail_during_upgrade(engine):
        execute_query("DROP TABLE params", database=engine.url.database)
        raise RuntimeError("script failed")

    expected = read_store_files("mlruns")
    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", fail_during_upgrade)
    with pytest.raises(InputError, match="is unchanged: script failed"):
        open_client()
    assert read_store_files("mlruns") == expected


@pytest.mark.slow
def test_concurrent_processes_upgrade_once(old_schema):
    script = f"""from halo_rf.tracking.store import Tracking, open_store
with open_store(Tracking()) as store: assert store.client.list_artifacts({RUN_ID!r})"""
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(subprocess.check_call, [[sys.executable, "-c", script]] * 3))
    assert len(list(DATABASE.parent.glob("*.backup"))) == 2  # one per upgrade: schema and format


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("UPDATE alembic_version SET version_num = 'ffffffffffff'", "Upgrade mlflow"),
        (f"UPDATE experiment_tags SET value = {FORMAT + 1}", f"has format {FORMAT + 1}"),
        ("UPDATE experiment_tags SET value = 'x'", "must be an integer"),
        ("DROP TABLE alembic_version", "not an MLflow store"),
    ],
)
def test_unknown_version_is_rejected_without_changes(old_schema, query, message):
    execute_query(query)
    expected = read_store_files("mlruns")
    with pytest.raises(InputError, match=message):
        open_client()
    assert read_store_files("mlruns") == expected


def test_empty_database_file_is_initialized(tmp_path):
    (tmp_path / "mlflow.db").touch()
    with open_store(Tracking(dir=tmp_path)) as store:
        assert store.client.get_experiment("0").artifact_location == "halo-rf:/artifacts/0"
