"""MLflow runs, and the background thread that writes a run while its job continues.

A run is marked FINISHED only after all of its data has been written.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from halo_rf.targets import HALO_MASS, Target
from halo_rf.tracking.bulk_insert import ChildRun, insert_runs
from halo_rf.tracking.finder_index import update_finder_index
from halo_rf.tracking.store import (
    Store,
    Tracking,
    configure_mlflow,
    connect_store,
    import_shared_dependencies,
    open_store,
    translate_store_errors,
)

SWEEP_TAG = "sweep"
PARENT_TAG = "mlflow.parentRunId"
MAX_NAME_LENGTH = 250  # of a run, param, metric or model; PostgreSQL enforces it
_MAX_PARAM_LENGTH = 6000
_NESTED_KEY = re.compile(r"[\w-]+")
_INVALID_KEY_CHARACTER = re.compile(r"[^\w .-]")


@dataclass(frozen=True)
class RunMetadata:
    """A run's name, and the attributes that its child runs inherit."""

    name: str
    tags: Mapping[str, str]
    dataset: str  # the UI shows it with the first 8 characters of `digest`
    digest: str
    target: Target = HALO_MASS


@dataclass(frozen=True)
class Run:
    """An active run. Its methods write to the store synchronously."""

    store: Store
    experiment_id: str
    id: str
    metadata: RunMetadata
    model_uris: list[str] = field(default_factory=list)  # includes those of child runs

    def log(
        self, params: Mapping[str, Any], metrics: Mapping[str, Any], model_id: str | None = None
    ) -> None:
        """Log `params` under dotted keys, and the finite `metrics`, in one batch.

        Metric keys are renamed for the run's target. `model_id` links them to a logged model.
        """
        from mlflow.entities import Metric, Param

        timestamp = int(time.time() * 1000)
        self.store.client.log_batch(
            self.id,
            metrics=[
                Metric(key, value, timestamp, 0, model_id)
                for key, value in self._normalize_metrics(metrics).items()
            ],
            params=[Param(key, value) for key, value in flatten_params(params).items()],
        )

    def _normalize_metrics(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        metrics = self.metadata.target.rename_keys(metrics)
        # The UI's Compare page plots the metric that was logged first.
        keys = sorted(metrics, key=lambda key: key != "r2")
        return {_sanitize_key(key): float(metrics[key]) for key in keys if isfinite(metrics[key])}

    def log_files(self, files: Mapping[str, Path]) -> None:
        """Copy `files` into the run. The keys are artifact paths, such as `figures/fig1.pdf`."""
        for artifact_path, path in files.items():
            artifact_directory = artifact_path.rpartition("/")[0] or None
            self.store.client.log_artifact(self.id, str(path), artifact_directory)

    @contextmanager
    def start_child(self, child: ChildRun) -> Iterator[Run]:
        """Yield an active nested run in which the data of `child` has been logged."""
        tags = {**self.metadata.tags, **child.tags, PARENT_TAG: self.id}
        metadata = replace(self.metadata, name=child.name, tags=tags)
        with start_run(self.store, self.experiment_id, metadata) as run:
            run.log(child.params, child.metrics)
            yield replace(run, model_uris=self.model_uris)

    def add_children(self, children: Sequence[ChildRun]) -> None:
        """Log `children` as finished nested runs, in order. The UI lists the newest first."""
        if self.store.database:
            runs = [
                ChildRun(
                    child.name[:MAX_NAME_LENGTH],
                    flatten_params(child.params),
                    self._normalize_metrics(child.metrics),
                    {**self.metadata.tags, **child.tags, PARENT_TAG: self.id},
                )
                for child in children
            ]
            insert_runs(self.store.uri, self.id, runs, int(time.time() * 1000))
            return
        for child in children:
            with self.start_child(child):
                pass


class BackgroundRun:
    """A run that one background thread writes, in submission order. See `open_run`.

    After a call has failed, later calls are skipped, and every method raises that first error.
    Files in `temporary_directory` exist until the run has ended.
    """

    def __init__(
        self,
        tracking: Tracking,
        metadata: RunMetadata,
        executor: ThreadPoolExecutor,
        temporary_directory: Path,
    ):
        self.temporary_directory = temporary_directory
        self._tracking = tracking
        self._error: BaseException | None = None
        self._is_aborted = Event()
        self._executor = executor
        self._run = self._last_call = self._executor.submit(self._call, self._create, metadata)

    @property
    def id(self) -> str:
        """The run's ID. Reading it blocks until the run has been created."""
        return str(self._run.result().id)

    def get_model_uris(self) -> list[str]:
        """Wait for all submitted calls, and return the URIs of the versions registered so far."""
        self._last_call.result()
        return list(self._run.result().model_uris)

    def log(self, params: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """Submit `Run.log`."""
        self.submit(Run.log, dict(params), dict(metrics))

    def log_files(self, files: Mapping[str, Path]) -> None:
        """Submit `Run.log_files`. The files must not change until the run has ended."""
        self.submit(Run.log_files, dict(files))

    def add_children(self, children: Sequence[ChildRun]) -> None:
        """Submit `Run.add_children`. If the job fails or is interrupted, the rest are skipped."""

        def add_batches(run: Run) -> None:
            # A local store inserts one batch quickly. A server takes several requests per child.
            for batch in [children] if run.store.database else [[child] for child in children]:
                if not self._is_aborted.is_set():
                    run.add_children(batch)

        self.submit(add_batches)

    def submit[*Args, Result](
        self, function: Callable[[Run, *Args], Result], *args: *Args
    ) -> Future[Result]:
        """Queue `function(run, *args)` for the background thread, and return its future."""
        self.raise_if_failed()
        future = self._executor.submit(self._call, lambda: function(self._run.result(), *args))
        self._last_call = future
        return future

    def raise_if_failed(self) -> None:
        """Raise the first error of the background thread, if there is one. Does not block."""
        if self._error:
            raise self._error

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.raise_if_failed()
        try:
            with translate_store_errors(self._tracking):
                return function(*args)
        except BaseException as error:
            self._error = error
            raise

    def _create(self, metadata: RunMetadata) -> Run:
        store = connect_store(self._tracking)
        experiment_id = store.get_or_create_experiment(self._tracking.experiment)
        return _create_run(store, experiment_id, metadata)

    def _finish(self) -> None:
        """Wait for the queue to drain, then mark the run FINISHED."""
        self._last_call.result()  # an interrupt during this wait must not leave FINISHED queued
        self.submit(lambda run: run.store.client.set_terminated(run.id)).result()
        if self._run.result().store.database:  # writing the run invalidated the cached index
            self.submit(lambda run: update_finder_index(run.store))

    def _abort(self, error: BaseException) -> None:
        """Skip pending child runs, and queue the status FAILED or KILLED, according to `error`."""
        self._is_aborted.set()
        self._executor.submit(lambda: _abort_run(self._run.result(), error))


@contextmanager
def open_run(tracking: Tracking, metadata: RunMetadata) -> Iterator[BackgroundRun]:
    """Yield a run without waiting for MLflow's import or for the store.

    Exit waits for all submitted calls. The final status is set as in `start_run`.
    """
    import_shared_dependencies()
    with (
        configure_mlflow(),
        TemporaryDirectory() as temporary_directory,
        ThreadPoolExecutor(1, thread_name_prefix="tracking") as executor,
    ):
        run = BackgroundRun(tracking, metadata, executor, Path(temporary_directory))
        try:
            yield run
            run._finish()
        except BaseException as error:
            run._abort(error)
            raise


@contextmanager
def start_run(store: Store, experiment_id: str, metadata: RunMetadata) -> Iterator[Run]:
    """Yield a run that ends as FINISHED, as KILLED on SIGINT or SIGTERM, or else as FAILED."""
    run = _create_run(store, experiment_id, metadata)
    try:
        yield run
    except BaseException as error:
        _abort_run(run, error)
        raise
    store.client.set_terminated(run.id)


def _create_run(store: Store, experiment_id: str, metadata: RunMetadata) -> Run:
    """Create an active run with the name, tags and dataset in `metadata`."""
    from mlflow.entities import Dataset, DatasetInput
    from mlflow.exceptions import MlflowException

    client, tags, run_name = store.client, dict(metadata.tags), metadata.name[:MAX_NAME_LENGTH]
    run_id = client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id
    run = Run(store, experiment_id, run_id, metadata)
    dataset = Dataset(metadata.dataset[:MAX_NAME_LENGTH], metadata.digest[:8], "code", source="{}")
    try:
        try:
            client.log_inputs(run_id, [DatasetInput(dataset)])
        except MlflowException:  # a concurrent job inserted the same dataset
            client.log_inputs(run_id, [DatasetInput(dataset)])
    except BaseException as error:
        _abort_run(run, error)
        raise
    return run


def _abort_run(run: Run, error: BaseException) -> None:
    status = "FAILED" if isinstance(error, Exception) else "KILLED"
    with suppress(Exception):  # on a full disk this also fails, and the status remains RUNNING
        run.store.client.set_terminated(run.id, status)


def mark_runs_killed(tracking: Tracking, sweep_id: str) -> None:
    """Set the RUNNING runs of the sweep `sweep_id` to KILLED, after its workers were terminated."""
    if not (tracking.server or tracking.database.exists()):
        return
    filter_string = f"tags.{SWEEP_TAG} = '{sweep_id}' and attributes.status = 'RUNNING'"
    with open_store(tracking) as store:
        experiment_id = store.get_or_create_experiment(tracking.experiment)
        for run in store.client.search_runs([experiment_id], filter_string):
            store.client.set_terminated(run.info.run_id, "KILLED")


def flatten_params(params: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return nested `params` as strings under dotted keys that start with `prefix`."""
    flat_params: dict[str, str] = {}
    for key, value in params.items():
        # The keys of `min` and `max` are user input. If MLflow would reject one, do not recurse.
        if isinstance(value, Mapping) and all(map(_NESTED_KEY.fullmatch, map(str, value))):
            flat_params |= flatten_params(value, f"{prefix}{key}.")
        else:
            flat_params[_sanitize_key(f"{prefix}{key}")] = str(value)[:_MAX_PARAM_LENGTH]
    return flat_params


def _sanitize_key(key: str) -> str:
    """Return a valid MLflow key. A modified `key` gets a hash suffix, which prevents collisions."""
    if len(key) <= MAX_NAME_LENGTH and not _INVALID_KEY_CHARACTER.search(key):
        return key
    suffix = f"_{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    return _INVALID_KEY_CHARACTER.sub("_", key)[: MAX_NAME_LENGTH - len(suffix)] + suffix
