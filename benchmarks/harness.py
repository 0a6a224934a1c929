"""Helpers of the benchmarks: measuring time and memory, and printing a value with its target."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# A child process inherits its parent's peak memory, so this small process starts the command.
_WRAPPER_SOURCE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass(frozen=True)
class Cost:
    """The wall time and peak resident memory of a process."""

    seconds: float
    peak_gb: float


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the minimum wall time in seconds of `repeats` calls of `function`."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_process(*command: str | Path, cwd: Path) -> Cost:
    """Return the cost of `command`, run with the cache `cwd/cache`. Exits if the command fails."""
    environment = {**os.environ, "HALO_RF_CACHE": str(cwd / "cache")}
    environment.pop("MLFLOW_TRACKING_URI", None)
    arguments = [sys.executable, "-S", "-c", _WRAPPER_SOURCE, *command]
    process = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stderr}")
    seconds, max_rss = map(float, process.stdout.split())
    return Cost(seconds, max_rss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))


def measure_command(*arguments: str, cwd: Path, repeats: int = 1) -> Cost:
    """Return the cost of the fastest of `repeats` runs of `halo-rf ARGUMENTS`."""
    command = (sys.executable, "-m", "halo_rf", *arguments)
    costs = [measure_process(*command, cwd=cwd) for _ in range(repeats)]
    return min(costs, key=lambda cost: cost.seconds)


def print_measurement(text: str) -> None:
    """Print a measurement that has no target."""
    print(f"  {text}", flush=True)


def print_target(
    label: str, value: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Print `value`, and whether it meets the target `at_least` or `at_most`."""
    is_met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}"
    print_measurement(f"{label}: {value:.3g} (target {target}: {'met' if is_met else 'MISSED'})")
