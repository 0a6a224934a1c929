"""Running NumPy and Numba code in threads, within the caller's limit on workers."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

_MAX_DEFAULT_THREADS = 8
_ROWS_PER_TASK = 32_768
_worker_limit: ContextVar[int | None] = ContextVar("worker_limit", default=None)


@contextmanager
def limit_workers(worker_count: int | None) -> Iterator[None]:
    """Within the block, `map_in_threads` uses this many threads. None keeps the current limit."""
    with _worker_limit.set(worker_count or _worker_limit.get()):
        yield


def map_in_threads[Out](function: Callable[..., Out], *iterables: Iterable[object]) -> list[Out]:
    """Return `list(map(function, *iterables))`. A nested call starts no further threads."""
    from joblib import cpu_count  # imported on use, to keep it out of every command's start-up

    tasks = list(zip(*iterables, strict=True))
    thread_count = min(len(tasks), _worker_limit.get() or min(cpu_count(), _MAX_DEFAULT_THREADS))
    if thread_count < 2:
        return [function(*task) for task in tasks]
    with ThreadPoolExecutor(thread_count, initializer=_worker_limit.set, initargs=(1,)) as pool:
        return list(pool.map(lambda task: function(*task), tasks))


def split_rows(row_count: int) -> list[slice]:
    """Return one or more slices that partition `row_count` rows into tasks for a thread."""
    starts = range(0, row_count or 1, _ROWS_PER_TASK)
    return [slice(start, min(start + _ROWS_PER_TASK, row_count)) for start in starts]
