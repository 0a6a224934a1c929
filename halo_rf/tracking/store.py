"""The store: a SQLite file in `mlruns/`, or the server that MLFLOW_TRACKING_URI names."""

import base64
import json
import os
import re
import shlex
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from pydantic import Field

from halo_rf.config import Settings, UserPath
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.files import validate_format, write_atomically
from halo_rf.logs import suppress_logger
from halo_rf.migrations.stores import (
    ARTIFACT_ROOT,
    ARTIFACT_SCHEME,
    build_database_uri,
    redirect_experiment,
    upgrade_store,
)
from halo_rf.migrations.stores import FORMAT_TAG as FORMAT_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

FORMAT = 3
RUNNER_UP_TAG = "runner_up"  # marks the child runs that the UI's default view hides
_BEST_RUNS_FILTER = f"tags.{RUNNER_UP_TAG} IS NULL"
_SQLITE_PREFIX = "sqlite:///"
_CONNECT_TIMEOUT_SECONDS = 5
# These disable MLflow's telemetry and remote catalog requests, whatever the user's environment.
_FORCED_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default of 7 retries takes four minutes
}
# Packages with internal import cycles that both MLflow and a job's libraries import.
_SHARED_DEPENDENCIES = (
    *("asyncio", "multiprocessing"),
    *("click", "markupsafe", "pandas", "pyarrow", "scipy.sparse", "tqdm", "yaml"),
)
_COLUMN_WIDTHS = {
    "attributes.`Run Name`": 300,
    "metrics.`r2`": 85,
    "metrics.`rmse_dex`": 95,
    "metrics.`rmse`": 95,  # for a target that is not logarithmic
    "attributes.`Dataset`": 200,
    "params.`model.name`": 115,
    "params.`features`": 160,
    "metrics.`r2_err`": 85,
    "metrics.`n_halos`": 90,
    "attributes.`Models`": 250,
}
_import_lock = Lock()
_configuration_lock = Lock()
_configuration_cleanup = ExitStack()
_reference_count = 0


class Tracking(Settings):
    """Where runs are logged: the local store, unless MLFLOW_TRACKING_URI names another."""

    dir: UserPath = Path("mlruns")
    experiment: str = Field(default="halo_rf", min_length=1, max_length=200)

    @property
    def server(self) -> str | None:
        """The URI of the store, or None if the store is a local SQLite file."""
        uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        return uri if uri and not uri.startswith(_SQLITE_PREFIX) else None

    @property
    def database(self) -> Path:
        """The SQLite file of a local store. Its directory also contains the artifacts."""
        uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        if uri.startswith(_SQLITE_PREFIX):
            return Path(unquote(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0])).resolve()
        return self.dir.resolve() / "mlflow.db"


