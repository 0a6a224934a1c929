"""Store-relative artifact URIs: `halo-rf:/PATH` is PATH in the directory of the SQLite file.

A store and its copy hold identical URIs, so a URI must be resolved against the database from which
it was read. MLflow does not always pass that database to the repository.
"""

import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import make_url


class StoreArtifactRepository(LocalArtifactRepository):
    """Artifacts in the directory of a local store. No default directory is ever assumed."""

    def __init__(
        self, artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
    ) -> None:
        # `mlflow gc` passes neither URI, and reads runs from --backend-store-uri whatever the
        # process-wide tracking URI is. So use the only database that it has opened.
        open_databases = _get_open_databases()
        if store_uri := tracking_uri or registry_uri:
            database = _parse_database_path(store_uri)
        elif len(open_databases) == 1:
            (database,) = open_databases
        elif mlflow.is_tracking_uri_set():
            database = _parse_database_path(mlflow.get_tracking_uri())
        else:
            database = None
        if database is None or not database.is_file():
            raise MlflowException.invalid_parameter_value(
                f"The artifact URI {artifact_uri} is relative to a local halo-rf store, but the "
                "tracking URI names no SQLite file. Set "
                "MLFLOW_TRACKING_URI=sqlite:///DIR/mlflow.db, where DIR is the store's directory."
            )
        self._store_directory = database.parent
        self._is_store_unambiguous = bool(tracking_uri) or open_databases == {database}
        directory = self._store_directory / _parse_relative_path(artifact_uri)
        super().__init__(directory.as_uri(), tracking_uri, registry_uri)

    def delete_artifacts(self, artifact_path: str | None = None) -> None:
        """Delete `artifact_path`, unless it may belong to a store other than the URI's."""
        # The base class would percent-decode the path again, and so name another directory.
        path = Path(self.artifact_dir, artifact_path or "")
        if not self._is_store_unambiguous:
            raise MlflowException.invalid_parameter_value(
                f"{path} was not deleted: this process has not opened exactly one store, so the "
                "URI may belong to another. Run `mlflow gc` with the same "
                "sqlite:///DIR/mlflow.db as --backend-store-uri and --tracking-uri."
            )
        if not path.exists():
            return
        if self._store_directory not in path.resolve().parents:
            raise MlflowException.invalid_parameter_value(
                f"{path} was not deleted: it resolves to {path.resolve()}, which is not inside "
                f"{self._store_directory} and may be shared with a copy of the store. If it is "
                "not shared, delete it yourself and run the command again."
            )
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)


def _get_open_databases() -> set[Path | None]:
    """Return the tracking databases that this process has opened; None is not a SQLite file."""
    return {_parse_database_path(uri) for uri in list(SqlAlchemyStore._engine_map)}


def _parse_database_path(store_uri: str) -> Path | None:
    if not store_uri.startswith(("sqlite:", "sqlite+")):
        return None
    database = make_url(store_uri).database
    return Path(database).resolve() if database else None


def _parse_relative_path(artifact_uri: str) -> Path:
    parts = urlsplit(artifact_uri)
    path = Path(unquote(parts.path).lstrip("/"))
    if parts.netloc or ".." in path.parts:
        raise MlflowException.invalid_parameter_value(
            f"The artifact URI {artifact_uri} must have the form halo-rf:/PATH, without `..`."
        )
    return path
