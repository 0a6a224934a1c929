"""Progress callbacks that write to stderr: bars for a terminal, and lines for a log."""

import sys
import time
from typing import NoReturn

from tqdm import tqdm

_BAR_FORMAT = "{desc}: {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
_INITIAL_DELAY_SECONDS = 5
_INTERVAL_SECONDS = 60
_MIN_REMAINING_SECONDS = 15


class ProgressBars:
    """Shows a bar for each task that takes more than half a second."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm[NoReturn]] = {}

    def __call__(self, task: str, completed: int, total: int) -> None:
        if task not in self._bars:
            self._bars[task] = tqdm(
                desc=task, leave=False, delay=0.5, smoothing=0.02, bar_format=_BAR_FORMAT
            )
        bar = self._bars[task]
        bar.total = total
        bar.update(completed - bar.n)
        if completed >= total:
            self._bars.pop(task).close()


class ProgressLog:
    """Prints a task's estimated remaining time after five seconds, and then once a minute."""

    def __init__(self) -> None:
        self._first_updates: dict[str, tuple[float, int]] = {}
        self._next_print_times: dict[str, float] = {}

    def __call__(self, task: str, completed: int, total: int) -> None:
        now = time.monotonic()
        if completed == 0:
            self._first_updates.pop(task, None)
            return
        # Timing starts after the first step, which may include JIT compilation.
        start_time, start_count = self._first_updates.setdefault(task, (now, completed))
        if completed == start_count:
            self._next_print_times[task] = now + _INITIAL_DELAY_SECONDS
        elif now >= self._next_print_times[task]:
            remaining_seconds = (now - start_time) * (total - completed) / (completed - start_count)
            if remaining_seconds >= _MIN_REMAINING_SECONDS:
                self._next_print_times[task] = now + _INTERVAL_SECONDS
                estimate = (
                    f"{completed / total:.0%}, about {tqdm.format_interval(remaining_seconds)} left"
                )
                print(f"{task}: {estimate}", file=sys.stderr, flush=True)