@dataclass(frozen=True)
class Store:
    """An open store. Hold `lock` to create an entity that a concurrent job may also create."""

    uri: str
    client: MlflowClient
    lock: AbstractContextManager[Any]
    database: Path | None = None  # None for a server

    def get_or_create_experiment(self, name: str, *, for_new_runs: bool = True) -> str:
        """Return the ID of the experiment `name`, after adding any missing tags and UI views.

        With `for_new_runs`, a local experiment's artifact location is redirected into the store.
        """
        artifact_location = ARTIFACT_ROOT if self.database else None
        tags = {
            FORMAT_TAG: str(FORMAT),
            # Without this tag the UI opens on the traces page.
            "mlflow.experimentKind": "custom_model_development",
            # The UI loads 100 runs per page, so the children of one search would hide earlier runs.
            "mlflow.sharedViewState.scores": _encode_view("Scores", _BEST_RUNS_FILTER),
            "mlflow.sharedViewState.all": _encode_view("Every subset and trial", ""),
        }
        with self.lock:
            if self.client.get_experiment_by_name(name) is None:
                with suppress_already_exists():
                    self.client.create_experiment(name, artifact_location, tags)
            experiment = self.client.get_experiment_by_name(name)
            assert experiment is not None
            experiment_id = str(experiment.experiment_id)
            setting = Setting("tracking.experiment", Placeholder("NAME"))
            if experiment.lifecycle_stage != "active":
                # A server's URI is already in the environment, and may contain a password.
                prefix = f"MLFLOW_TRACKING_URI={shlex.quote(self.uri)} " if self.database else ""
                raise InputError(
                    t"The experiment {name} was deleted. Log to another with {setting}, or "
                    t"restore it: `{prefix}MLFLOW_DISABLE_TELEMETRY=true mlflow experiments "
                    t"restore --experiment-id {experiment_id}`"
                )
            validate_format("store", int(experiment.tags.get(FORMAT_TAG, FORMAT)), FORMAT)
            for key, value in tags.items():
                if key not in experiment.tags:
                    self.client.set_experiment_tag(experiment_id, key, value)
            is_relative = experiment.artifact_location.startswith(f"{ARTIFACT_SCHEME}:")
            if for_new_runs and self.database and not is_relative:
                redirect_experiment(self.database, experiment_id)
            elif for_new_runs and is_relative and not self.database:
                raise InputError(
                    t"The artifacts of the experiment {name} are in a local store, which is not "
                    t"accessible through the server that MLFLOW_TRACKING_URI names. Log to a new "
                    t"experiment with {setting}, or unset the variable."
                )
        return experiment_id


def _encode_view(name: str, search_filter: str) -> str:
    """Return a saved view of the run list, in the UI's encoding."""
    state = {
        "selectedColumns": list(_COLUMN_WIDTHS),
        "columnOrder": list(_COLUMN_WIDTHS),
        "columnWidths": _COLUMN_WIDTHS,
        "searchFilter": search_filter,
    }
    payload = base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()
    return json.dumps({"name": name, "createdAt": 0, "updatedAt": 0, "state": f"deflate;{payload}"})


def build_runs_url(server_url: str, experiment_id: str) -> str:
    """Return the URL of an experiment's run list, without the credentials in `server_url`."""
    base_url = re.sub(r"//[^/]*@", "//", server_url).rstrip("/")
    query = "workflowType=machine_learning&viewStateShareKey=scores"
    return f"{base_url}/#/experiments/{experiment_id}/runs?{query}"


@contextmanager
def configure_mlflow() -> Iterator[None]:
    """Disable MLflow's log output and telemetry in a block, and restore both afterwards.

    These are process-wide and the blocks of two threads may overlap, so they are reference-counted.
    """
    global _reference_count
    with _configuration_lock:
        _reference_count += 1
        for name, value in (_DEFAULT_ENVIRONMENT | os.environ | _FORCED_ENVIRONMENT).items():
            if name not in os.environ:
                _configuration_cleanup.callback(os.environ.pop, name, None)
            elif os.environ[name] != value:
                _configuration_cleanup.callback(os.environ.update, {name: os.environ[name]})
            else:
                continue
            os.environ[name] = value
        if _reference_count == 1:
            _configuration_cleanup.enter_context(suppress_logger("mlflow"))
            _configuration_cleanup.enter_context(suppress_logger("alembic"))
    try:
        yield
    finally:
        with _configuration_lock:
            _reference_count -= 1
            if _reference_count == 0:
                _configuration_cleanup.close()


def import_shared_dependencies() -> None:
    """Import the packages that MLflow shares with a job. Call before starting a logging thread.

    If two threads import a package with internal import cycles concurrently, Python breaks the
    deadlock by returning a partially initialized module to one of them.
    """
    for module_name in _SHARED_DEPENDENCIES:
        import_module(module_name)


def _import_mlflow() -> None:
    """Import MLflow in one thread at a time. See `import_shared_dependencies`."""
    with _import_lock:
        import_module("mlflow.store.tracking.sqlalchemy_store")


