"""Upgrade a local store: MLflow's schema, and the absolute artifact paths of formats 1 and 2."""

import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.files import validate_format, write_atomically

FORMAT_TAG = "halo_rf.format"
ARTIFACT_SCHEME = "halo-rf"
ARTIFACT_ROOT = f"{ARTIFACT_SCHEME}:/artifacts"
_RELATIVE_URI_FORMAT = 3  # the first format with store-relative artifact URIs
_DIRECTORY_TAG = "halo_rf.folder"  # format 2: the store's directory when it was last opened
_BUSY_TIMEOUT_SECONDS = 60
_DIRECTORY_SETTING = Setting("tracking.dir", Placeholder("DIR"))
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# MLflow's layout of the artifacts of a run or of a logged model.
_ARTIFACT_PATH = re.compile(r"(?P<root>.*)/(?P<id>(?:m-)?[0-9a-f]{32})/artifacts(?P<suffix>/.*)?")


def upgrade_store(database: Path, lock: AbstractContextManager[Any], latest_format: int) -> None:
    """Upgrade `database` under `lock`, unless it is current. A later version raises InputError."""
    old_revision, has_absolute_paths = _find_pending_upgrades(database, latest_format)
    if not (old_revision or has_absolute_paths):
        return
    if not (os.access(database, os.W_OK) and os.access(database.parent, os.W_OK)):
        with _open_connection(database) as connection:
            if not (old_revision or _find_former_directories(connection, database.parent)):
                return  # its absolute paths are still valid, so it can be read
        raise InputError(
            t"The MLflow store at {database} must be upgraded, but is read-only. Copy it to a "
            t"writable directory, and pass that as {_DIRECTORY_SETTING}."
        )
    with lock:
        # Another process may have upgraded it while this one waited for the lock.
        old_revision, has_absolute_paths = _find_pending_upgrades(database, latest_format)
        if old_revision:
            _upgrade_schema(database, old_revision)
        if has_absolute_paths:
            _upgrade_uris(database)


def redirect_experiment(database: Path, experiment_id: str) -> None:
    """Make an experiment that another tool created write its future artifacts to the store.

    MLflow has no API for this. The experiment's existing files are not moved.
    """
    with _open_connection(database) as connection:
        connection.execute("BEGIN IMMEDIATE")
        connection.execute(
            "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
            (ARTIFACT_ROOT, experiment_id),
        )
        for table, column in ("runs", "artifact_uri"), ("logged_models", "artifact_location"):
            query = f"SELECT rowid, {column} FROM {table} WHERE experiment_id = ?"
            for row_id, uri in connection.execute(query, (experiment_id,)).fetchall():
                if (path := _parse_local_path(uri)) and path.is_relative_to(database.parent):
                    connection.execute(
                        f"UPDATE {table} SET {column} = ? WHERE rowid = ?",
                        (_build_artifact_uri(path.relative_to(database.parent)), row_id),
                    )


def build_database_uri(database: Path) -> str:
    """Return the SQLAlchemy URI of the SQLite file `database`."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()


@contextmanager
def _open_connection(database: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection that commits if the block succeeds, and otherwise rolls back."""
    connection = sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SECONDS)
    with closing(connection), connection:
        yield connection


def _find_pending_upgrades(database: Path, latest_format: int) -> tuple[str | None, bool]:
    """Return the schema revision if it is outdated, and whether artifact paths are absolute."""
    with _open_connection(database) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        query = "SELECT version_num FROM alembic_version"
        revisions = connection.execute(query).fetchall() if "alembic_version" in tables else []
        if not revisions:
            raise InputError(
                t"{database} is not an MLflow store: it has no schema revision. Specify another "
                t"directory with {_DIRECTORY_SETTING}."
            )
        formats = _read_formats(connection, database) if "experiment_tags" in tables else set()
    validate_format("store", max(formats, default=latest_format), latest_format)
    has_absolute_paths = min(formats, default=latest_format) < _RELATIVE_URI_FORMAT
    revision = str(revisions[0][0])
    if revision == _list_revisions()[0]:
        return None, has_absolute_paths
    if revision not in _list_revisions():
        raise InputError(
            f"The MLflow store at {database} has schema revision {revision}, which a later "
            f"release than the installed MLflow {version('mlflow')} wrote. Upgrade mlflow."
        )
    return revision, has_absolute_paths


def _read_formats(connection: sqlite3.Connection, database: Path) -> set[int]:
    # Format 1 tagged only the experiments that it created, so fall back on the tags of runs.
    for table in "experiment_tags", "tags":
        query = f"SELECT DISTINCT value FROM {table} WHERE key = ?"
        values = [str(value) for (value,) in connection.execute(query, (FORMAT_TAG,))]
        if invalid_values := [value for value in values if not value.isdecimal()]:
            raise InputError(
                f"The tag {FORMAT_TAG} in the MLflow store at {database} must be an integer, "
                f"got {invalid_values[0]!r}."
            )
        if values:
            return set(map(int, values))
    return set()


