"""Running jobs through joblib, in threads or on a Dask cluster."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from halo_rf.config import Count, Settings
from halo_rf.errors import InputError, Placeholder, Setting

type Job = Callable[[], Any]
"""A short computation that includes its input data, so that any worker can run or retry it."""

type Runner = Callable[[Iterable[Job]], Iterator[Any]]
"""Dispatches jobs to idle workers, and yields their results in order."""

MAX_PENDING_JOBS_PER_WORKER = 32
CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 60

_DASK_BACKEND = Setting("parallel.backend", "dask")


class Parallel(Settings):
    """Where jobs run: in threads on this machine, or on the Dask cluster at `address`."""

    workers: Count | None = Field(default=None, le=100_000)
    backend: Literal["threads", "dask"] = "threads"
    address: str | None = None

    @property
    def thread_count(self) -> int:
        """The number of local threads: `workers`, limited to the CPUs that this process may use."""
        from joblib import cpu_count

        available_count: int = cpu_count()
        return min(self.workers or available_count, available_count)

    @model_validator(mode="after")
    def _validate_address(self) -> Self:
        if self.backend == "dask" and not self.address:
            address = Setting("parallel.address", Placeholder("tcp://HOST:PORT"))
            raise InputError(t"{_DASK_BACKEND} requires a scheduler address: set {address}.")
        if self.backend != "dask" and self.address:
            address = Setting("parallel.address", self.address)
            raise InputError(t"{address} requires the Dask backend: set {_DASK_BACKEND}.")
        return self


class Task(NamedTuple):
    """A computation of `finalize(sum(map(function, chunks)))`, with one job for each chunk."""

    function: Callable[[Any], Any]
    chunks: Sequence[Any]
    finalize: Callable[[Any], Any] | None = None
    progress_weight: int = 1000


def run_tasks(
    tasks: Sequence[Task],
    run_jobs: Runner,
    report_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[Any]:
    """Run the jobs of all `tasks` with `run_jobs`, and yield each task's result in order."""
    done, total = 0, sum(task.progress_weight for task in tasks)
    report_progress(done, total)
    results = run_jobs(partial(task.function, chunk) for task in tasks for chunk in task.chunks)
    for task in tasks:
        result_sum: Any = 0
        for chunk_count in range(1, len(task.chunks) + 1):
            result_sum += next(results)
            report_progress(done + task.progress_weight * chunk_count // len(task.chunks), total)
        done += task.progress_weight
        yield task.finalize(result_sum) if task.finalize else result_sum


@contextmanager
def start_workers(parallel: Parallel) -> Iterator[Runner]:
    """Yield a `Runner` for the backend of `parallel`. Pending jobs are cancelled on exit."""
    import joblib

    is_remote = parallel.backend == "dask"
    batch_results: Generator[Any] | None = None

    def run_jobs(jobs: Iterable[Job]) -> Iterator[Any]:
        nonlocal batch_results
        # joblib buffers every result until it is read, so submit a limited batch at a time.
        batch_size = MAX_PENDING_JOBS_PER_WORKER * joblib.effective_n_jobs(None)
        for batch in batched(jobs, batch_size, strict=False):
            calls = [joblib.delayed(_run_job)(job, is_remote) for job in batch]
            batch_results = joblib.Parallel(return_as="generator", batch_size=1)(calls)
            for result, remote_warnings in batch_results:
                for warning in remote_warnings:
                    warnings.warn(warning, stacklevel=1)
                yield result

    with _use_dask_backend(parallel) if is_remote else _use_thread_backend(parallel):
        try:
            yield run_jobs
        finally:
            if batch_results is not None:
                with warnings.catch_warnings(action="ignore"):  # joblib warns of cancelled jobs
                    batch_results.close()


def _run_job(job: Job, is_remote: bool) -> tuple[Any, list[Any]]:
    """Return the result of `job` and, if `is_remote`, its warnings for the client to reissue."""
    if not is_remote:
        return job(), []
    with warnings.catch_warnings(record=True, action="default") as records:
        return job(), [record.message for record in records]


@contextmanager
def _use_thread_backend(parallel: Parallel) -> Iterator[None]:
    from joblib import parallel_config
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), parallel_config("threading", n_jobs=parallel.thread_count):
        yield


@contextmanager
def _use_dask_backend(parallel: Parallel) -> Iterator[None]:
    from joblib import parallel_config

    try:
        from dask import config
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError(
            t"{_DASK_BACKEND} requires Dask. Run pip install '.[dask]' in the checkout, or set "
            t"{Setting('parallel.backend', 'threads')}."
        ) from None
    try:
        client = Client(parallel.address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            t"Cannot connect to a Dask scheduler at {parallel.address} ({error}). Start one with "
            t"`dask scheduler`, and set {Setting('parallel.address')} to the printed address."
        ) from None
    # Dask warns of jobs that embed their data, but data stored on a worker is lost if it exits.
    with client, config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        # With `n_jobs=1`, joblib would run the jobs in this process.
        n_jobs = max(2, _count_cluster_threads(client, parallel))
        try:
            with parallel_config("dask", n_jobs=n_jobs, client=client):
                yield
        except Exception as error:
            if client.status == "running" and not isinstance(error, CancelledError | KilledWorker):
                raise
            raise InputError(
                f"The Dask cluster at {parallel.address} lost its scheduler, or its workers failed "
                "repeatedly. Check its log, restart it and run again; a search will resume."
            ) from error


def _count_cluster_threads(client: Any, parallel: Parallel) -> int:
    """Wait for one Dask worker. Return `parallel.workers`, or else the cluster's thread count."""
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(
            f"The Dask scheduler at {parallel.address} has no workers after "
            f"{WORKER_TIMEOUT_SECONDS} s. Start one with `dask worker {parallel.address}`."
        ) from None
    return parallel.workers or int(sum(client.nthreads().values()))