@contextmanager
def open_store(tracking: Tracking, create: bool = True) -> Iterator[Store]:
    """Yield `connect_store(tracking, create)`, with MLflow configured and its errors translated."""
    with configure_mlflow(), translate_store_errors(tracking):
        yield connect_store(tracking, create)


def connect_store(tracking: Tracking, create: bool = True) -> Store:
    """Return the store, upgraded if necessary. Call within `configure_mlflow`.

    A missing local store is created if `create` is true, and otherwise raises InputError.
    """
    _import_mlflow()
    if tracking.server:
        return _connect_server(tracking.server)
    return _connect_database(tracking.database, create)


@contextmanager
def translate_store_errors(tracking: Tracking) -> Iterator[None]:
    """Convert MLflow and database exceptions in the block to a one-line InputError."""
    _import_mlflow()
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        location = "MLFLOW_TRACKING_URI" if tracking.server else tracking.database
        message = f"The MLflow store at {location} reports: {_get_driver_message(error)}"
        if "readonly" in message:
            message += ". Copy it to a writable directory."
        raise InputError(message) from None


def _get_driver_message(error: BaseException) -> str:
    """Return the first line of the database driver's exception, or else of `error`."""
    cause: BaseException | None = error
    while cause and not hasattr(cause, "orig"):  # SQLAlchemy's attribute for the driver's exception
        cause = cause.__cause__ or cause.__context__
    return str(getattr(cause, "orig", error)).strip().partition("\n")[0]


@contextmanager
def suppress_already_exists() -> Iterator[None]:
    """Ignore the error from creating an entity that exists, as it may after a race."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _connect_server(uri: str) -> Store:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    if uri.startswith(("http://", "https://")):
        # Use MLflow's HTTP client, so that its proxy and certificate settings apply.
        try:
            host = get_default_host_creds(uri)
            http_request(host, "/health", "GET", max_retries=0, timeout=_CONNECT_TIMEOUT_SECONDS)
        except MlflowException:
            address = urlsplit(uri).netloc.rpartition("@")[2]  # without credentials
            raise InputError(
                f"No MLflow server responds at {address}, the host in MLFLOW_TRACKING_URI. Start "
                "the server, or unset the variable to use the local store."
            ) from None
    try:
        return Store(uri, MlflowClient(uri, uri), nullcontext())
    except ModuleNotFoundError as error:
        raise InputError(
            f"The database in MLFLOW_TRACKING_URI requires the driver {error.name}, which is not "
            "installed. Install it, or unset the variable to use the local store."
        ) from None


def _connect_database(database: Path, create: bool) -> Store:
    from filelock import FileLock
    from mlflow import MlflowClient
    from mlflow.store.artifact.artifact_repository_registry import (
        get_registered_artifact_repositories,
    )

    if ARTIFACT_SCHEME not in get_registered_artifact_repositories():
        raise InputError(
            f"MLflow has no plugin for the URI scheme {ARTIFACT_SCHEME}, because halo-rf's entry "
            "point is not installed. Reinstall halo-rf: in a checkout, `pip install -e .`."
        )
    lock = FileLock(database.with_suffix(".lock"))
    if not _is_initialized(database):
        if not create:
            raise InputError(
                t"There is no MLflow store at {database}. Set "
                t"{Setting('tracking.dir', Placeholder('DIR'))} to the directory to which the run "
                t"was logged."
            )
        database.parent.mkdir(parents=True, exist_ok=True)
        with lock:
            if not _is_initialized(database):
                create_database(database)
    upgrade_store(database, lock, FORMAT)
    uri = build_database_uri(database)
    return Store(uri, MlflowClient(uri, uri), lock, database)


def _is_initialized(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0  # SQLite creates an empty file on connection


def create_database(database: Path) -> None:
    """Create an empty store atomically, since an interrupted MLflow migration is unrecoverable."""
    with configure_mlflow(), write_atomically(database) as temporary_path:
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        SqlAlchemyStore(build_database_uri(temporary_path), ARTIFACT_ROOT).engine.dispose()