@cache
def _list_revisions() -> list[str]:
    """Return the installed MLflow's schema revisions, latest first."""
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(files("mlflow") / "store" / "db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]


def _upgrade_schema(database: Path, revision: str) -> None:
    """Upgrade a copy and rename it, since MLflow's migrations are not transactional."""
    from mlflow.store.db.utils import _upgrade_db
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with _open_connection(database) as connection:
        # A write-ahead log of the old file would corrupt the new one.
        connection.execute("PRAGMA journal_mode = DELETE")
        connection.execute("BEGIN IMMEDIATE")  # blocks writers that do not take the file lock
        with write_atomically(database) as temporary_path:
            _copy_database(database, temporary_path)
            uri = build_database_uri(temporary_path)
            engine = SqlAlchemyStore._get_or_create_engine(uri)
            try:
                _upgrade_db(engine)
                SqlAlchemyStore(uri, ARTIFACT_ROOT)  # verifies the schema
            except Exception as error:  # a migration script may raise any type
                reason = str(error).strip().partition("\n")[0]
                raise InputError(
                    f"The MLflow store at {database} could not be upgraded from schema revision "
                    f"{revision}, and is unchanged: {reason}"
                ) from None
            finally:
                SqlAlchemyStore._engine_map.pop(uri).dispose()
            _back_up_database(database, revision)


def _copy_database(database: Path, destination: Path) -> None:
    with _open_connection(database) as source, _open_connection(destination) as target:
        source.backup(target)
    shutil.copymode(database, destination)


def _back_up_database(database: Path, label: str) -> None:
    """Copy `database` to `NAME.LABEL.backup`, numbered if that file exists."""
    labels = (f"{label}-{index}" if index > 1 else label for index in count(1))
    paths = (database.with_name(f"{database.name}.{label}.backup") for label in labels)
    backup_path = next(path for path in paths if not os.path.lexists(path))
    with write_atomically(backup_path) as temporary_path:
        _copy_database(database, temporary_path)


def _upgrade_uris(database: Path) -> None:
    """Replace absolute paths with store-relative URIs, in one transaction."""
    directory = database.parent
    with _open_connection(database) as connection:
        connection.execute("BEGIN IMMEDIATE")
        _back_up_database(database, f"format{min(_read_formats(connection, database))}")
        former_directories = _find_former_directories(connection, directory)
        is_copy = any(os.path.lexists(path / database.name) for path in former_directories)
        store_directories = {directory, *former_directories}
        run_query = """SELECT run_uuid FROM tags WHERE key = :format_tag
            OR key = 'mlflow.parentRunId'
            AND value IN (SELECT run_uuid FROM tags WHERE key = :format_tag)"""
        run_ids = {row[0] for row in connection.execute(run_query, {"format_tag": FORMAT_TAG})}

        @cache
        def convert_path(path: Path) -> str | None:
            if parents := [parent for parent in store_directories if path.is_relative_to(parent)]:
                return _build_artifact_uri(path.relative_to(max(parents)))  # the innermost parent
            # Files outside the store would be shared with its original, or with a future copy.
            match = _ARTIFACT_PATH.fullmatch(str(path))
            if match and (is_copy or match["id"] in run_ids):
                return _import_artifacts(match, directory)
            return None

        for table, column in _URI_COLUMNS:
            query = f"SELECT rowid, {column} FROM {table}"
            for row_id, uri in connection.execute(query).fetchall():
                if not (path := _parse_local_path(uri)):
                    continue
                fallback_uri = ARTIFACT_ROOT if is_copy and table == "experiments" else uri
                connection.execute(
                    f"UPDATE {table} SET {column} = ? WHERE rowid = ?",
                    (convert_path(path) or fallback_uri, row_id),
                )
        connection.execute("DELETE FROM experiment_tags WHERE key = ?", (_DIRECTORY_TAG,))
        connection.execute(
            """INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id)
            SELECT key, :format, experiment_id FROM experiment_tags WHERE key = :format_tag
            UNION SELECT key, :format, experiment_id FROM runs JOIN tags USING (run_uuid)
            WHERE key = :format_tag""",
            {"format": str(_RELATIVE_URI_FORMAT), "format_tag": FORMAT_TAG},
        )


def _find_former_directories(connection: sqlite3.Connection, directory: Path) -> set[Path]:
    """Return the directories from which a store of format 1 or 2 was moved or copied."""
    tag_query = "SELECT experiment_id, value FROM experiment_tags WHERE key = ?"
    formats = dict(connection.execute(tag_query, (FORMAT_TAG,)))
    directory_uris = dict(connection.execute(tag_query, (_DIRECTORY_TAG,))).values()
    directories = {path for uri in directory_uris if (path := _parse_local_path(uri))}
    # Format 1 had no tag for its directory, but used `artifacts`, and `artifacts/0` for Default.
    query = "SELECT experiment_id, artifact_location FROM experiments"
    for experiment_id, uri in connection.execute(query):
        if not (path := _parse_local_path(uri)):
            continue
        if path.name == "artifacts" and formats.get(experiment_id) == "1":
            directories.add(path.parent)
        elif (
            experiment_id == 0
            and path.match("artifacts/0")
            and (directory / "artifacts/0").is_dir()
        ):
            directories.add(path.parent.parent)
    return directories - {directory}


def _import_artifacts(match: re.Match[str], directory: Path) -> str | None:
    """Copy a run's external artifacts into the store at `directory`, and return their new URI."""
    if not Path(match["root"]).is_dir():
        return None  # its file system may be unmounted, so keep the only record of the path
    relative_path = Path("artifacts", match["id"], "artifacts")
    if (source := Path(match["root"], match["id"], "artifacts")).is_dir():
        shutil.copytree(source, directory / relative_path, dirs_exist_ok=True)
    return _build_artifact_uri(Path(f"{relative_path}{match['suffix'] or ''}"))


def _parse_local_path(uri: str | None) -> Path | None:
    if uri and uri.startswith("file:///"):
        return Path(unquote(uri.removeprefix("file://")))
    return Path(uri) if uri and uri.startswith("/") else None


def _build_artifact_uri(relative_path: Path) -> str:
    return f"{ARTIFACT_SCHEME}:/{quote('/'.join(relative_path.parts))}"
